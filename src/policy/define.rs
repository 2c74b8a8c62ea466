//! Builds one table's definition from its catalog rows and its rules, and finds the errors that block it.
//!
//! This is where a column is withheld: one that is not in the definition is never read by a load or encoded.

use super::column_facts::build_facts;
use super::delivery::apply_delivery_settings;
use super::key::{build_key, check_leaf_identity, find_unconfirmed_key, has_invalid_key_index, select_key};
use super::key_choice::KeyChoice;
use super::message_settings::{find_id_kind_error, find_message_setting_error};
use super::partition_columns::resolve_partition_columns;
use super::resolved_catalog::SettingError;
use super::rules::{ColumnPolicy, TableRules, find_setting_conflicts, match_column_patterns};
use crate::config::Config;
use crate::error::{Error, ErrorCode};
use crate::message::MaskSecrets;
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::{CatalogColumn, CatalogTable, ReplicaIdentity};
use crate::model::column_type::ColumnType;
use crate::model::definition::{ColumnDefinition, LeafTable, TableDefinition};
use crate::model::delivery::TableDelivery;
use crate::model::mask::Mask;
use crate::model::pattern_binding::PatternBinding;
use crate::model::publication::PublicationInfo;
use crate::model::traces::TableTraces;

pub(super) struct DefinitionBuilder<'a> {
    pub snapshot: &'a CatalogSnapshot,
    pub publication: &'a PublicationInfo,
    /// One of the publication's `published_tables`.
    pub table: &'a CatalogTable,
    pub config: &'a Config,
    pub mask_secrets: &'a MaskSecrets,
    /// From the table's last definition.
    pub previous_patterns: Option<&'a PatternBinding>,
}

/// A published column, with what the rules of its sections and of `[rules]` do to it.
struct RuledColumn<'a> {
    column: &'a CatalogColumn,
    policy: ColumnPolicy,
    salt: Option<&'a str>,
}

impl DefinitionBuilder<'_> {
    /// In ascending OID order.
    pub fn iter_leaves(&self) -> impl Iterator<Item = &CatalogTable> {
        self.publication.published_tables[&self.table.oid].iter().map(|&oid| &self.snapshot.tables[oid])
    }

    /// Returns the definition without its traces, and all its errors, starting with `rule_error`.
    pub fn build_definition(
        &self,
        rules: TableRules,
        rule_error: Option<Error>,
    ) -> (TableDefinition, Vec<SettingError>) {
        // The key depends on which columns are exempt, and an exempt column outside the key would be sent in the value.
        let mut non_key_numbers = Vec::new();
        let (mut definition, setting_error) = loop {
            let (definition, setting_error) = self.build_candidate(&rules, &non_key_numbers);
            let exempt_numbers = list_exempt_non_key_numbers(&definition);
            if exempt_numbers.is_empty() {
                break (definition, setting_error);
            }
            non_key_numbers.extend(exempt_numbers);
        };
        let errors = self.list_errors(&definition, rule_error.or(setting_error));
        definition.error = errors.first().map(|first| first.error.clone());
        (definition, errors)
    }

    /// Returns a definition in which `exempt_keys` does not apply to the columns `non_key_numbers`.
    fn build_candidate(&self, rules: &TableRules, non_key_numbers: &[i16]) -> (TableDefinition, Option<Error>) {
        let Self { table, config, publication, .. } = *self;
        let settings = config.get_section_config(rules.get_section());
        let message_options = config.get_message_options(settings);
        let has_facts = message_options.is_debezium();
        let section_key = rules.list_key_names(config, table);
        let key_choice = KeyChoice::new(config, table, section_key, message_options.is_debezium());
        let (published_columns, pattern_binding) = self.apply_column_rules(rules, &key_choice, non_key_numbers);
        let (withheld_columns, sent_columns): (Vec<_>, Vec<_>) =
            published_columns.into_iter().partition(|ruled| ruled.policy.is_withheld);
        let columns = Vec::from_iter(sent_columns.iter().map(|ruled| self.build_column(ruled, has_facts)));
        let tenant_index = sent_columns.iter().position(|RuledColumn { column, policy, .. }| {
            policy.is_tenant && policy.mask.is_none() && !pattern_binding.is_key_only(column.number)
        });
        let (key, key_constraint_oid) = build_key(table, &columns);
        let (entry, operations) = (publication.entries.get(&table.oid), publication.options.operations);
        let mut definition = TableDefinition {
            name: table.name.clone(),
            oid: table.oid,
            is_partitioned: table.is_partitioned,
            is_partition: table.parent_oid.is_some(),
            operations,
            membership_stamp: table.stamps.membership_stamp,
            has_publication_entry: entry.is_some(),
            filter_oid: publication.get_filter_oid(&self.snapshot.tree, table.oid),
            attributes_stamp: table.stamps.attributes_stamp,
            columns,
            withheld_columns: withheld_columns
                .iter()
                .map(|ruled| (ruled.column.number, ruled.column.name.clone()))
                .collect(),
            has_column_list: entry.is_some_and(|entry| entry.column_numbers.is_some()),
            last_column_number: table.columns.last().map_or(0, |column| column.number).max(table.last_dropped_number),
            last_dropped_number: table.last_dropped_number,
            lacks_replica_identity: key.is_empty()
                && operations.update
                && operations.delete
                && self.iter_leaves().all(|leaf| leaf.identity != ReplicaIdentity::Full),
            key,
            key_constraint_oid,
            leaves: self.iter_leaves().map(|leaf| self.build_leaf(leaf)).collect(),
            is_restricted: rules.is_restrictive(config) || config.rules.has_column_rules(),
            expected_filters: rules.iter_filters(config).map(str::to_owned).collect(),
            bindings: rules.bindings.clone(),
            topic: settings.topic.clone(),
            tenant_index,
            pattern_binding,
            delivery: TableDelivery::default(),
            constants: settings.constants.clone(),
            message_options,
            traces: TableTraces::default(),
            error: None,
        };
        let delivery_error = apply_delivery_settings(&mut definition, config);
        // An outbox router has its own key.
        let is_outbox = definition.delivery.is_outbox;
        let key_error = (!is_outbox).then(|| key_choice.apply_to_definition(&mut definition, table)).flatten();
        let message_error = (!is_outbox).then(|| find_message_setting_error(&definition)).flatten();
        let message_error = message_error.or_else(|| find_id_kind_error(&definition.message_options, &config.registry));
        let partition_columns = resolve_partition_columns(&definition, table, rules, config);
        let partition_error = partition_columns.map(|indexes| definition.delivery.partition_columns = indexes).err();
        (definition, delivery_error.or(key_error).or(message_error).or(partition_error))
    }

    /// A section's rules come first, and `[rules]` can only withhold or mask more.
    fn apply_column_rules(
        &self,
        rules: &TableRules,
        key_choice: &KeyChoice,
        non_key_numbers: &[i16],
    ) -> (Vec<RuledColumn<'_>>, PatternBinding) {
        let Self { table, config, publication, .. } = *self;
        let mut patterns = match_column_patterns(&config.rules, self.snapshot, table, self.previous_patterns);
        let key_names = [&key_choice.column_names, select_key(table, &table.identity, |_| true)];
        let rule_keys = config.rules.iter_lists().map(|(key, _)| key.to_owned()).collect();
        let (mut columns, mut binding) = (Vec::new(), PatternBinding { rule_keys, protected_columns: Vec::new() });
        binding.rule_keys.dedup();
        for column in &table.columns {
            let (mut policy, mut salt) = (rules.get_column_policy(config, &column.name), None);
            if let Some(mut pattern) = patterns.remove(&column.number) {
                let is_key = key_names.iter().any(|names| names.contains(&column.name))
                    && !non_key_numbers.contains(&column.number);
                pattern.column.is_exempt_in_key = config.rules.exempt_keys && is_key && !policy.is_protected();
                policy.is_withheld |= pattern.mask.is_none() && !pattern.column.is_exempt_in_key;
                if let Some((mask, mask_salt)) = pattern.mask.filter(|_| policy.mask.is_none()) {
                    (policy.mask, salt) = (Some(mask), mask_salt);
                }
                binding.protected_columns.push(pattern.column);
            }
            if publication.is_column_published(table, column) {
                columns.push(RuledColumn { column, policy, salt });
            }
        }
        (columns, binding)
    }

    fn build_column(&self, &RuledColumn { column, policy, salt }: &RuledColumn, has_facts: bool) -> ColumnDefinition {
        let &CatalogColumn { number, ref name, type_oid, typmod, dimensions, .. } = column;
        let types = &self.snapshot.types;
        let is_bytea = || types.resolve_type(type_oid, typmod, dimensions) == ColumnType::Bytes;
        let mask = policy.mask.map(|mask| match mask {
            Mask::First(count) | Mask::FirstBytes(count) if is_bytea() && !policy.is_encoded_as_text => {
                Mask::FirstBytes(count)
            }
            Mask::FirstBytes(count) => Mask::First(count),
            mask => mask,
        });
        let is_encoded_as_text =
            policy.is_encoded_as_text || mask.is_some_and(|mask| !matches!(mask, Mask::FirstBytes(_)));
        ColumnDefinition {
            number,
            name: name.clone(),
            type_oid,
            base_type_oid: types.get_base_oid(type_oid),
            dimensions,
            column_type: if is_encoded_as_text {
                ColumnType::Text
            } else {
                types.resolve_type(type_oid, typmod, dimensions)
            },
            is_encoded_as_text,
            masking: mask.map(|mask| self.mask_secrets.build_masking(mask, salt)),
            has_missing_value: self.iter_leaves().any(|leaf| leaf.stamps.missing_value_columns.contains(name)),
            enum_labels: types.get_enum_labels(type_oid).map(<[_]>::to_vec),
            nested_type_hash: types.hash_nested_types(type_oid),
            facts: has_facts.then(|| build_facts(column, types, is_encoded_as_text)),
        }
    }

    fn build_leaf(&self, leaf: &CatalogTable) -> LeafTable {
        let mut partitions = self.snapshot.tables.iter_lineage(leaf).take_while(|table| table.oid != self.table.oid);
        let mut leaf_table = LeafTable {
            oid: leaf.oid,
            name: leaf.name.clone(),
            filenode: leaf.stamps.filenode,
            membership_stamp: leaf.stamps.membership_stamp,
            is_fully_streamed: partitions.all(|partition| partition.stamps.is_created_as_partition),
            is_directly_readable: leaf.oid == self.table.oid || leaf.stamps.is_directly_readable,
        };
        leaf_table.is_fully_streamed &= !leaf_table.is_rewritten();
        leaf_table
    }

    fn list_errors(&self, definition: &TableDefinition, rule_error: Option<Error>) -> Vec<SettingError> {
        let table_errors = [
            rule_error,
            self.find_extension_error(),
            self.find_invalid_name(),
            find_unconfirmed_key(definition, self.table),
        ];
        let mut errors =
            Vec::from_iter(table_errors.into_iter().flatten().map(|error| SettingError { setting: "", error }));
        errors.extend(find_setting_conflicts(definition, self.config));
        // A restore adds the root's key as an invalid index, and then each leaf's.
        let is_awaiting_key = definition.key.is_empty() && has_invalid_key_index(self.table);
        if !is_awaiting_key
            && let Some(error) = self.iter_leaves().find_map(|leaf| check_leaf_identity(definition, leaf))
        {
            errors.push(SettingError { setting: "identity", error });
        }
        errors
    }

    fn find_extension_error(&self) -> Option<Error> {
        let get_extension = |table: &CatalogTable| self.snapshot.extension_tables.get(&table.oid);
        Some(self.iter_leaves().chain([self.table]).find_map(get_extension)?.build_error(&self.table.name))
    }

    /// The server cannot stream a table if its name, or that of a published column, is not valid UTF-8.
    fn find_invalid_name(&self) -> Option<Error> {
        let Self { table, publication, .. } = *self;
        let invalid_table =
            self.iter_leaves().chain([table]).find(|table| !self.snapshot.tree[table.oid].has_utf8_name);
        let mut invalid_columns = table.columns.iter().filter(|column| !column.has_utf8_name);
        let object = match invalid_table {
            Some(invalid_table) => format!("the table {}", invalid_table.name),
            None => {
                let column = invalid_columns.find(|column| publication.is_column_published(table, column))?;
                format!("the column \"{}\" of {}", column.name, table.name)
            }
        };
        let cause = format!("the name of {object} cannot be converted to UTF-8");
        let mend = "rename it, or remove it from the publication";
        Some(Error::new(ErrorCode::IdentifierEncodingInvalid, cause, mend).with_table(&table.name))
    }
}

/// The numbers of the columns that `definition` exempts as key columns, although neither of its keys has them.
fn list_exempt_non_key_numbers(definition: &TableDefinition) -> Vec<i16> {
    let is_in_key = |index: usize| {
        definition.key.iter().any(|key_column| key_column.column_index == index)
            || definition.delivery.message_key.contains(&index)
    };
    let non_key_columns = definition.columns.iter().enumerate().filter(|&(index, _)| !is_in_key(index));
    let numbers = non_key_columns.map(|(_, column)| column.number);
    numbers.filter(|&number| definition.pattern_binding.is_exempt_in_key(number)).collect()
}
