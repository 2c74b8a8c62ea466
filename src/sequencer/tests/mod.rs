//! Unit tests, one file for each component. `simulation` tests them together.

mod catalog_update;
mod change_processor;
mod checkpointer;
mod conflict_tracker;
mod fixture;
mod load_scheduler;
mod lookup;
mod record_writer;
mod repair;
mod request_tracker;
mod sent_records;
mod stream_decoder;
mod sweep_scheduler;
mod table_lifecycle;
mod table_registrar;
mod table_registry;
mod toast_resolver;
