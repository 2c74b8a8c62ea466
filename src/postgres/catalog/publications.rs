//! Reads publications and their entries, in one round trip for any number of them.
//!
//! `pg_get_expr` is avoided, because it locks the user's table.

use std::collections::HashMap;

use tokio_postgres::Row;
use tokio_postgres::types::Type as SqlType;

use super::names::{build_name_sql, build_shared_name_sql};
use crate::error::Result;
use crate::model::definition::PublishedOperations;
use crate::model::publication::{PublicationEntry, PublicationInfo, PublicationOptions};
use crate::model::table_tree::TableTree;
use crate::postgres::SqlConnection;

pub(super) struct PublicationRows {
    publications: Vec<Row>,
    entries: Vec<Row>,
}

impl PublicationRows {
    /// Reads the publication `name`, and with `includes_others` every other one. `is_minimal` omits the columns of the
    /// row filters.
    pub async fn query_rows(sql: &SqlConnection, name: &str, includes_others: bool, is_minimal: bool) -> Result<Self> {
        let queries = (build_publications_query(sql), build_entries_query(sql, is_minimal));
        let parameters = [(&name as _, SqlType::TEXT), (&includes_others as _, SqlType::BOOL)];
        let (publications, entries) = tokio::try_join!(
            biased;
            sql.query_typed(&queries.0, &parameters),
            sql.query_typed(&queries.1, &parameters)
        )?;
        Ok(Self { publications, entries })
    }

    /// Returns the publication `name` if it exists, and the others ordered by name.
    pub fn into_publications(self, tree: &TableTree, name: &str) -> (Option<PublicationInfo>, Vec<PublicationInfo>) {
        let mut publications = Vec::from_iter(self.publications.iter().map(parse_publication));
        add_entries(self.entries, tree, &mut publications);
        publications.iter_mut().for_each(|publication| publication.resolve_membership(tree));
        let named_publication = publications.extract_if(.., |publication| publication.name == name).next();
        (named_publication, publications)
    }
}

fn build_publications_query(sql: &SqlConnection) -> String {
    let schema_oids = if sql.get_major_version() >= 15 {
        "ARRAY(SELECT pnnspid FROM pg_publication_namespace WHERE pnpubid = p.oid)"
    } else {
        "'{}'::oid[]"
    };
    format!(
        "SELECT oid, {} AS name, {} AS owner, pg_has_role(pubowner, 'USAGE') AS is_owned, puballtables,
             {schema_oids} AS schema_oids, pubinsert, pubupdate, pubdelete, pubtruncate, pubviaroot,
             to_jsonb(p) ->> 'pubgencols' = 's' AS publishes_generated
         FROM pg_publication p WHERE pubname = $1 OR $2 ORDER BY pubname",
        build_name_sql("pubname"),
        build_shared_name_sql("pg_get_userbyid(pubowner)"),
    )
}

fn parse_publication(row: &Row) -> PublicationInfo {
    let [insert, update, delete, truncate, via_root] =
        ["pubinsert", "pubupdate", "pubdelete", "pubtruncate", "pubviaroot"].map(|column| row.get(column));
    let operations = PublishedOperations { insert, update, delete, truncate };
    let options = PublicationOptions { operations, via_root, publishes_generated: row.get("publishes_generated") };
    PublicationInfo {
        oid: row.get("oid"),
        owner: row.get("owner"),
        is_owned: row.get("is_owned"),
        is_for_all_tables: row.get("puballtables"),
        schema_oids: row.get::<_, Vec<u32>>("schema_oids").into_iter().collect(),
        ..PublicationInfo::new(row.get::<_, &str>("name"), options)
    }
}

fn build_entries_query(sql: &SqlConnection, is_minimal: bool) -> String {
    let server_version = sql.get_major_version();
    let is_excluded = if server_version >= 19 { "(to_jsonb(r) ->> 'prexcept')::bool IS TRUE" } else { "false" };
    let list_and_filter = if server_version >= 15 {
        "string_to_array(prattrs::text, ' ')::int2[], prqual IS NOT NULL"
    } else {
        "NULL::int2[], false"
    };
    let filter_column_numbers = if server_version >= 15 && !is_minimal {
        r"ARRAY(SELECT DISTINCT (regexp_matches(prqual::text, ':varattno (\d+)', 'g'))[1]::int2)"
    } else {
        "'{}'::int2[]"
    };
    format!(
        "SELECT prpubid, prrelid, {is_excluded}, oid, {list_and_filter}, {filter_column_numbers}
         FROM pg_publication_rel r WHERE prpubid IN (SELECT oid FROM pg_publication WHERE pubname = $1 OR $2)"
    )
}

/// Fills in `entries` and `excluded_oids`, for the tables in `tree`.
fn add_entries(rows: Vec<Row>, tree: &TableTree, publications: &mut [PublicationInfo]) {
    let mut by_oid: HashMap<u32, _> =
        publications.iter_mut().map(|publication| (publication.oid, publication)).collect();
    for row in rows {
        let (table_oid, is_excluded) = (row.get(1), row.get(2));
        let (Some(publication), Some(_)) = (by_oid.get_mut(&row.get(0)), tree.get_node(table_oid)) else { continue };
        if is_excluded {
            publication.excluded_oids.insert(table_oid);
            continue;
        }
        let entry = PublicationEntry {
            oid: row.get(3),
            column_numbers: row.get(4),
            has_filter: row.get(5),
            filter_column_numbers: row.get(6),
        };
        publication.entries.insert(table_oid, entry);
    }
}
