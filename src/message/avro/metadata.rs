//! Recognizes a pipeline's values without their schemas, for when the schema registry is unavailable.
//!
//! A value's row cannot be parsed without its schema, but the metadata fields that follow the row are fixed.

use std::sync::LazyLock;

use memchr::memmem;

use super::decode::{read_column_names, read_unfit_map};
use super::schema::{SOURCE_TEMPLATE, parse_fields};
use super::source::CONNECTOR_NAME;
use super::wire::{AvroReader, split_header, write_bytes};
use crate::message::fields::SchemaField;
use crate::message::operation::{EventCause, Op};
use crate::model::column_type::ColumnType;

/// The fields of `source` that follow `name`.
static TRAILING_SOURCE_FIELDS: LazyLock<Vec<SchemaField>> = LazyLock::new(|| {
    let fields = SOURCE_TEMPLATE["fields"].as_array().and_then(|fields| parse_fields(fields));
    fields.expect("source.avsc is valid").into_iter().skip_while(|field| field.name != "name").skip(1).collect()
});

/// Whether `framed` ends with the metadata of an envelope or an outbox message of `pipeline_name`, or with that of a
/// flat value, which does not name its pipeline.
pub fn has_pipeline_metadata(framed: &[u8], pipeline_name: &str) -> bool {
    let Ok((_, body)) = split_header(framed) else { return false };
    let mut source_prefix = Vec::new();
    [CONNECTOR_NAME, pipeline_name].iter().for_each(|text| write_bytes(text.as_bytes(), &mut source_prefix));
    let mut source_offsets = memmem::find_iter(body, &source_prefix).map(|offset| offset + source_prefix.len());
    let ends_with = |offset: usize, skip_metadata: fn(&mut AvroReader) -> Option<()>| {
        let mut reader = AvroReader(&body[offset..]);
        skip_metadata(&mut reader).is_some() && reader.0.is_empty()
    };
    source_offsets.any(|offset| ends_with(offset, skip_source_metadata))
        || (0..body.len()).rev().any(|offset| ends_with(offset, skip_flat_metadata))
}

fn skip_source_metadata(reader: &mut AvroReader) -> Option<()> {
    for field in TRAILING_SOURCE_FIELDS.iter() {
        if field.name == "cause" { skip_cause(reader) } else { reader.skip_fields(std::slice::from_ref(field)) }?;
    }
    // An outbox message ends with its source.
    if reader.0.is_empty() {
        return Some(());
    }
    let (_op, _processing_time) = (reader.read_op()?, reader.skip_nullable(&ColumnType::Long)?);
    skip_column_lists(reader)
}

fn skip_flat_metadata(reader: &mut AvroReader) -> Option<()> {
    let op = reader.read_op()?;
    reader.read_bool().filter(|&is_deleted| is_deleted == matches!(op, Op::Delete | Op::Truncate))?;
    let (_position, _commit_time) = (reader.read_long()?, reader.read_long()?);
    skip_cause(reader)?;
    reader.skip_nullable(&ColumnType::Long)?;
    skip_column_lists(reader)
}

fn skip_cause(reader: &mut AvroReader) -> Option<()> {
    let text = reader.read_string()?;
    EventCause::ALL.iter().any(|cause| cause.as_str() == text).then_some(())
}

/// Skips `unfit`, `reread` and `missing`.
fn skip_column_lists(reader: &mut AvroReader) -> Option<()> {
    read_unfit_map(reader, |_, _| Some(()))?;
    read_column_names(reader)?;
    read_column_names(reader).map(drop)
}
