//! `pgsluice init`.

use super::arguments::parse_table_name;
use super::config_output::{check_config_absent, create_config_file};
use super::exit_status::ExitStatus;
use super::output;
use crate::client::pipeline::Pipeline;
use crate::config::{Config, GlobalFlags};
use crate::error::Result;
use crate::model::row::TableName;
use crate::plan::init;
use crate::postgres::catalog::check_server_version;

/// Generate a config from the database's tables, withholding the columns whose names suggest personal data
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice init --postgres postgres://app@db/clinic --brokers kafka:9092")]
pub struct InitCommand {
    /// Include only this table; repeatable [default: the tables of --publication if it exists, otherwise all]
    #[arg(long = "table", value_name = "TABLE", value_parser = parse_table_name)]
    tables: Vec<TableName>,

    /// Print the config instead of writing the file
    #[arg(long)]
    print: bool,
}

impl InitCommand {
    pub async fn write_config(self, flags: &GlobalFlags) -> Result<ExitStatus> {
        let path = flags.get_config_path();
        if !self.print {
            check_config_absent(path)?;
        }
        let pipeline = Pipeline::new(Config::default().with_flags(flags)?)?;
        let sql = pipeline.connect_options.connect_sql().await?;
        check_server_version(&sql, &pipeline.config)?;
        let generated = init::generate_config(&sql, &pipeline, &self.tables).await?;
        if self.print {
            return output::print_lines(generated.text.lines()).map(|()| ExitStatus::Success);
        }
        create_config_file(path, &generated.text)?;
        let (tables, protected_columns) = (
            output::format_count(generated.table_count as u64, "table"),
            output::format_count(generated.protected_column_count as u64, "column"),
        );
        output::print_lines([
            format!("Wrote {} with {tables}, and {protected_columns} withheld or masked.", path.display()),
            "The rules are inferred from column names, so review them. Then run `pgsluice plan`.".into(),
        ])?;
        Ok(ExitStatus::Success)
    }
}
