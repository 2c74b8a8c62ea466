//! Renews the lease of a leader that Kafka cannot fence, for as long as the server shows that it holds the lock.
//!
//! Data on the replication connection is no proof, because it may have waited in a buffer. So a query on a connection
//! of its own is, and the lease counts from before it was sent.

use std::future::pending;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::client::leader_lock::is_leader;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode};
use crate::kafka::Lease;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns when the lock is lost, or when `lease` has expired and cannot be renewed.
pub async fn renew_lease(pipeline: &Pipeline, lease: Option<Lease>) -> Error {
    let Some(lease) = lease else { return pending().await };
    let mut connection = None;
    loop {
        sleep(RENEWAL_INTERVAL).await;
        let (start_time, open_connection) = (Instant::now(), connection.take());
        let check_lock = async {
            let sql = match open_connection {
                Some(sql) => sql,
                None => pipeline.connect_options.connect_sql().await?,
            };
            is_leader(pipeline, &sql).await.map(|is_held| (is_held, sql))
        };
        let cause = match timeout(RENEWAL_TIMEOUT, check_lock).await {
            Ok(Ok((true, sql))) => {
                connection = Some(sql);
                lease.extend_from(start_time);
                continue;
            }
            Ok(Ok((false, _))) => "this process no longer holds the leader lock".into(),
            _ if lease.is_valid() => continue,
            Ok(Err(error)) => format!("the leader's lease has expired, and cannot be renewed: {}", error.cause),
            Err(_) => {
                format!("the leader's lease has expired, and the server has not responded in {RENEWAL_TIMEOUT:?}")
            }
        };
        return Error::without_mend(ErrorCode::LeadershipLost, cause);
    }
}
