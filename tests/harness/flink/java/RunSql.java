import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;

/** Runs the statements on standard input, and prints each SELECT's changes as one line of JSON. */
public class RunSql {
  public static void main(String[] arguments) throws Exception {
    var settings = new Configuration();
    for (var address : List.of("rest.address", "rest.bind-address", "jobmanager.rpc.address", "jobmanager.bind-host",
        "taskmanager.host", "taskmanager.bind-host")) {
      settings.setString(address, "127.0.0.1");
    }
    settings.setString("rest.bind-port", "0");
    settings.setString("parallelism.default", "1");
    // Not UTC, so that a script which does not set the time zone fails.
    settings.setString("table.local-time-zone", "Asia/Kathmandu");
    var tables = TableEnvironment.create(EnvironmentSettings.newInstance().withConfiguration(settings).build());

    var script = new String(System.in.readAllBytes(), StandardCharsets.UTF_8).replaceAll("(?m)^--.*", "");
    for (var statement : script.strip().split(";\\s*(\n\\s*|$)")) {
      if (statement.startsWith("SET ")) {
        var quoted = statement.split("'");
        tables.getConfig().set(quoted[1], quoted[3]);
      } else if (statement.startsWith("SELECT ")) {
        var changes = new ArrayList<>();
        tables.executeSql(statement).collect()
            .forEachRemaining(row -> changes.add(List.of(row.getKind().shortString(), convertToText(row))));
        System.out.writeBytes(new ObjectMapper().writeValueAsBytes(changes));
        System.out.println();
      } else {
        tables.executeSql(statement);
      }
    }
    System.exit(0);
  }

  /** Converts `value` to text that PostgreSQL can parse. */
  static Object convertToText(Object value) {
    if (value instanceof Row row) {
      var fields = new LinkedHashMap<>();
      row.getFieldNames(true).forEach(name -> fields.put(name, convertToText(row.getField(name))));
      return fields;
    } else if (value instanceof Object[] items) {
      return Arrays.stream(items).map(RunSql::convertToText).toList();
    } else if (value instanceof Map<?, ?> entries) {
      return new TreeMap<>(entries);
    } else if (value instanceof byte[] bytes) {
      return "\\x" + HexFormat.of().formatHex(bytes);
    }
    return value == null ? null : value.toString();
  }
}
