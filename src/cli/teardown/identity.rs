//! Lists the replica identities that `apply` has set, with statements that undo them without making writes fail.

use tokio_postgres::types::Type;

use crate::error::Result;
use crate::model::quote::quote_ident;
use crate::postgres::SqlConnection;
use crate::postgres::catalog::build_name_sql;

/// Selects each identity index that `apply` has built, with its table and the publications that include that table. It
/// omits tables that are published, but not by the publication $1.
fn build_index_query() -> String {
    let [publication, schema, table, index] = ["pubname", "nspname", "t.relname", "i.relname"].map(build_name_sql);
    format!(
        "WITH published AS MATERIALIZED (
            SELECT {publication} AS name, t.relid FROM pg_publication, pg_get_publication_tables(pubname::text) t)
        SELECT format('%I.%I', {schema}, {table}), format('%I.%I', {schema}, {index}),
            array_remove(array_agg(DISTINCT p.name), NULL)
        FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
            JOIN pg_namespace n ON n.oid = t.relnamespace
            CROSS JOIN LATERAL (SELECT t.oid UNION SELECT relid::oid FROM pg_partition_ancestors(t.oid)) a (relid)
            LEFT JOIN published p USING (relid)
        WHERE indisreplident AND i.relname ~ '_pgsluice_[0-9a-f]{{8}}$'
        GROUP BY 1, 2 HAVING coalesce(bool_or(p.name = $1), true) ORDER BY 1"
    )
}

/// Returns no lines if there is no such index. `publication` is the pipeline's, if it is known.
pub(super) async fn describe_identity_indexes(sql: &SqlConnection, publication: Option<&str>) -> Result<Vec<String>> {
    let (mut lines, mut statements, mut is_published) = (Vec::new(), Vec::new(), false);
    for row in sql.query_typed(&build_index_query(), &[(&publication, Type::TEXT)]).await? {
        let (table, index, publications): (&str, &str, Vec<&str>) = (row.get(0), row.get(1), row.get(2));
        let other_publications: Vec<_> =
            publications.iter().copied().filter(|name| Some(*name) != publication).collect();
        lines.push(format!("The index {index} stays as the replica identity of {table}."));
        if other_publications.is_empty() {
            is_published |= !publications.is_empty();
            statements.push(format!("  ALTER TABLE ONLY {table} REPLICA IDENTITY DEFAULT;"));
            statements.push(format!("  DROP INDEX CONCURRENTLY {index};"));
        } else {
            lines.push(format!("  Keep it while the table is in the publication {}.", other_publications.join(", ")));
        }
    }
    if !statements.is_empty() {
        lines.push("To undo that, run these in order, as the tables' owner:".into());
        lines.push("  SET lock_timeout = '2s';".into());
        // PostgreSQL refuses updates and deletes while a publication needs columns that the identity lacks.
        let dropped_publication = publication.filter(|_| is_published);
        lines.extend(dropped_publication.map(|name| format!("  DROP PUBLICATION {};", quote_ident(name))));
    }
    Ok(lines.into_iter().chain(statements).collect())
}
