//! Binds the config's rules to tables and columns, and keeps them bound through DDL.
//!
//! The config uses names, but DDL can move a name to another object. So a section is bound to its table's OID and a
//! rule to its column's number when they first match, and both bindings are stored. Bindings follow renames, pass to a
//! table that takes over the name, and cover partitions. If several apply, each withholds what it would alone.

mod binder;
mod binding;
mod column_patterns;
mod conflicts;
mod partition_rules;
mod table_rules;
#[cfg(test)]
mod tests;

pub use binder::RuleBinder;
pub use binding::ColumnPolicy;
pub use column_patterns::match_column_patterns;
pub use conflicts::{check_hmac_key, find_setting_conflicts, may_merge_values};
pub use partition_rules::{find_bypassed_column_rule, has_stricter_rules};
pub use table_rules::TableRules;
