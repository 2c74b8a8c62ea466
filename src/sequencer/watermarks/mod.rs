//! Decides what each watermark says. A watermark starts as a candidate, which a checkpoint between two source
//! transactions creates. It is ready when both of these have happened, in either order:
//!
//! - That checkpoint is committed, which gives the offsets.
//! - A catalog poll that began after the checkpoint has been applied, and sees every streamed transaction. DDL before
//!   the candidate's LSN has no event, so each table that a poll finds changed until then is incomplete in it.
//!
//! There is one candidate at a time, and nothing is stored: a session's first watermark lists all offsets.

mod offsets;
mod topics;
mod tracker;

pub(super) use tracker::WatermarkTracker;
