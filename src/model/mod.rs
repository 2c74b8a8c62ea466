//! Plain data that every layer shares. Nothing here does I/O.

pub mod batch;
pub mod checkpoint;
pub mod chunk_sizer;
pub mod column_type;
pub mod control_request;
pub mod definition;
pub mod field_history;
pub mod former_columns;
pub mod lsn;
pub mod mask;
pub mod message_options;
pub mod pipeline_state;
pub mod quote;
pub mod relation;
pub mod retention;
pub mod row;
pub mod rules_version;
pub mod snapshot;
pub mod table_read;
pub mod table_record;
pub mod table_state;
pub mod time;
pub mod topic_read;
pub mod topic_template;
