//! Turns the slot's frames into records. This is the hot path: an ordinary row costs one hash lookup and no allocation.
//!
//! A frame is consumed only after its records are written, so a step that returns an `IoRequest` can be repeated.

mod change_filter;
mod change_processor;
mod decoder;
mod deferred_changes;
mod fragment;
mod reduce;
mod relation_cache;
mod replayer;
mod route;
mod route_builder;
mod row_writer;
mod tuples;

pub(super) use change_processor::ChangeProcessor;
#[cfg(test)]
pub(super) use decoder::SourceTransaction;
pub(super) use decoder::{StreamDecoder, StreamEvent};
pub use deferred_changes::ReplayStart;
pub(super) use deferred_changes::{DeferralStage, DeferredChanges};
pub(super) use fragment::FragmentAssembler;
pub(super) use relation_cache::RelationCache;
pub(super) use replayer::ChangeReplayer;
pub(super) use route::Route;
pub(super) use tuples::{BufferedFrames, StreamedRow, TupleBuffers};
