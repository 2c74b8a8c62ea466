//! The Avro encoding. No other module reads or writes Avro bytes, or builds schemas.
//!
//! The writers and readers depend on the order of the fields in `schemas/*.avsc`. They use no Avro library, which
//! would allocate for each name and value, and quote row values in its errors.

mod cell;
pub mod connect_schema;
pub mod decode;
pub mod framing;
pub mod key;
mod metadata;
pub mod outbox;
mod read;
mod scan;
pub mod schema;
pub mod sink;
pub mod source;
pub mod transcode;
pub mod value;
mod wire;

pub use metadata::has_pipeline_metadata;
pub use wire::read_schema_id;
