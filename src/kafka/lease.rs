//! The time until which a producer that Kafka cannot fence may write rows.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Clones share one expiry time. It starts expired.
#[derive(Clone, Default)]
pub struct Lease(Arc<Mutex<Option<Instant>>>);

impl Lease {
    pub const DURATION: Duration = Duration::from_secs(10);

    /// The process held the leader lock at `proof_time` or later.
    pub fn extend_from(&self, proof_time: Instant) {
        *self.0.lock().unwrap() = Some(proof_time + Self::DURATION);
    }

    pub fn is_valid(&self) -> bool {
        self.0.lock().unwrap().is_some_and(|expiry_time| Instant::now() < expiry_time)
    }
}
