//! Parses and formats values in PostgreSQL's text format. Nothing here depends on an encoding.
//!
//! The text is that of `DateStyle = ISO`, `TimeZone = UTC` and `bytea_output = hex`. Any other is unfit, never guessed.

pub mod array;
pub mod binary;
pub mod calendar;
pub mod decimal;
pub mod interval;
pub mod java_number;
pub mod scalar;
pub mod user_input;
pub mod utf8;
