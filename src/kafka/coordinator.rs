//! Starts transactions, and diagnoses a cluster whose settings prevent them.
//!
//! One with too few brokers for its transaction log only responds that the coordinator is not available, which
//! librdkafka retries without reporting it.

use std::time::{Duration, Instant};

use super::client_error::{ClientError, Code, IDEMPOTENT_MEND};
use super::defaults::read_broker_config;
use super::native::{Broker, NativeClient, REQUEST_TIMEOUT};
use crate::error::{Error, ErrorCode, Result};

const TRANSACTION_LOG_TOPIC: &str = "__transaction_state";
const REPLICATION_FACTOR_SETTING: &str = "transaction.state.log.replication.factor";
const MAX_TIMEOUT_SETTING: &str = "transaction.max.timeout.ms";
const DEFAULT_REPLICATION_FACTOR: usize = 3;
const DIAGNOSIS_INTERVAL: Duration = Duration::from_secs(2);
/// Long enough for a new cluster to create its transaction log.
const SMALL_CLUSTER_TIMEOUT: Duration = Duration::from_secs(10);

pub fn init_transactions(client: &NativeClient, transactional_id: &str) -> Result<()> {
    let (start_time, action) = (Instant::now(), format!("start Kafka transactions as {transactional_id}"));
    loop {
        // After a timeout, the next call resumes the same operation.
        let Err(error) = client.init_transactions(DIAGNOSIS_INTERVAL) else { return Ok(()) };
        if error.code != Code::OperationTimedOut || start_time.elapsed() >= 2 * REQUEST_TIMEOUT {
            let is_unsupported = matches!(error.code, Code::UnsupportedFeature | Code::UnsupportedVersion);
            let error = client.attach_connection_error(error).into_error(action);
            let mend = format!("use brokers that support transactions, {IDEMPOTENT_MEND}");
            return Err(if is_unsupported { error.with_mend(mend) } else { error });
        }
        if let Some(error) = diagnose_timeout(client, start_time.elapsed()) {
            return Err(error.with_context(format_args!("cannot {action}")));
        }
    }
}

/// Empty if this user may not read the brokers' settings.
pub fn list_transaction_errors(client: &NativeClient, transaction_timeout: Duration) -> Vec<Error> {
    let brokers = client.list_brokers().unwrap_or_default();
    let timeout_ms = transaction_timeout.as_millis() as usize;
    let max_timeout_ms = read_broker_number(client, &brokers, MAX_TIMEOUT_SETTING);
    let timeout_error = max_timeout_ms.filter(|&limit| limit < timeout_ms).map(|limit| {
        let reason = format!("transaction.timeout.ms is {timeout_ms}, but {MAX_TIMEOUT_SETTING} is {limit}");
        ClientError::new(Code::InvalidTransactionTimeout, reason).into_error("start Kafka transactions")
    });
    timeout_error.into_iter().chain(find_log_replication_error(client, &brokers)).collect()
}

fn diagnose_timeout(client: &NativeClient, elapsed: Duration) -> Option<Error> {
    let brokers = client.list_brokers().ok()?;
    let broker_count = brokers.len();
    find_log_replication_error(client, &brokers).or_else(|| {
        (broker_count < DEFAULT_REPLICATION_FACTOR && elapsed >= SMALL_CLUSTER_TIMEOUT).then(|| {
            let cause = format!(
                "the transaction coordinator is not available, and the number of live brokers is {broker_count}"
            );
            let mend = format!("start any broker that is down; if none is, {}", format_settings_mend(broker_count));
            Error::new(ErrorCode::KafkaUnavailable, cause, mend)
        })
    })
}

fn find_log_replication_error(client: &NativeClient, brokers: &[Broker]) -> Option<Error> {
    // If the transaction log exists, the cause is an outage and not the settings.
    let log = client.describe_topics(&[TRANSACTION_LOG_TOPIC], None).ok()?.pop()?;
    log.err().filter(ClientError::is_unknown_topic)?;
    let (replicas, broker_count) = (read_broker_number(client, brokers, REPLICATION_FACTOR_SETTING)?, brokers.len());
    (replicas > broker_count).then(|| {
        let cause =
            format!("{REPLICATION_FACTOR_SETTING} is {replicas}, but the number of live brokers is {broker_count}");
        let mend = format!("start more brokers, or {}", format_settings_mend(broker_count));
        Error::new(ErrorCode::KafkaConfigUnsupported, cause, mend)
    })
}

fn read_broker_number(client: &NativeClient, brokers: &[Broker], setting: &str) -> Option<usize> {
    read_broker_config(client, brokers.first()?)?.get(setting)?.parse().ok()
}

fn format_settings_mend(broker_count: usize) -> String {
    format!(
        "set {REPLICATION_FACTOR_SETTING}={broker_count} and transaction.state.log.min.isr=1 on the brokers and restart them, {IDEMPOTENT_MEND}"
    )
}
