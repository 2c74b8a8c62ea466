//! Generates an initial config from the catalog. It reads no row and writes no secret.
//!
//! It withholds a column when in doubt, and never widens an existing publication. It plans its own output, and comments
//! out each section that `plan` would refuse.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use indicatif::{HumanBytes, HumanCount};

use super::build::compute_plan;
use super::reader::read_input;
use crate::client::pipeline::Pipeline;
use crate::client::publication::filter;
use crate::config::{Config, parse_config};
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::{CatalogTable, CatalogTables, ReplicaIdentity};
use crate::model::pipeline_state::PipelineState;
use crate::model::publication::PublicationInfo;
use crate::model::row::TableName;
use crate::policy::select_key;
use crate::postgres::SqlConnection;
use crate::postgres::catalog::{CatalogDetail, CatalogScope, read_catalog};

/// Each term matches consecutive whole words of a column's name.
const PERSONAL_DATA_TERMS: &str = "\
    ssn social_security national_id passport tax_id nino drivers_license license_number email e_mail \
    phone mobile fax address street zip zipcode postcode postal_code latitude longitude ip dob birth birthday \
    birthdate first_name last_name middle_name full_name maiden_name given_name family_name firstname lastname surname \
    patient_name customer_name contact_name holder_name cardholder gender ethnicity religion diagnosis medication mrn \
    salary iban account_number routing_number card_number credit_card pan cvv cvc security_code password passwd secret \
    token api_key";

pub struct GeneratedConfig {
    pub text: String,
    pub table_count: usize,
    /// The number of columns proposed for `never` or a mask.
    pub protected_column_count: usize,
}

/// Generates a section for each of `table_names`. If that is empty, it uses the tables of the pipeline's publication if
/// that exists, and otherwise all tables.
pub async fn generate_config(
    sql: &SqlConnection,
    pipeline: &Pipeline,
    table_names: &[TableName],
) -> Result<GeneratedConfig> {
    let publication_name = pipeline.get_publication_name().unwrap_or(&pipeline.slot_name);
    let snapshot = read_catalog(sql, publication_name, CatalogScope::Database, CatalogDetail::Structure).await?;
    let filters = filter::read_filter_texts(sql, publication_name).await?;
    let tables = select_tables(&snapshot, &table_names.iter().collect())?;
    if tables.is_empty() {
        let cause = format!("{} has no table to publish", pipeline.connect_options);
        return Err(Error::new(ErrorCode::TableNotPublishable, cause, "check --postgres and --publication"));
    }
    let publication = snapshot.publication.as_ref().filter(|publication| !publication.has_implicit_tables());
    let build_section =
        |table| GeneratedSection::new(&snapshot.tables, table, publication, &filters, sql.get_major_version());
    let mut sections = Vec::from_iter(tables.into_iter().map(build_section));
    let header = format_header(pipeline, publication_name, &snapshot);
    loop {
        let config = GeneratedConfig::from_sections(&header, &sections);
        if config.table_count == 0 {
            let refusal = sections.into_iter().find_map(|section| section.refusal).expect("every section is refused");
            return Err(Error::new(
                ErrorCode::TableNotPublishable,
                format!("no table can be published without a change: {}", refusal.cause),
                "give a table a primary key of non-generated columns; or write its section by hand, and see \
                 `pgsluice plan`",
            ));
        }
        let mut refusals = find_refusals(sql, pipeline, &config.text).await?;
        if refusals.is_empty() {
            return Ok(config);
        }
        for section in &mut sections {
            section.refusal = section.refusal.take().or_else(|| refusals.remove(&section.table.name));
        }
    }
}

/// Returns the tables that get a section, sorted by name.
fn select_tables<'a>(snapshot: &'a CatalogSnapshot, names: &BTreeSet<&TableName>) -> Result<Vec<&'a CatalogTable>> {
    let (tables, publication) = (&snapshot.tables, snapshot.publication.as_ref());
    if let Some(unknown_name) = names.difference(&tables.iter().map(|table| &table.name).collect()).next() {
        let cause = format!("there is no table {unknown_name} that can be published");
        return Err(Error::new(ErrorCode::TableNotFound, cause, "correct --table"));
    }
    let is_selected = |table: &&CatalogTable| match publication {
        _ if !names.is_empty() => names.contains(&table.name),
        Some(publication) if !publication.has_implicit_tables() => {
            publication.entries.contains_key(&table.oid)
                && (!publication.options.via_root || publication.published_tables.contains_key(&table.oid))
        }
        Some(publication) => {
            table.parent_oid.is_none()
                && tables.list_leaves(table).iter().any(|leaf| publication.published_as.contains_key(&leaf.oid))
        }
        None => table.parent_oid.is_none(),
    };
    let mut selected_tables = Vec::from_iter(tables.iter().filter(is_selected));
    selected_tables.sort_by_key(|table| &table.name);
    // A partition that is published via its root cannot have its own section.
    if publication.is_none_or(|publication| publication.has_implicit_tables() || publication.options.via_root) {
        let oids: BTreeSet<_> = selected_tables.iter().map(|table| table.oid).collect();
        selected_tables
            .retain(|table| tables.iter_lineage(table).skip(1).all(|ancestor| !oids.contains(&ancestor.oid)));
    }
    Ok(selected_tables)
}

/// Plans the config `text`, and returns the sections that `plan` would refuse.
async fn find_refusals(sql: &SqlConnection, pipeline: &Pipeline, text: &str) -> Result<BTreeMap<TableName, Error>> {
    let Config { tables, publication, .. } = parse_config(Path::new("the generated config"), text, &|_| None)?;
    let (pipeline, state) =
        (Pipeline::new(Config { tables, publication, ..Config::clone(&pipeline.config) })?, PipelineState::default());
    let input = read_input(sql, &pipeline, &state).await?;
    let diagnostics = compute_plan(&input).0.diagnostics;
    let mut refusals = diagnostics.refused_sections;
    for table in input.selected_roots.iter().map(|root| &input.snapshot.tables[root.root_oid].name) {
        if let Some(pattern) = input.get_config().find_section(table).filter(|section| *section != table) {
            let cause = format!("the `*` in its name is a wildcard, so its section would publish {table} too");
            refusals.insert(pattern.clone(), Error::new(ErrorCode::ConfigInvalid, cause, "rename the table"));
        }
    }
    match diagnostics.errors.into_iter().next() {
        Some(error) if refusals.is_empty() => Err(error),
        _ => Ok(refusals),
    }
}

fn format_header(pipeline: &Pipeline, publication_name: &str, snapshot: &CatalogSnapshot) -> String {
    let config = &pipeline.config;
    let format_setting = |key: &str, value: Option<&String>, example: &str| match value {
        Some(value) if value.contains("password") || has_password(value) => format_comment(&format!(
            "`{key}` is omitted because it contains a password: pass it as a flag or an environment variable."
        )),
        Some(value) if !value.is_empty() => format!("{key} = {}", quote_value(value)),
        _ => format!("# {key} = {}", quote_value(example)),
    };
    let mut lines = vec![
        format_comment("The tables, columns and rows that may be sent to Kafka."),
        format_comment("Edit this file, review it with `pgsluice plan`, then run `pgsluice apply`."),
        format_comment("A table without a section here is not published."),
        format!("name = {}\n\n[postgres]", quote_value(&pipeline.name)),
        format_setting("url", Some(&config.postgres.url), "postgres://pgsluice@db/shop"),
        "\n[kafka]".into(),
        format_setting("brokers", config.kafka.brokers.as_ref(), "kafka:9092"),
    ];
    if config.registry.url.is_some() {
        lines.extend(["\n[registry]".into(), format_setting("url", config.registry.url.as_ref(), "")]);
    }
    lines.push("\n[publication]".into());
    for publication in snapshot.publication.iter().chain(&snapshot.other_publications) {
        let (name, table_count) = (&publication.name, publication.published_tables.len());
        lines.push(format_comment(&format!("Existing publication: {name}. Table count: {table_count}.")));
    }
    let mut name = publication_name.to_owned();
    if snapshot.publication.as_ref().is_some_and(PublicationInfo::has_implicit_tables) {
        lines.push(format_comment(
            "A publication FOR ALL TABLES or FOR TABLES IN SCHEMA can withhold nothing, so `apply` creates another.",
        ));
        name = format!("{}_pgsluice", &name[..name.floor_char_boundary(50)]);
    }
    lines.push(format!("name = {}\n", quote_value(&name)));
    lines.join("\n")
}

impl GeneratedConfig {
    fn from_sections(header: &str, sections: &[GeneratedSection]) -> Self {
        let iter_included = || sections.iter().filter(|section| section.refusal.is_none());
        Self {
            text: sections.iter().fold(header.into(), |text, section| text + "\n" + &section.format_section() + "\n"),
            table_count: iter_included().count(),
            protected_column_count: iter_included().map(|section| section.protected_column_count).sum(),
        }
    }
}

struct GeneratedSection<'a> {
    table: &'a CatalogTable,
    comments: Vec<String>,
    settings: Vec<String>,
    protected_column_count: usize,
    /// Why `plan` refuses it. Such a section is commented out.
    refusal: Option<Error>,
}

impl<'a> GeneratedSection<'a> {
    fn new(
        tables: &CatalogTables,
        table: &'a CatalogTable,
        publication: Option<&PublicationInfo>,
        filters: &HashMap<u32, String>,
        server_version: u32,
    ) -> Self {
        let key = select_key(table, &table.identity, |_| true);
        let size = tables.estimate_size(table).map_or("Size unknown until ANALYZE".into(), |size| {
            format!("About {} rows, {}", HumanCount(size.row_count), HumanBytes(size.byte_count))
        });
        let key_description = if key.is_empty() { "No key".into() } else { format!("Key: {}", key.join(", ")) };
        let names: Vec<_> = table.columns.iter().map(|column| column.name.clone()).collect();
        let mut comments = vec![format!("{size}. {key_description}."), format!("Columns: {}", names.join(", "))];
        let mut settings = vec![format!("[tables.{}]", quote_key(&table.name.to_string()))];

        let mut column_list = publication.and_then(|publication| publication.get_entry_columns(table).column_list);
        let is_generated = |name: &String| table.find_column(name).is_some_and(|column| column.generated.is_some());
        let sends_generated =
            publication.is_some_and(|publication| publication.options.publishes_generated == Some(true));
        if column_list.is_none()
            && server_version >= 18
            && !sends_generated
            && table.identity.get_columns().iter().any(is_generated)
        {
            comments.push("Its replica identity has a generated column, which only a column list publishes.".into());
            column_list =
                Some(names.iter().filter(|name| !is_generated(name) || key.contains(name)).cloned().collect());
        }
        let personal_columns = column_list.as_ref().unwrap_or(&names).iter().filter(|name| is_personal_data_name(name));
        let (masked_columns, withheld_columns): (Vec<_>, Vec<_>) =
            personal_columns.partition(|name| key.contains(name));
        settings
            .extend(column_list.as_ref().map(|column_list| format!("columns = {}", format_array(column_list.iter()))));
        settings.extend(filters.get(&table.oid).map(|filter| format!("where = {}", quote_value(filter))));
        if !withheld_columns.is_empty() {
            settings.push(format!(
                "never = {}  # these names suggest personal data",
                format_array(withheld_columns.iter().copied())
            ));
        }
        if !masked_columns.is_empty() {
            let masks: Vec<_> = masked_columns.iter().map(|name| format!(r#"{} = "hmac""#, quote_key(name))).collect();
            settings.push(format!(
                "mask = {{ {} }}  # key columns that suggest personal data; requires PGSLUICE_HMAC_KEY",
                masks.join(", ")
            ));
        }
        if table.is_partitioned {
            comments.push(format!(
                "Partitions: {}. Dropping or detaching one makes the table stale until `archive` is set.",
                tables.list_leaves(table).len()
            ));
            settings.push("# archive = true  # keeps a dropped or detached partition's rows in the topic".into());
            settings.push("# archive = false  # deletes them from the topic".into());
        }
        Self {
            table,
            comments,
            settings,
            protected_column_count: masked_columns.len() + withheld_columns.len(),
            refusal: None,
        }
    }

    fn format_section(&self) -> String {
        let mut lines: Vec<_> = self.comments.iter().map(|comment| format_comment(comment)).collect();
        let Some(Error { cause, mend, .. }) = &self.refusal else {
            return [lines, self.settings.clone()].concat().join("\n");
        };
        lines.push(format_comment(&format!("Commented out, so `apply` does not publish it: {cause}.")));
        lines.extend(mend.iter().map(|mend| format_comment(&format!("Mend: {mend}."))));
        lines.extend(self.settings.iter().map(|setting| format!("# {setting}")));
        if self.table.identity == ReplicaIdentity::Missing && !self.table.is_partitioned {
            lines.push(r#"# identity = "full"  # writes the entire old row to the WAL"#.into());
        }
        lines.join("\n")
    }
}

fn is_personal_data_name(column: &str) -> bool {
    let (mut words, mut previous) = (String::from("_"), '_');
    for character in column.chars() {
        words.extend((character.is_uppercase() && previous.is_lowercase()).then_some('_'));
        words.push(if character.is_alphabetic() { character.to_ascii_lowercase() } else { '_' });
        previous = character;
    }
    words.push('_');
    !words.ends_with("_id_")
        && !words.ends_with("_at_")
        && PERSONAL_DATA_TERMS.split(' ').any(|term| words.contains(&format!("_{term}_")))
        || ["_national_id_", "_tax_id_"].iter().any(|term| words.ends_with(term))
}

fn has_password(url: &str) -> bool {
    url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).is_some_and(|(user, _)| user.contains(':'))
}

fn format_comment(text: &str) -> String {
    format!("# {}", text.replace(char::is_control, " "))
}

/// A JSON string is a valid TOML string, except that TOML requires DEL to be escaped.
fn quote_key(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Escapes `${`, because environment variables are expanded in values, though not in keys.
fn quote_value(text: &str) -> String {
    quote_key(&text.replace("${", "$${"))
}

fn format_array<'a>(names: impl Iterator<Item = &'a String>) -> String {
    format!("[{}]", names.map(|name| quote_value(name)).collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::is_personal_data_name;

    #[test]
    fn personal_data_names_match_whole_words() {
        for name in ["ssn", "EMAIL", "dateOfBirth", "address2", "patient_name", "tax_id", "card number"] {
            assert!(is_personal_data_name(name), "{name}");
        }
        for name in ["id", "company", "description", "ship_date", "address_id", "email_sent_at", "product_name"] {
            assert!(!is_personal_data_name(name), "{name}");
        }
    }
}
