//! `pgsluice run`: the connections, threads, clocks and retries around the sequencer.
//!
//! The `supervisor` runs one `session` after another. A session acquires `leadership`, and then runs the `event_loop`,
//! which feeds the sequencer and writes its records to the topics that `provisioning` prepares. `monitoring` keeps the
//! process status that `http` serves. Any error ends the session, and the next one starts from the stored checkpoint.

mod event_loop;
pub mod http;
mod leadership;
mod monitoring;
mod provisioning;
mod session;
mod source_stream;
mod stream_failures;
mod supervisor;
mod supervisor_state;
mod tail_scan;

pub use event_loop::{FrameReceiver, LsnConfirmer, read_wal_position};
pub use monitoring::{LoadProgress, ProcessState, ProcessStatus, poll_slot_while_failing};
pub use provisioning::{TopicAcquirer, check_metadata_topics, log_expiring_topics};
pub use session::build_sequencer_context;
pub use supervisor::supervise_sessions;
pub use supervisor_state::{RunOptions, SetupHandover};
