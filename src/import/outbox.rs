//! Debezium's `EventRouter`, as one of `[[outbox.routers]]`.

use toml::Table;

use super::converters::{ConverterKind, Converters};
use super::document::build_table;
use super::patterns::take_pattern;
use super::properties::PropertySet;

/// Returns its settings, without those that select its tables.
pub fn take_outbox_router(set: &mut PropertySet, prefix: &str, converters: &Converters) -> Table {
    let to_name = |option: &str| format!("{prefix}{option}");
    let skips_missing_fields =
        set.take_choice(&to_name("table.field.additional.missing"), &[("error", false), ("ignore", true)]);
    let fails_on_missing_fields = set.take_flag(&to_name("table.fields.additional.error.on.missing"));
    let update_modes = [("warn", "warn"), ("error", "warn"), ("fatal", "block")];
    let mut router = build_table!(
        "id_column" => set.take_text(&to_name("table.field.event.id")),
        "key_column" => set.take_text(&to_name("table.field.event.key")).or(set.take_text(&to_name("table.field.event.payload.id"))),
        "payload_column" => set.take_text(&to_name("table.field.event.payload")),
        "route_column" => set.take_text(&to_name("route.by.field")),
        "timestamp_column" => set.take_text(&to_name("table.field.event.timestamp")),
        "version_column" => set.take_text(&to_name("table.field.event.schema.version")),
        "match" => take_pattern(set, &to_name("route.topic.regex")),
        "topic" => set.take_replacement(&to_name("route.topic.replacement"), &to_name("route.topic.regex")),
        "skip_missing_fields" => skips_missing_fields.or(fails_on_missing_fields.map(|fails| !fails)),
        "on_update" => set.take_choice(&to_name("table.op.invalid.behavior"), &update_modes)
            .or(set.take_choice(&to_name("debezium.op.invalid.behavior"), &update_modes)),
        "expand_json" => set.take_flag(&to_name("table.expand.json.payload")),
        "keep_nulls" => set.take_choice(&to_name("table.json.payload.null.behavior"), &[("ignore", false), ("optional_bytes", true)]),
        "keep_empty_arrays" => set.take_choice(&to_name("table.json.payload.empty.array.behavior"), &[("ignore", false), ("optional_string", true)]),
        "tombstone_on_empty" => set.take_flag(&to_name("route.tombstone.on.empty.payload")),
        "raw_payload" => (converters.value == ConverterKind::Raw).then_some(true),
    );
    let fields = take_additional_fields(set, &to_name("table.fields.additional.placement"));
    router.extend((!fields.is_empty()).then(|| ("fields".into(), fields.into())));
    set.ignore_property(&to_name("table.field.event.type"), "EventRouter does not use it");
    set.ignore_remaining(&to_name("tracing."), "pgsluice reports no spans");
    router
}

fn take_additional_fields(set: &mut PropertySet, name: &str) -> Vec<Table> {
    let mut fields = Vec::new();
    for entry in set.take_list(name) {
        match entry.split(':').map(str::trim).collect::<Vec<_>>()[..] {
            [column, placement @ ("header" | "envelope" | "partition"), ref alias @ ..] if alias.len() <= 1 => {
                fields.push(build_table!("column" => Some(column), "to" => Some(placement), "name" => alias.first().copied()));
            }
            _ => set.refuse_property(name, "write each entry as column:placement or column:placement:name, with the placement header, envelope or partition"),
        }
    }
    fields
}
