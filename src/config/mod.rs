//! The settings of one pipeline. Flags override environment variables, which override the file.
//!
//! Every accepted setting is enforced, so an unknown key is an error. Types that can hold a secret have no `Debug`.

mod auth;
mod events;
mod file;
mod flags;
mod outbox;
mod pattern_rules;
mod registry;
mod secret;
mod sections;
mod settings;
mod source_locations;
mod table;
#[cfg(test)]
mod tests;
mod topic_route;
mod values;
mod watermarks;

pub use auth::{AuthConfig, AuthType};
pub(crate) use file::parse_config;
pub use flags::GlobalFlags;
pub use outbox::OutboxConfig;
pub use pattern_rules::{MaskRule, PatternRules};
pub use registry::{RegistryConfig, SchemaIdKind};
pub use secret::read_secret;
pub use sections::is_pattern;
pub use settings::{
    Config, KafkaConfig, LoadConfig, MasksConfig, PostgresConfig, PublicationConfig, PublicationTables, TopicsConfig,
};
pub use table::{IdentityMode, PublishOperation, ReloadMode, TableConfig, TruncateMode, WithholdIn};
pub use watermarks::WatermarksConfig;
