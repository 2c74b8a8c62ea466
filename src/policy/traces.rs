//! Selects the traces that concern one table, for its definition.

use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::definition::TableDefinition;
use crate::model::traces::{TableTraces, TextStamp};

/// `previous` has the traces of the table's last definition. A type that `snapshot` has no hashes for gets no stamp.
pub(super) fn build_table_traces(
    snapshot: &CatalogSnapshot,
    definition: &TableDefinition,
    previous: Option<&TableTraces>,
) -> TableTraces {
    let (traces, columns) = (&snapshot.traces, &definition.columns);
    let filtered_schema_oid = definition.filter_oid.map(|_| snapshot.tree[definition.oid].schema_oid);
    let renamed_enums = columns.iter().filter(|column| traces.renamed_enum_oids.contains(&column.base_type_oid));
    let text_source_oids = columns.iter().flat_map(|column| snapshot.types.find_text_sources(column.type_oid));
    let text_stamps = text_source_oids.filter_map(|type_oid| {
        let previous_stamp = previous.and_then(|traces| traces.text_stamps.get(&type_oid));
        let previous_objects = traces.previous_object_hashes.get(&type_oid).map_or(&[][..], Vec::as_slice);
        Some((type_oid, build_text_stamp(traces.object_hashes.get(&type_oid)?, previous_stamp, previous_objects)))
    });
    TableTraces {
        schema: filtered_schema_oid.and_then(|oid| traces.schemas.get(&oid)).cloned(),
        renamed_enum_columns: renamed_enums.map(|column| column.number).collect(),
        text_stamps: text_stamps.collect(),
    }
}

/// A dropped object does not increment the revision, or a nightly job that drops tables would cause a reload each time.
/// Only `previous_objects` can distinguish a drop from a rename, so after a restart both increment it.
fn build_text_stamp(
    objects: &[(u32, i64)],
    previous: Option<&TextStamp>,
    previous_objects: &[(u32, i64)],
) -> TextStamp {
    let is_renamed = |&(oid, hash): &(u32, i64)| {
        objects.binary_search_by_key(&oid, |&(oid, _)| oid).is_ok_and(|index| objects[index].1 != hash)
    };
    let has_changed = |stamp: &TextStamp| {
        let has_previous_objects = sum_hashes(previous_objects, stamp.last_oid) == stamp.hash;
        if has_previous_objects {
            previous_objects.iter().any(is_renamed)
        } else {
            sum_hashes(objects, stamp.last_oid) != stamp.hash
        }
    };
    let last_oid = objects.last().map_or(0, |&(oid, _)| oid);
    let revision = previous.map_or(0, |stamp| stamp.revision + u64::from(has_changed(stamp)));
    TextStamp { last_oid, hash: sum_hashes(objects, last_oid), revision }
}

fn sum_hashes(objects: &[(u32, i64)], last_oid: u32) -> i64 {
    objects.iter().take_while(|(oid, _)| *oid <= last_oid).fold(0, |sum, (_, hash)| hash.wrapping_add(sum))
}
