//! Creates, checks and monitors the pipeline's topics, and registers their schemas.
//!
//! Nothing is written to a topic, and none is deleted, unless it is the pipeline's own, or is empty and unclaimed.

mod acquirer;
mod audit;
mod claim;
mod event_topics;
mod partition_counts;
mod provisioner;
mod retention;
mod tenant_topics;
mod topic_monitor;

pub use acquirer::TopicAcquirer;
pub use audit::{ReloadScope, audit_pipeline_topics, audit_table_topics};
pub use partition_counts::adopt_partition_counts;
pub use provisioner::Provisioner;
pub use retention::{check_metadata_topics, log_expiring_topics};
pub use tenant_topics::adopt_tenant_topics;
pub use topic_monitor::TopicMonitor;
