import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.URI;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericRecord;
import org.apache.flink.api.common.serialization.DeserializationSchema;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.formats.avro.AvroRowDataDeserializationSchema;
import org.apache.flink.formats.avro.AvroToRowDataConverters;
import org.apache.flink.formats.avro.RegistryAvroDeserializationSchema;
import org.apache.flink.formats.avro.SchemaCoder;
import org.apache.flink.formats.avro.typeutils.AvroSchemaConverter;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.format.DecodingFormat;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.factories.DeserializationFormatFactory;
import org.apache.flink.table.factories.DynamicTableFactory;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;

/**
 * A replacement for the format `avro-confluent`, whose jar needs Confluent's client, which is not on Maven Central. Only the
 * schema lookup is replaced: Flink's own classes resolve and convert every value.
 */
public class ConfluentFormat implements DeserializationFormatFactory {
  static final ConfigOption<String> URL = ConfigOptions.key("url").stringType().noDefaultValue();

  public String factoryIdentifier() {
    return "avro-confluent";
  }

  public Set<ConfigOption<?>> requiredOptions() {
    return Set.of(URL);
  }

  public Set<ConfigOption<?>> optionalOptions() {
    return Set.of();
  }

  public DecodingFormat<DeserializationSchema<RowData>> createDecodingFormat(
      DynamicTableFactory.Context table, ReadableConfig options) {
    return new DecodingFormat<>() {
      public ChangelogMode getChangelogMode() {
        return ChangelogMode.insertOnly();
      }

      public DeserializationSchema<RowData> createRuntimeDecoder(DynamicTableSource.Context context, DataType type) {
        var row = (RowType) type.getLogicalType();
        var url = options.get(URL);
        var records = new RegistryAvroDeserializationSchema<>(
            GenericRecord.class, AvroSchemaConverter.convertToSchema(row), () -> new Registry(url, new HashMap<>()));
        return new AvroRowDataDeserializationSchema(
            records, AvroToRowDataConverters.createRowConverter(row), context.createTypeInformation(type));
      }
    };
  }

  record Registry(String url, Map<Integer, Schema> known) implements SchemaCoder {
    public Schema readSchema(InputStream framed) throws IOException {
      framed.skipNBytes(1);
      var id = new DataInputStream(framed).readInt();
      if (!known.containsKey(id)) {
        try (var schema = URI.create(url + "/schemas/ids/" + id + "/schema").toURL().openStream()) {
          known.put(id, new Schema.Parser().parse(schema));
        }
      }
      return known.get(id);
    }

    public void writeSchema(Schema schema, OutputStream out) {
      throw new UnsupportedOperationException("this format only reads");
    }
  }
}
