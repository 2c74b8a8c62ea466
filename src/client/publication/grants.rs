//! Lists the privileges that reading a published table requires, and which of them a role holds. `plan` prints the same
//! list that the preflight check of `run` enforces.

use std::collections::{BTreeMap, HashMap, HashSet};

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::extend_distinct;

use crate::error::Result;
use crate::model::catalog_table::{CatalogTable, CatalogTables};
use crate::model::quote::{quote_ident, quote_list, quote_table};
use crate::postgres::SqlConnection;

const SYSTEM_COLUMNS: [(i16, &str); 2] = [(-1, "ctid"), (-6, "tableoid")];

/// `role` is the role named `$1`, or PUBLIC if it does not exist yet.
const ROLE_CTE: &str = "role AS (
    SELECT r.oid, coalesce(r.rolname, 'public') AS name, r.rolsuper, r.rolreplication, r.rolbypassrls
    FROM (SELECT) one LEFT JOIN pg_roles r ON r.rolname = coalesce($1::text, current_user::text))";

/// For each table, the schemas and functions that its reads refer to, and the columns of its partition keys.
///
/// A load that reads a partition through its root repeats the partition's constraint, so that the others are pruned. A
/// hash constraint has no type, operator or collation in it. A reread compares the key as its index does.
const DEPENDENCIES_QUERY: &str = r"
    link (child, parent) AS (
        SELECT inhrelid, inhparent FROM pg_inherits JOIN pg_partitioned_table ON partrelid = inhparent
    ), descendant (root, relid) AS (
        SELECT root, root FROM unnest($2::oid[]) root
        UNION SELECT root, child FROM descendant JOIN link ON parent = relid
    ), ancestor (root, relid) AS (
        SELECT root, root FROM unnest($2::oid[]) root
        UNION SELECT root, parent FROM ancestor JOIN link ON child = relid
    ), partition_key AS (
        SELECT root, p.* FROM (TABLE descendant UNION TABLE ancestor) t JOIN pg_partitioned_table p ON partrelid = relid
    ), expression_part (root, partrelid, field, value) AS (
        SELECT root, partrelid, m[1], m[2]::oid FROM partition_key,
            regexp_matches(partexprs::text, ':(varattno|funcid|opfuncid|opno|consttype|resulttype) (\d+)', 'g') m
        UNION SELECT root, partrelid, 'consttype', m[1]::oid
        FROM partition_key JOIN link ON parent = partrelid JOIN pg_class c ON c.oid = child,
            regexp_matches(c.relpartbound::text, ':consttype (\d+)', 'g') m
    ), key_attribute AS (
        SELECT root, attname, atttypid, partstrat <> 'h' AND attnum = ANY(partattrs) AS is_compared
        FROM partition_key k JOIN pg_attribute ON attrelid = k.partrelid AND attnum > 0
        WHERE attnum = ANY(partattrs) OR (k.partrelid, attnum::oid) IN (
            SELECT partrelid, value FROM expression_part WHERE field = 'varattno')
    ), comparison (root, opclass, collid, is_equality) AS (
        SELECT root, partclass[i], partcollation[i], partstrat = 'l'
        FROM partition_key, generate_series(0, partnatts - 1) i WHERE partstrat <> 'h'
        UNION
        SELECT root, coalesce(x.opclass, (
                SELECT oid FROM pg_opclass WHERE opcdefault AND opcmethod = 403 AND opcintype = a.atttypid)),
            nullif(x.collid, a.attcollation), true
        FROM unnest($3::oid[], $4::text[]) k (root, name)
        JOIN pg_attribute a ON a.attrelid = root AND a.attname = k.name::name
        LEFT JOIN LATERAL (
            SELECT indclass[i] AS opclass, indcollation[i] AS collid
            FROM pg_index, generate_series(0, indnkeyatts - 1) i
            WHERE indrelid = root AND indisunique AND indkey[i] = a.attnum
            ORDER BY indisprimary DESC, indisreplident DESC LIMIT 1) x ON true
    ), operator AS (
        SELECT root, oprnamespace, oprcode::oid FROM comparison JOIN pg_opclass c ON c.oid = opclass
        JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
        JOIN pg_operator o ON o.oid = amopopr
        WHERE NOT is_equality OR CASE opcmethod WHEN 403 THEN amopstrategy = 3 ELSE oprname = '=' END
        UNION SELECT root, oprnamespace, oprcode FROM expression_part JOIN pg_operator ON oid = value AND field = 'opno'
    ), namespace (root, oid) AS (
        SELECT root, oprnamespace FROM operator
        UNION SELECT root, collnamespace FROM comparison JOIN pg_collation ON oid = collid
        UNION SELECT root, typnamespace FROM key_attribute JOIN pg_type ON oid = atttypid AND is_compared
        UNION SELECT root, typnamespace FROM expression_part JOIN pg_type ON oid = value AND field LIKE '%type'
        UNION SELECT root, pronamespace FROM expression_part JOIN pg_proc ON oid = value AND field = 'funcid'
    ), routine (root, oid) AS (
        SELECT root, oprcode FROM operator UNION SELECT root, value FROM expression_part WHERE field LIKE '%funcid'
    )
    SELECT root, 'column', attname::text, false FROM key_attribute
    UNION SELECT root, 'schema', nspname::text, has_schema_privilege(role.name, n.oid, 'USAGE')
        FROM namespace JOIN pg_namespace n USING (oid), role WHERE nspname <> 'pg_catalog'
    UNION SELECT root, 'function', f.oid::regprocedure::text, has_function_privilege(role.name, f.oid, 'EXECUTE')
        FROM routine f, role WHERE NOT has_function_privilege('public', f.oid, 'EXECUTE')
    ORDER BY 1, 2, 3";

pub(crate) struct Grant {
    /// The object of "it lacks" in an error's cause.
    pub privilege: String,
    pub statement: String,
    pub is_held: bool,
}

/// What the loads and rereads of one published table refer to.
pub(crate) struct TableRead<'a> {
    pub table: &'a CatalogTable,
    pub sent_columns: Vec<String>,
    pub filter_columns: Vec<String>,
    /// Some column is withheld, so SELECT is granted by column.
    pub has_withheld_columns: bool,
    /// Empty if no update can arrive without its out-of-line values.
    pub reread_key: Vec<String>,
    pub uses_partition_bounds: bool,
}

pub(crate) struct RolePrivileges {
    pub quoted_role: String,
    pub can_replicate: bool,
    role: Option<String>,
    bypasses_row_security: bool,
    quoted_database: String,
    database_privileges: Vec<String>,
    /// Pairs of a schema and USAGE or CREATE.
    schema_privileges: HashSet<(String, String)>,
    tables: HashMap<u32, TablePrivileges>,
}

#[derive(Default)]
struct TablePrivileges {
    can_select_all: bool,
    selectable_columns: Vec<i16>,
    /// Policies apply to the role, unless it has BYPASSRLS.
    is_under_row_security: bool,
    /// The columns whose values can be stored out of line.
    toastable_columns: Vec<i16>,
}

impl RolePrivileges {
    /// Reads the privileges of `role`, or of the session's role, on `tables` and their schemas.
    pub async fn read_privileges(sql: &SqlConnection, role: Option<&str>, tables: &CatalogTables) -> Result<Self> {
        let query = format!(
            "WITH {ROLE_CTE} SELECT coalesce($1, current_user::text), current_database(),
                 (rolsuper OR rolreplication OR pg_has_role(oid, to_regrole('rds_replication'), 'USAGE')) IS TRUE,
                 (rolsuper OR rolbypassrls) IS TRUE,
                 ARRAY(SELECT p FROM unnest(ARRAY['CONNECT', 'CREATE']) p
                       WHERE has_database_privilege(name, current_database(), p))
             FROM role"
        );
        let (oids, schema_names): (Vec<_>, Vec<_>) = tables.iter().map(|table| (table.oid, &table.name.schema)).unzip();
        let schemas_query = format!(
            "WITH {ROLE_CTE} SELECT nspname, p FROM role, pg_namespace n, unnest(ARRAY['USAGE', 'CREATE']) p
             WHERE nspname::text = ANY($2) AND has_schema_privilege(name, n.oid, p)"
        );
        let tables_query = format!(
            "WITH {ROLE_CTE} SELECT c.oid, has_table_privilege(name, c.oid, 'SELECT') IS TRUE,
                 ARRAY(SELECT attnum FROM pg_attribute
                       WHERE attrelid = c.oid AND attacl IS NOT NULL
                           AND has_column_privilege(name, c.oid, attnum, 'SELECT')),
                 relrowsecurity AND (relforcerowsecurity OR rolsuper
                     OR NOT pg_has_role(role.oid, relowner, 'USAGE')) IS NOT FALSE,
                 ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attlen = -1 AND NOT attisdropped)
             FROM role, pg_class c JOIN unnest($2::oid[]) listed (oid) USING (oid)"
        );
        let role_parameter = [(&role as _, Type::TEXT)];
        let schema_parameters = [(&role as _, Type::TEXT), (&schema_names as _, Type::TEXT_ARRAY)];
        let table_parameters = [(&role as _, Type::TEXT), (&oids as _, Type::OID_ARRAY)];
        let (row, schema_rows, table_rows) = tokio::try_join!(
            biased;
            sql.query_typed_one(&query, &role_parameter),
            sql.query_typed(&schemas_query, &schema_parameters),
            sql.query_typed(&tables_query, &table_parameters)
        )?;
        let parse_table = |row: &Row| TablePrivileges {
            can_select_all: row.get(1),
            selectable_columns: row.get(2),
            is_under_row_security: row.get(3),
            toastable_columns: row.get(4),
        };
        Ok(Self {
            role: role.map(String::from),
            quoted_role: quote_ident(row.get(0)),
            quoted_database: quote_ident(row.get(1)),
            can_replicate: row.get(2),
            bypasses_row_security: row.get(3),
            database_privileges: row.get(4),
            schema_privileges: schema_rows.iter().map(|row| (row.get(0), row.get(1))).collect(),
            tables: table_rows.iter().map(|row| (row.get(0), parse_table(row))).collect(),
        })
    }

    pub fn build_database_grant(&self, privilege: &str) -> Grant {
        let is_held = self.database_privileges.iter().any(|name| name == privilege);
        self.build_grant(privilege, &format!("DATABASE {}", self.quoted_database), is_held)
    }

    pub fn build_schema_grant(&self, privilege: &str, schema: &str) -> Grant {
        let is_held = self.schema_privileges.contains(&(schema.into(), privilege.into()));
        self.build_grant(privilege, &format!("SCHEMA {}", quote_ident(schema)), is_held)
    }

    fn build_grant(&self, privilege: &str, object: &str, is_held: bool) -> Grant {
        let statement = format!("GRANT {privilege} ON {object} TO {};", self.quoted_role);
        Grant { privilege: format!("{privilege} on {object}"), statement, is_held }
    }

    /// Whether a load reads this partition under its own name. It matches `LeafTable::is_directly_readable`.
    pub fn can_read_directly(&self, leaf: &CatalogTable) -> bool {
        self.tables.get(&leaf.oid).is_some_and(|table| table.can_select_all)
            && self.build_schema_grant("USAGE", &leaf.name.schema).is_held
            && !leaf.has_row_security
    }

    /// Returns the grants for each of `reads`, in the same order.
    pub async fn list_read_grants(&self, sql: &SqlConnection, reads: &[TableRead<'_>]) -> Result<Vec<Vec<Grant>>> {
        let partitioned_oids: Vec<_> =
            reads.iter().filter(|read| read.uses_partition_bounds).map(|read| read.table.oid).collect();
        let rereads = reads.iter().filter(|read| self.has_toastable_value(read));
        let (key_tables, key_columns): (Vec<_>, Vec<_>) =
            rereads.flat_map(|read| read.reread_key.iter().map(|name| (read.table.oid, name))).unzip();
        let query = format!("WITH RECURSIVE {ROLE_CTE}, {DEPENDENCIES_QUERY}");
        let mut dependencies: BTreeMap<u32, Vec<Row>> = BTreeMap::new();
        let parameters = [
            (&self.role as _, Type::TEXT),
            (&partitioned_oids as _, Type::OID_ARRAY),
            (&key_tables as _, Type::OID_ARRAY),
            (&key_columns as _, Type::TEXT_ARRAY),
        ];
        if !(partitioned_oids.is_empty() && key_tables.is_empty()) {
            for row in sql.query_typed(&query, &parameters).await? {
                dependencies.entry(row.get(0)).or_default().push(row);
            }
        }
        let list_grants = |read: &TableRead| self.list_table_grants(read, dependencies.remove(&read.table.oid));
        Ok(reads.iter().map(list_grants).collect())
    }

    /// An update always carries its key, so only another column can need a reread.
    fn has_toastable_value(&self, read: &TableRead) -> bool {
        let toastable_columns =
            self.tables.get(&read.table.oid).map(|table| read.table.list_column_names(&table.toastable_columns));
        toastable_columns
            .iter()
            .flatten()
            .any(|name| read.sent_columns.contains(name) && !read.reread_key.contains(name))
    }

    fn list_table_grants(&self, read: &TableRead, dependencies: Option<Vec<Row>>) -> Vec<Grant> {
        let table = read.table;
        let mut grants = vec![self.build_schema_grant("USAGE", &table.name.schema)];
        let mut columns = list_loaded_columns(read);
        for row in dependencies.into_iter().flatten() {
            let name: String = row.get(2);
            match row.get(1) {
                "column" => extend_distinct(&mut columns, [&name]),
                "schema" if name == table.name.schema => {}
                "schema" => {
                    grants.push(self.build_grant("USAGE", &format!("SCHEMA {}", quote_ident(&name)), row.get(3)))
                }
                _ => grants.push(self.build_grant("EXECUTE", &format!("FUNCTION {name}"), row.get(3))),
            }
        }
        let no_privileges = TablePrivileges::default();
        let table_privileges = self.tables.get(&table.oid).unwrap_or(&no_privileges);
        let mut selectable_columns = table.list_column_names(&table_privileges.selectable_columns);
        let system_columns =
            SYSTEM_COLUMNS.iter().filter(|(number, _)| table_privileges.selectable_columns.contains(number));
        selectable_columns.extend(system_columns.map(|(_, name)| name.to_string()));
        let column_list =
            if read.has_withheld_columns { format!(" ({})", quote_list(&columns)) } else { String::new() };
        grants.push(Grant {
            privilege: "SELECT".into(),
            statement: format!("GRANT SELECT{column_list} ON {} TO {};", quote_table(&table.name), self.quoted_role),
            is_held: table_privileges.can_select_all || columns.iter().all(|name| selectable_columns.contains(name)),
        });
        grants.extend(table_privileges.is_under_row_security.then(|| Grant {
            privilege: "BYPASSRLS, so row-level security could hide rows from it".into(),
            statement: format!("ALTER ROLE {} BYPASSRLS;", self.quoted_role),
            is_held: self.bypasses_row_security,
        }));
        grants
    }
}

pub(crate) fn format_replication_grant(quoted_role: &str, is_rds: bool) -> String {
    if is_rds {
        format!("GRANT rds_replication TO {quoted_role};")
    } else {
        format!("ALTER ROLE {quoted_role} REPLICATION;")
    }
}

/// Returns the columns that a load reads: the row address, the sent columns and the row filter's.
fn list_loaded_columns(read: &TableRead) -> Vec<String> {
    let address_columns = read.table.is_partitioned.then_some("tableoid").into_iter().chain(["ctid"]);
    let mut columns = Vec::from_iter(address_columns.map(String::from));
    extend_distinct(&mut columns, read.sent_columns.iter().chain(&read.filter_columns));
    columns
}
