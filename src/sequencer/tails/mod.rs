//! Keeps the topics exact in idempotent mode, where the records after the last checkpoint outlast a crash.
//!
//! Each partition keeps its own prefix of them, its tail. The next session processes the stream from the checkpoint as
//! usual, so that it derives the same state, and follows four rules until it has passed every tail:
//!
//! 1. A streamed record is dropped if its topic's tail has a record with its ordinal (`replay`).
//! 2. It is also dropped if its partition has a later record, which it would overwrite. Its table is then repaired.
//! 3. Any other gets the position that it had (`record_writer::stamper`). A TRUNCATE's cutoff and a row that moves
//!    between partitions depend on that. Where it fails, the table is repaired.
//! 4. Nothing else takes a position: no sweep runs and no heartbeat is written. Loads and repairs wait for the stream
//!    anyway.
//!
//! Loads, repairs and sweeps continue from their stored progress, which the tails only correct (`progress`). What they
//! wrote past the checkpoint is no older than the changes before it in its partition, and rule 1 drops those.
//!
//! Positions are reserved before they are used (`reservation`), so a former leader's late records rank below the cutoff
//! of any repair.

mod progress;
mod replay;
mod reservation;

pub(super) use replay::TailReplay;
pub(super) use reservation::PositionReservation;
