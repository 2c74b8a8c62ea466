//! `pgsluice tail`. It needs only Kafka and the registry, so it works while the pipeline or the database is down.

mod format;
mod formatter;
mod printer;
mod row_selector;
mod time_range;

use std::collections::HashMap;
use std::io::{self, IsTerminal};

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::stored_state;
use crate::client::pipeline::Pipeline;
use crate::client::state_access;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{TopicReader, run_on_thread};
use crate::message::{get_outbox_topic, get_watermark_topic};
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::build_mask_secrets;
use crate::topic_scan::DecoderCache;
use formatter::{RecordFormatter, TopicContent};
use printer::{RecordPrinter, TailedTables};
use row_selector::{KeyArgument, RowSelector, parse_key_argument};
use time_range::{CommitTimeRange, parse_commit_time};

/// Print the committed records of the pipeline's topics, from the oldest
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  pgsluice tail public.orders --follow\n  pgsluice tail orders --key id=7 --since 2h"
)]
pub struct TailCommand {
    /// The table whose records to print [default: every table, and the outbox]
    #[arg(value_parser = parse_table_name)]
    table: Option<TableName>,

    /// Print only the records with this value in a column of the key, of `partition_by` or of `topic` (repeatable)
    #[arg(long, value_name = "COLUMN=VALUE", requires = "table", value_parser = parse_key_argument)]
    key: Vec<KeyArgument>,

    /// Print only what was committed at or after this time: RFC 3339, or a duration before now such as 15m
    #[arg(long, value_name = "TIME", value_parser = parse_commit_time)]
    since: Option<i64>,

    /// Print only what was committed at or before this time
    #[arg(long, value_name = "TIME", conflicts_with = "follow", value_parser = parse_commit_time)]
    until: Option<i64>,

    /// Print only the outbox messages
    #[arg(long, conflicts_with = "table")]
    outbox: bool,

    /// Print only the watermarks
    #[arg(long, conflicts_with_all = ["table", "outbox"])]
    watermarks: bool,

    /// Keep printing new records, including those of new tables
    #[arg(long, short)]
    follow: bool,

    /// Print one JSON object per record, including tombstones
    #[arg(long)]
    json: bool,
}

impl TailCommand {
    pub async fn print_records(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let time_range = CommitTimeRange::new(self.since, self.until)?;
        let state_reader = state_access::require_state_reader(pipeline).await?;
        let state = state_reader.build_state()?;
        let state_records = self.follow.then(move || state_reader.follow_records());
        let mut printer = self.build_printer(pipeline, state, time_range).await?;
        let mut reader = TopicReader::new(&pipeline.build_cluster()?);
        let has_selected_records = run_on_thread(move || {
            let result = printer.print_to_end(&mut reader).and_then(|flow| match state_records {
                Some(state_records) if flow.is_continue() => printer.follow_topics(&mut reader, state_records),
                _ => Ok(()),
            });
            printer.lines.flush_lines().and(result).map(|()| printer.formatter.has_selected_records)
        })
        .await?;
        if !self.key.is_empty() && !has_selected_records {
            eprintln!(
                "No record matches. A text in --key must equal PostgreSQL's, and compaction removes a deleted row's records."
            );
        } else if !self.follow && io::stdout().is_terminal() {
            eprintln!("End of the committed records. Add --follow to wait for new ones.");
        }
        Ok(ExitStatus::Success)
    }

    async fn build_printer(
        &self,
        pipeline: &Pipeline,
        state: PipelineState,
        time_range: Option<CommitTimeRange>,
    ) -> Result<RecordPrinter> {
        let (mut tables, mut selector) =
            (if self.outbox || self.watermarks { TailedTables::None } else { TailedTables::All }, None);
        if let Some(name) = &self.table {
            stored_state::require_table(name, state.tables.keys(), &state.held_tables)?;
            tables = TailedTables::Only(name.clone());
            if let Some(record) = state.tables.get(name).filter(|_| !self.key.is_empty()) {
                let (table, secrets) = ((record, state.table_progress.get(name)), build_mask_secrets(&pipeline.config));
                selector = Some(RowSelector::new(&self.key, table, &pipeline.name, &secrets)?);
            }
        }
        let formatter = RecordFormatter {
            pipeline_name: pipeline.name.clone(),
            is_json: self.json,
            selector,
            time_range,
            decoders: DecoderCache::new(pipeline.build_registry()?),
            open_topics: HashMap::new(),
            has_selected_records: false,
        };
        let (mut printer, outbox) = (RecordPrinter::new(tables, formatter), get_outbox_topic(&pipeline.name));
        if self.watermarks {
            let topic = get_watermark_topic(&pipeline.name);
            if !state.event_topics.contains(&topic) {
                let cause = format!("{} has written no watermark", pipeline.name);
                return Err(Error::new(ErrorCode::ArgumentInvalid, cause, "set `interval` under [watermarks]"));
            }
            printer.add_topic(&topic, TopicContent::Watermarks, vec![0]);
        } else if self.table.is_none() && pipeline.build_cluster()?.list_topics().await?.contains_key(&outbox) {
            printer.add_topic(&outbox, TopicContent::Outbox, vec![0]);
        } else if self.outbox {
            let cause = format!("{} has no outbox", pipeline.name);
            return Err(Error::new(ErrorCode::ArgumentInvalid, cause, "name its prefixes under [outbox]"));
        }
        state.tables.into_values().for_each(|record| _ = printer.add_table(record));
        Ok(printer)
    }
}
