//! Maps every librdkafka error to an error code and a mend.

use std::fmt::Display;

pub use rdkafka::types::RDKafkaErrorCode as Code;

use crate::error::{Error, ErrorCode};

pub const RECORD_SIZE_MEND: &str = "raise both the topic's max.message.bytes and message.max.bytes in [kafka] \
     properties. If the cluster allows no more, withhold or mask the large column";
/// Ends the mend of each error that only transactions cause.
pub const IDEMPOTENT_MEND: &str = r#"or set delivery = "idempotent" under [kafka], which needs no transactions"#;

#[derive(Clone, Debug)]
pub struct ClientError {
    pub code: Code,
    /// The message from the broker or from librdkafka.
    pub reason: String,
    /// For a failed login with `kafka.auth`, whose error `code` does not determine.
    pub token_error: Option<Box<Error>>,
}

impl ClientError {
    pub fn new(code: Code, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), token_error: None }
    }

    pub fn is_unknown_topic(&self) -> bool {
        use Code::*;
        matches!(self.code, NoEnt | UnknownTopic | UnknownPartition | UnknownTopicOrPartition | UnknownTopicId)
    }

    pub fn is_size_error(&self) -> bool {
        matches!(self.code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidMessageSize)
    }

    /// For a failed DeleteRecords request.
    pub fn into_purge_error(self, topic: &str) -> Error {
        let is_unsupported =
            matches!(self.code, Code::PolicyViolation | Code::UnsupportedFeature | Code::UnsupportedVersion);
        let error = self.into_error(format_args!("purge topic {topic}"));
        let mend = "add `delete` to the topic's cleanup.policy. If the cluster does not allow that or DeleteRecords, \
                    delete the topic and run `pgsluice resync` for its table";
        if is_unsupported { error.with_code(ErrorCode::PurgeUnsupported).with_mend(mend) } else { error }
    }

    /// `action` completes "cannot ...".
    pub fn into_error(self, action: impl Display) -> Error {
        use Code::*;
        if let Some(error) = self.token_error {
            return error.with_context(format_args!("cannot {action}"));
        }
        let reason = if self.is_unknown_topic() { "the topic or partition does not exist" } else { &self.reason };
        let cause = format!("cannot {action}: {}", reason.trim_end_matches('.'));
        let (code, mend) = match self.code {
            _ if self.is_unknown_topic() => return Error::without_mend(ErrorCode::KafkaTopicUnknown, cause),
            _ if self.is_size_error() => (ErrorCode::RecordTooLarge, RECORD_SIZE_MEND),
            TopicAuthorizationFailed | ClusterAuthorizationFailed => (
                ErrorCode::KafkaPermissionDenied,
                "grant this Kafka user Create, Describe, DescribeConfigs, Read and Write on the topic, and Delete to \
                 purge or remove it",
            ),
            TransactionalIdAuthorizationFailed => {
                let mend =
                    format!("grant this Kafka user Describe and Write on the transactional id, {IDEMPOTENT_MEND}");
                return Error::new(ErrorCode::KafkaPermissionDenied, cause, mend);
            }
            Authentication | SaslAuthenticationFailed | UnsupportedSASLMechanism => (
                ErrorCode::KafkaAuthFailed,
                "check security.protocol, sasl.mechanism, sasl.username and sasl.password in [kafka] properties",
            ),
            PolicyViolation | InvalidConfig | InvalidPartitions | InvalidRecord | InvalidTimestamp => (
                ErrorCode::KafkaTopicRejected,
                "make [topics] in the config, the topic's settings and the cluster's policy agree",
            ),
            InvalidReplicationFactor => (
                ErrorCode::KafkaTopicRejected,
                "set [topics] replication_factor to no more than the number of live brokers",
            ),
            InvalidTopic => (
                ErrorCode::KafkaTopicRejected,
                "rename the pipeline or the table, or delete the topic whose name collides",
            ),
            InvalidTransactionTimeout => (
                ErrorCode::KafkaConfigUnsupported,
                "lower transaction.timeout.ms in [kafka] properties to the brokers' limit",
            ),
            TopicDeletionDisabled => (ErrorCode::KafkaConfigUnsupported, "set delete.topic.enable on the brokers"),
            UnsupportedFeature | UnsupportedVersion => (
                ErrorCode::KafkaConfigUnsupported,
                "use brokers that support idempotent producers and Kafka 2.4's admin API",
            ),
            // A broker rejects the client certificate after the handshake. librdkafka has no code for that, and
            // passes on only OpenSSL's description of the alert.
            SSL | BrokerTransportFailure if reason.contains(" alert ") && reason.contains("certificate") => (
                ErrorCode::KafkaAuthFailed,
                "check ssl.certificate.location and ssl.key.location in [kafka] properties",
            ),
            SSL => (ErrorCode::KafkaUnavailable, "check security.protocol and ssl.ca.location in [kafka] properties"),
            AllBrokersDown | BrokerTransportFailure | Resolve => (
                ErrorCode::KafkaUnavailable,
                "check that Kafka is running, that this host can reach --brokers and the brokers' \
                 advertised.listeners, and that security.protocol in [kafka] properties matches the listener",
            ),
            _ => return Error::without_mend(ErrorCode::KafkaUnavailable, cause),
        };
        Error::new(code, cause, mend)
    }
}
