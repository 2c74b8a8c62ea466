//! Parsers for the bytes that PostgreSQL sends. They do no I/O, and malformed input gives an error, never a panic.

pub(super) mod byte_reader;
pub mod copy_text;
pub mod frame;
pub(super) mod header;
pub mod pgoutput;
pub(super) mod server_error;
