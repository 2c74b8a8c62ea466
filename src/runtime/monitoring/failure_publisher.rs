//! Keeps the failure marker or heartbeat up to date for as long as the process status shows a failure.

use std::convert::Infallible;

use tokio::sync::watch;
use tokio::time::timeout;

use super::status::ProcessStatus;
use crate::client::failure::{HEARTBEAT_INTERVAL, append_heartbeat, write_marker};
use crate::client::pipeline::Pipeline;
use crate::error::log_error;
use crate::model::failure_report::FailureReport;
use crate::postgres::TOO_MANY_CONNECTIONS;
use crate::state::check_own_topics;

pub async fn publish_failures(pipeline: Pipeline, status: watch::Receiver<ProcessStatus>) -> Infallible {
    let (sender, receiver) = watch::channel(None);
    // Separate futures, because either server may be slow to respond.
    tokio::select! {
        never = maintain_failure_marker(&pipeline, status, sender) => never,
        never = send_heartbeats(&pipeline, receiver) => never,
    }
}

/// Sends each report that PostgreSQL does not accept to `unpublished`.
async fn maintain_failure_marker(
    pipeline: &Pipeline,
    mut status: watch::Receiver<ProcessStatus>,
    unpublished: watch::Sender<Option<FailureReport>>,
) -> Infallible {
    let mut connection = None;
    loop {
        let report = status.borrow().get_failure();
        // The marker must not use the connection slot that the session is waiting for.
        connection = match report.as_ref().filter(|report| report.error.sqlstate != Some(TOO_MANY_CONNECTIONS)) {
            Some(report) => write_marker(pipeline, connection, report).await.map(Some).unwrap_or_else(|error| {
                log_error!(debug, error, event = "failure_marker_failed", "cannot publish the failure to PostgreSQL");
                None
            }),
            None => None,
        };
        let unpublished_report = report.clone().filter(|_| connection.is_none());
        unpublished
            .send_if_modified(|previous| std::mem::replace(previous, unpublished_report.clone()) != unpublished_report);
        _ = timeout(HEARTBEAT_INTERVAL, status.wait_for(|status| status.get_failure() != report)).await;
    }
}

async fn send_heartbeats(pipeline: &Pipeline, mut unpublished: watch::Receiver<Option<FailureReport>>) -> Infallible {
    let (mut was_failing, mut is_own_topic) = (false, false);
    loop {
        _ = timeout(HEARTBEAT_INTERVAL, unpublished.changed()).await;
        let report = unpublished.borrow_and_update().clone();
        if std::mem::replace(&mut was_failing, report.is_some()) || report.is_some() {
            let send_heartbeat = async {
                let cluster = pipeline.build_cluster()?;
                if !is_own_topic {
                    check_own_topics(&cluster, &pipeline.name).await?;
                    is_own_topic = true;
                }
                append_heartbeat(pipeline, &cluster, report).await
            };
            if let Err(error) = send_heartbeat.await {
                log_error!(debug, error, event = "failure_heartbeat_failed", "cannot publish the failure to Kafka");
            }
        }
    }
}
