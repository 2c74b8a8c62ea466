//! The JSON encoding, byte for byte as Kafka Connect's `JsonConverter` writes it.

pub mod reader;
pub mod schema;
pub mod sink;
pub mod string;
