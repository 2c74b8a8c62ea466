//! Compares each topic with the rows that the publication shows, while the application keeps writing.
//!
//! A topic lags behind its table, so a difference counts only if the pipeline has since caught up and no later record
//! explains it. A comparison that overlaps DDL or a reload is repeated. Tables are read as a load reads them, so no
//! withheld value is read, and only keys are reported. Every comparison blocks, so it runs outside the async runtime.

mod comparison;
mod context;
mod coverage;
mod feed;
mod keyed;
mod keyless;
mod small_tables;
mod table;
mod verifier;

pub use comparison::{RowDifferences, TableComparison};
pub use coverage::TableCoverage;
pub use feed::TopicFeed;
pub use table::compare_stored_table;
pub use verifier::Verifier;
