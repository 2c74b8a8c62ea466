//! Records as Kafka Connect models them, for JSON, for Debezium's dialect, and for the settings that shape a record.
//!
//! A key or a value is described once per table, as a tree of `schema::ConnectField`. For each row `event_writer` walks
//! that tree, `cell` converts PostgreSQL's text, and a `sink::ValueSink` appends the encoding's bytes to the batch.

pub mod cell;
pub mod cell_reader;
pub mod compound;
pub mod conversion;
pub mod debezium_types;
pub mod decoder;
mod document;
pub mod envelope;
pub mod event_record;
pub mod event_writer;
mod extensions;
pub mod field_names;
mod geometry;
pub mod headers;
pub mod key;
pub mod logical_types;
pub mod metadata_records;
pub mod names;
pub mod native_types;
pub mod outbox;
pub mod outbox_event;
mod outbox_fields;
pub mod provenance;
pub mod record;
pub mod scan;
pub mod schema;
mod settings;
pub mod shaping;
pub mod sink;
mod source_cache;
mod string_reader;
pub mod string_sink;
mod temporal;
pub mod value;
pub mod watermark;
