//! Format 1 of the state and control topics: the only code that serializes their records' values.
//!
//! Every key, value and field order here is stored, so none may change; `tests/state.rs` pins them byte for byte. A new
//! field must be optional, and is omitted at its default. An absent `Option` field is read as `None`.

mod checkpoint;
mod column_type;
mod common;
mod control;
mod convert;
mod definition;
mod delivery;
mod epoch;
mod failure;
mod message_options;
mod progress;
mod record;
mod repair;
mod rules;
mod table;
mod takeover;

pub use control::{is_control_record, parse_request, serialize_request};
pub use epoch::{ABSENT_VALUE, EpochEntry, MARKER_VALUE, format_epoch_key, parse_epoch_key};
pub use failure::{parse_failure_report, parse_heartbeat_key, serialize_failure_report, serialize_heartbeat_key};
pub use record::{BLOCKED_KEY, CHECKPOINT_KEY, is_state_record, parse_record, parse_record_value, serialize_record};
pub use rules::serialize_rules;
