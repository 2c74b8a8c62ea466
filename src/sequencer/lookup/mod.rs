//! Looks up a key's latest record in its own topic, where neither the stream nor the table has the required data.
//!
//! A lookup commits the pending records and reads a partition, so one request serves all buffered frames. Its results
//! are cached, and each record that is written for a cached key replaces the entry.

mod cache;
mod deletes;
mod values;

pub(super) use cache::LookupCache;
pub(super) use deletes::DeleteRoute;
pub(super) use values::{EarlierValues, ValueLookup};
