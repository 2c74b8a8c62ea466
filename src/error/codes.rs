//! Every error code. A code's string is stable and is never reused, and `docs/runbook.md` has an entry for each.

/// Decides the exit code of a command, and whether `run` retries or blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The command line or the config is invalid.
    Usage,
    /// A retry may succeed, so `run` retries without a limit.
    Transient,
    /// It persists until an operator acts, so `run` reports the state `blocked`.
    Definite,
}

macro_rules! define_error_codes {
    ($($variant:ident = $string:literal, $kind:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ErrorCode {
            $($variant,)*
        }

        impl ErrorCode {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $string,)*
                }
            }

            pub fn get_kind(self) -> ErrorKind {
                match self {
                    $(Self::$variant => ErrorKind::$kind,)*
                }
            }
        }
    };
}

impl ErrorCode {
    /// Returns `Unknown` for a code that only a later release has.
    pub fn from_stored(string: &str) -> Self {
        Self::ALL.iter().copied().find(|code| code.as_str() == string).unwrap_or(Self::Unknown)
    }
}

define_error_codes! {
    ApplyLockTimeout = "apply_lock_timeout", Transient;
    ArchiveUndecided = "archive_undecided", Definite;
    ArgumentInvalid = "argument_invalid", Usage;
    AwsCredentialsMissing = "aws_credentials_missing", Definite;
    ColumnUnconfirmed = "column_unconfirmed", Usage;
    ConditionInvalid = "condition_invalid", Usage;
    ConfigInvalid = "config_invalid", Usage;
    ConfigNotCreated = "config_not_created", Usage;
    ConnectorFileInvalid = "connector_file_invalid", Usage;
    ConnectorPropertyRefused = "connector_property_refused", Usage;
    ConfirmationDeclined = "confirmation_declined", Transient;
    ConfirmationRequired = "confirmation_required", Usage;
    CutoverCopyDiffers = "cutover_copy_differs", Definite;
    CutoverInterrupted = "cutover_interrupted", Transient;
    CutoverSourceNotDrained = "cutover_source_not_drained", Definite;
    DatabaseMismatch = "database_mismatch", Definite;
    DiscardRequired = "discard_required", Usage;
    EventEncodingChanged = "event_encoding_changed", Definite;
    FileUnreadable = "file_unreadable", Usage;
    FilterInvalid = "filter_invalid", Usage;
    FilterNotEnforced = "filter_not_enforced", Definite;
    ForeignRecord = "foreign_record", Definite;
    HmacKeyInvalid = "hmac_key_invalid", Usage;
    HmacKeyMismatch = "hmac_key_mismatch", Usage;
    IdentifierEncodingInvalid = "identifier_encoding_invalid", Definite;
    IdentityChangeRequired = "identity_change_required", Usage;
    IncompatibleTableChange = "incompatible_table_change", Definite;
    Internal = "internal", Definite;
    KafkaAuthFailed = "kafka_auth_failed", Definite;
    KafkaBatchRejected = "kafka_batch_rejected", Transient;
    KafkaConfigUnsupported = "kafka_config_unsupported", Definite;
    KafkaPermissionDenied = "kafka_permission_denied", Definite;
    KafkaServiceUnsupported = "kafka_service_unsupported", Definite;
    KafkaTopicRejected = "kafka_topic_rejected", Definite;
    KafkaTopicUnknown = "kafka_topic_unknown", Transient;
    KafkaUnavailable = "kafka_unavailable", Transient;
    KafkaWriteStalled = "kafka_write_stalled", Transient;
    KeyValueMissing = "key_value_missing", Definite;
    KeyValueUnfit = "key_value_unfit", Definite;
    LeadershipLost = "leadership_lost", Transient;
    ListenFailed = "listen_failed", Definite;
    LogicalDecodingDisabled = "logical_decoding_disabled", Definite;
    MonetarySettingChanged = "monetary_setting_changed", Transient;
    NoTablesStreamed = "no_tables_streamed", Definite;
    ObjectNotOwned = "object_not_owned", Definite;
    OutboxEventInvalid = "outbox_event_invalid", Definite;
    OutboxTableUpdated = "outbox_table_updated", Definite;
    OutboxTopicLost = "outbox_topic_lost", Definite;
    OutboxUnsupported = "outbox_unsupported", Usage;
    OutputFailed = "output_failed", Transient;
    PartitionCountMismatch = "partition_count_mismatch", Definite;
    PartitionMovesNotAllowed = "partition_moves_not_allowed", Usage;
    PartitionQuotaExceeded = "partition_quota_exceeded", Definite;
    PartitionRulesBypassed = "partition_rules_bypassed", Usage;
    PipelineMoved = "pipeline_moved", Definite;
    PipelineNotFound = "pipeline_not_found", Definite;
    PipelineNotRunning = "pipeline_not_running", Definite;
    PipelineRetrying = "pipeline_retrying", Definite;
    PipelineRunning = "pipeline_running", Definite;
    PlanChildrenOmitted = "plan_children_omitted", Definite;
    PlanColumnUnnamed = "plan_column_unnamed", Definite;
    PlanFilterMayFail = "plan_filter_may_fail", Definite;
    PlanIdentitySideEffect = "plan_identity_side_effect", Definite;
    PlanLoadMayPauseStream = "plan_load_may_pause_stream", Definite;
    PlanPartitionCountUnset = "plan_partition_count_unset", Definite;
    PlanPartitionNeedsApply = "plan_partition_needs_apply", Definite;
    PlanRemovesRule = "plan_removes_rule", Definite;
    PostgresAuthFailed = "postgres_auth_failed", Definite;
    PostgresEncodingInvalid = "postgres_encoding_invalid", Definite;
    PostgresNotPrimary = "postgres_not_primary", Transient;
    PostgresParameterRejected = "postgres_parameter_rejected", Definite;
    PostgresPooler = "postgres_pooler", Definite;
    PostgresProtocolError = "postgres_protocol_error", Transient;
    PostgresStatementFailed = "postgres_statement_failed", Definite;
    PostgresStatementInterrupted = "postgres_statement_interrupted", Transient;
    PostgresTlsInvalid = "postgres_tls_invalid", Definite;
    PostgresUnavailable = "postgres_unavailable", Transient;
    PostgresVersionUnsupported = "postgres_version_unsupported", Definite;
    PrivilegeMissing = "privilege_missing", Definite;
    PublicationBreaksWrites = "publication_breaks_writes", Definite;
    PublicationDiffers = "publication_differs", Definite;
    PublicationInUse = "publication_in_use", Definite;
    PublicationMissing = "publication_missing", Definite;
    PublicationUnmanaged = "publication_unmanaged", Definite;
    ReadFailing = "read_failing", Definite;
    PurgeRefused = "purge_refused", Usage;
    PurgeUnsupported = "purge_unsupported", Definite;
    RecordTooLarge = "record_too_large", Definite;
    RegistryAuthFailed = "registry_auth_failed", Definite;
    RegistryMismatch = "registry_mismatch", Definite;
    RegistryResponseInvalid = "registry_response_invalid", Definite;
    RegistrySchemaMissing = "registry_schema_missing", Definite;
    RegistrySchemaRejected = "registry_schema_rejected", Definite;
    RegistryUnavailable = "registry_unavailable", Transient;
    ReplaySlotLost = "replay_slot_lost", Transient;
    ReplaySlotUnavailable = "replay_slot_unavailable", Transient;
    ReplicaIdentityInsufficient = "replica_identity_insufficient", Definite;
    ReplicationLimitReached = "replication_limit_reached", Definite;
    ResyncCancelled = "resync_cancelled", Definite;
    RuleColumnUnmatched = "rule_column_unmatched", Usage;
    RuleTableUnmatched = "rule_table_unmatched", Usage;
    RulesLost = "rules_lost", Usage;
    RulesUnverifiable = "rules_unverifiable", Usage;
    SessionRestartRequired = "session_restart_required", Transient;
    SinkPrecisionExceeded = "sink_precision_exceeded", Definite;
    SlotAhead = "slot_ahead", Definite;
    SlotChanged = "slot_changed", Transient;
    SlotInUse = "slot_in_use", Transient;
    SlotInvalidated = "slot_invalidated", Definite;
    SlotLimitReached = "slot_limit_reached", Transient;
    SlotMissing = "slot_missing", Definite;
    SlotNameTaken = "slot_name_taken", Definite;
    SlotNotTemporary = "slot_not_temporary", Definite;
    SlotOnAnotherServer = "slot_on_another_server", Definite;
    SlotUnrecorded = "slot_unrecorded", Definite;
    SourceRestored = "source_restored", Definite;
    SpillFailed = "spill_failed", Transient;
    StandbyBehind = "standby_behind", Transient;
    StandbyChanged = "standby_changed", Transient;
    StandbyDisconnected = "standby_disconnected", Transient;
    StandbyMisconfigured = "standby_misconfigured", Definite;
    StandbyNotFound = "standby_not_found", Transient;
    StandbyNotReceiving = "standby_not_receiving", Transient;
    StateLost = "state_lost", Definite;
    StateTopicNotCompacted = "state_topic_not_compacted", Definite;
    StateUnreadable = "state_unreadable", Definite;
    StreamFailing = "stream_failing", Definite;
    StreamMalformed = "stream_malformed", Transient;
    SynchronousStandbyMatched = "synchronous_standby_matched", Definite;
    TableChanged = "table_changed", Transient;
    TableExtensionUnsupported = "table_extension_unsupported", Definite;
    TableKeyRemoved = "table_key_removed", Definite;
    TableNotFound = "table_not_found", Usage;
    TableNotPublishable = "table_not_publishable", Definite;
    TablePaused = "table_paused", Definite;
    TableSettingsConflict = "table_settings_conflict", Usage;
    TableStale = "table_stale", Definite;
    TableUnpublished = "table_unpublished", Definite;
    TableUnrecorded = "table_unrecorded", Definite;
    TakeoverPipelineExists = "takeover_pipeline_exists", Definite;
    TakeoverPublicationTooNew = "takeover_publication_too_new", Definite;
    TakeoverSlotActive = "takeover_slot_active", Definite;
    TakeoverSlotUnusable = "takeover_slot_unusable", Definite;
    TakeoverSnapshotUnfinished = "takeover_snapshot_unfinished", Definite;
    TakeoverTopicIncompatible = "takeover_topic_incompatible", Definite;
    TakeoverUnfinished = "takeover_unfinished", Definite;
    TenantTopicsMissing = "tenant_topics_missing", Definite;
    TokenCommandFailed = "token_command_failed", Transient;
    TokenExpired = "token_expired", Transient;
    TokenInvalid = "token_invalid", Definite;
    TokenIssuerUnavailable = "token_issuer_unavailable", Transient;
    TokenRequestRefused = "token_request_refused", Definite;
    TooManyTables = "too_many_tables", Definite;
    TooManyTenants = "too_many_tenants", Definite;
    TopicClaimed = "topic_claimed", Definite;
    TopicCompacted = "topic_compacted", Definite;
    TopicDeleted = "topic_deleted", Transient;
    TopicExpiresRecords = "topic_expires_records", Definite;
    TopicForeign = "topic_foreign", Definite;
    TopicNameConflict = "topic_name_conflict", Usage;
    TopicNameTooLong = "topic_name_too_long", Usage;
    TopicNotCreated = "topic_not_created", Definite;
    TopicNotRecreated = "topic_not_recreated", Definite;
    TopicPartitionsTooFew = "topic_partitions_too_few", Definite;
    TopicSettingsReduced = "topic_settings_reduced", Definite;
    TopicUnrecorded = "topic_unrecorded", Definite;
    Unknown = "unknown", Definite;
    VerifyInterrupted = "verify_interrupted", Transient;
    WaitTimeout = "wait_timeout", Transient;
    WalPositionInconsistent = "wal_position_inconsistent", Definite;
    WalRetentionUnbounded = "wal_retention_unbounded", Definite;
    WorkerStopped = "worker_stopped", Transient;
}
