//! Reads domains, arrays, enums, composite types and ranges from `pg_type`.

use tokio_postgres::Row;
use xxhash_rust::xxh3::xxh3_64;

use super::names::build_name_sql;
use super::text_sources::iter_text_source_oids;
use crate::error::Result;
use crate::model::definition::EnumLabel;
use crate::model::type_catalog::{TypeCatalog, TypeStructure};
use crate::postgres::SqlConnection;

pub(super) async fn read_types(sql: &SqlConnection) -> Result<TypeCatalog> {
    let label = build_name_sql("enumlabel");
    // Every table has a composite type, so only those are read that a column, array, domain or range refers to.
    let query = format!(
        "WITH used AS (
             SELECT atttypid AS oid FROM pg_attribute WHERE attrelid >= 16384 AND atttypid >= 16384
             UNION SELECT typbasetype FROM pg_type UNION SELECT rngsubtype FROM pg_range
         ), referenced AS (SELECT oid FROM used UNION SELECT typelem FROM pg_type JOIN used USING (oid))
         SELECT t.oid, t.typtype, t.typbasetype, t.typtypmod, t.typndims, t.typelem, t.typdelim = ',',
             CASE t.typtype WHEN 'e' THEN ARRAY(SELECT {label} FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid) END,
             CASE t.typtype
                 WHEN 'e' THEN ARRAY(SELECT xmin::text::oid FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid)
             END,
             CASE t.typtype
                 WHEN 'c' THEN ARRAY(
                     SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum)
                 WHEN 'r' THEN ARRAY(SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
                 WHEN 'm' THEN ARRAY(
                     SELECT rngsubtype FROM pg_range r WHERE to_jsonb(r) ->> 'rngmultitypid' = t.oid::text)
             END
         FROM pg_type t
         WHERE t.typtype IN ('d', 'e', 'r', 'm') OR t.typoutput = 'array_out'::regproc
             OR t.typtype = 'c' AND t.oid IN (SELECT oid FROM referenced)"
    );
    let read_money_scale = sql.query_typed_one("SELECT scale(0::money::numeric)", &[]);
    let (money_row, rows) = tokio::try_join!(biased; read_money_scale, sql.query_typed(&query, &[]))?;
    let money_scale: i32 = money_row.get(0);
    let text_sources = iter_text_source_oids().map(|oid| (oid, TypeStructure::TextSource));
    let structures = rows.iter().map(|row| (row.get(0), parse_structure(row))).chain(text_sources);
    Ok(TypeCatalog { structures: structures.collect(), money_scale: money_scale as u8, facts: Default::default() })
}

fn parse_structure(row: &Row) -> TypeStructure {
    match row.get::<_, i8>(1) as u8 {
        b'd' => TypeStructure::Domain { base_oid: row.get(2), typmod: row.get(3), dimensions: row.get(4) },
        b'e' => {
            let labels = row.get::<_, Vec<&str>>(7).into_iter().zip(row.get::<_, Vec<u32>>(8));
            let mut labels =
                Vec::from_iter(labels.map(|(text, xmin)| EnumLabel { hash: xxh3_64(text.as_bytes()), xmin }));
            labels.sort_by_key(|label| label.hash);
            TypeStructure::Enum(labels)
        }
        b'c' | b'r' | b'm' => TypeStructure::Composite(row.get(9)),
        _ => TypeStructure::Array { element_oid: row.get(5), is_comma_delimited: row.get(6) },
    }
}
