//! `pgsluice schema`. It reads only the stored state, so it describes the actual topic, with every rule applied.

mod clickhouse;
mod flink;
mod sink_source;
mod spark;

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::{output, stored_state};
use crate::client::pipeline::Pipeline;
use crate::client::state_access;
use crate::error::{Error, ErrorCode, Result};
use crate::message::WatermarkEncoder;
use crate::model::message_options::MessageEncoding;
use crate::model::row::TableName;
use sink_source::SinkSource;

/// Print the schema of a table's values, or the DDL for a consumer of its topic
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice schema public.orders --for clickhouse | clickhouse-client")]
pub struct SchemaCommand {
    /// A table of the pipeline
    #[arg(value_parser = parse_table_name, required_unless_present = "watermarks")]
    table: Option<TableName>,

    /// Print the schema of the watermarks instead
    #[arg(long, conflicts_with_all = ["table", "consumer"])]
    watermarks: bool,

    /// Print DDL for this consumer
    #[arg(long = "for", value_name = "CONSUMER")]
    consumer: Option<SinkKind>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SinkKind {
    Clickhouse,
    Flink,
    Spark,
}

impl SchemaCommand {
    pub async fn print_schema(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let Some(table_name) = &self.table else {
            print_json_schema(&WatermarkEncoder::new(&pipeline.config.messages).build_schema())?;
            return Ok(ExitStatus::Success);
        };
        let state = state_access::require_state_reader(pipeline).await?.build_state()?;
        stored_state::require_table(table_name, state.tables.keys(), &state.held_tables)?;
        let record = &state.tables[table_name];
        let (table, projection) = (&record.definition, record.definition.build_projection(None));
        let encoder = table.build_value_encoder(&pipeline.name, "", &projection, &mut record.field_history.clone());
        let build_source = || SinkSource::new(pipeline, record, &encoder, &projection.key_indexes);
        let options = &table.message_options;
        let has_own_fields = match options.encoding {
            MessageEncoding::Json => !(options.is_debezium() || options.has_shaped_values()),
            _ => !options.has_described_values(),
        };
        if self.consumer.is_some() && !(has_own_fields && projection.key_only_indexes.is_empty()) {
            let cause = match has_own_fields {
                true => {
                    format!("--for needs the key's columns in the value, and [rules] hides one of {table_name} there")
                }
                false => {
                    format!("--for writes DDL only for pgsluice's dialect and fields, which {table_name} does not have")
                }
            };
            let mend = "omit --for, and declare the consumer's table from the schema that is then printed";
            return Err(Error::new(ErrorCode::ArgumentInvalid, cause, mend).with_table(table_name));
        }
        match self.consumer {
            None => print_json_schema(&encoder.build_schema())?,
            Some(SinkKind::Clickhouse) => output::print_lines(clickhouse::build_ddl(&build_source()?)?.lines())?,
            Some(SinkKind::Flink) => output::print_lines(flink::build_ddl(&build_source()?)?.lines())?,
            Some(SinkKind::Spark) => output::print_lines(spark::build_sql(&build_source()?)?.lines())?,
        }
        Ok(ExitStatus::Success)
    }
}

fn print_json_schema(schema: &str) -> Result<()> {
    output::print_json(&schema.parse::<serde_json::Value>().expect("a schema is JSON"))
}
