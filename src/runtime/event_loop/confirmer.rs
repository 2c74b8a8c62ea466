//! Sends the standby status updates that let the server remove WAL. It confirms only the LSN of a committed checkpoint.
//!
//! It has its own timer, so the updates continue while the event loop waits for Kafka.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Error;
use crate::model::lsn::Lsn;
use crate::postgres::StatusWriter;

/// Well within any usable `wal_sender_timeout`.
const MAX_FEEDBACK_INTERVAL: Duration = Duration::from_millis(500);
/// Each update costs the server a lock and a wakeup, and only the removal of WAL depends on it.
const MIN_FEEDBACK_INTERVAL: Duration = Duration::from_millis(20);

pub struct LsnConfirmer(watch::Receiver<Lsn>);

impl LsnConfirmer {
    /// The sender takes the LSN to confirm, and each notification triggers an update. The initial 0 confirms nothing.
    pub fn new() -> (Self, watch::Sender<Lsn>) {
        let (sender, receiver) = watch::channel(Lsn::default());
        (Self(receiver), sender)
    }

    /// Requests a reply whenever the LSN has not changed for an interval, so that a live stream is never silent. A
    /// commit need not change it: all commits of a load or a sweep on an idle server have one LSN.
    pub async fn send_feedback(&mut self, writer: &mut StatusWriter) -> Error {
        let (mut last_lsn, mut interval_start) = (Lsn::default(), Instant::now());
        loop {
            let lsn = *self.0.borrow_and_update();
            let requests_reply = lsn == last_lsn && interval_start.elapsed() >= MAX_FEEDBACK_INTERVAL;
            if requests_reply || lsn != last_lsn {
                (last_lsn, interval_start) = (lsn, Instant::now());
            }
            if let Err(error) = writer.send_status(lsn, requests_reply).await {
                return error;
            }
            sleep(MIN_FEEDBACK_INTERVAL).await;
            _ = timeout(MAX_FEEDBACK_INTERVAL, self.0.changed()).await;
        }
    }

    pub async fn close_stream(self, mut writer: StatusWriter) {
        let lsn = *self.0.borrow();
        if writer.send_status(lsn, false).await.is_ok() {
            writer.close_stream().await;
        }
    }
}
