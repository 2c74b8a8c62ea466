//! Keeps idle clients for a few seconds, because a new one takes five round trips to reach a broker.
//!
//! A client has one user at a time, apart from the request that preconnects it. It is closed after a failed operation,
//! so the retry has a new connection, which also reads the certificate files again.

use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::native::NativeClient;

/// Longer than the topic monitor's interval, so that an idle pipeline does not reconnect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum ClientRole {
    /// A non-transactional producer, which also sends admin requests.
    Admin,
    /// A consumer that reads partitions up to an end offset.
    Scan,
}

impl ClientRole {
    /// librdkafka keeps each topic that a client has used, and a consumer visits them all at every fetch.
    fn get_max_use_count(self) -> usize {
        match self {
            Self::Admin => 2000,
            Self::Scan => 200,
        }
    }
}

pub struct PooledClient {
    pub client: NativeClient,
    pub role: ClientRole,
    pub use_count: usize,
}

#[derive(Clone, Default)]
pub struct ClientPool(Arc<Mutex<IdleClients>>);

#[derive(Default)]
struct IdleClients {
    /// Each with the time of its return, in that order.
    clients: Vec<(PooledClient, Instant)>,
    has_expiry_thread: bool,
}

impl ClientPool {
    /// Takes the client that was returned last, so that surplus ones expire.
    pub fn take_client(&self, role: ClientRole) -> Option<PooledClient> {
        loop {
            let mut idle = self.0.lock().unwrap();
            let index = idle.clients.iter().rposition(|(pooled, _)| pooled.role == role)?;
            let (pooled, _) = idle.clients.remove(index);
            if !pooled.client.has_connection_error() {
                return Some(pooled);
            }
        }
    }

    pub fn return_client(&self, pooled: PooledClient) {
        if pooled.use_count >= pooled.role.get_max_use_count() {
            return;
        }
        let mut idle = self.0.lock().unwrap();
        idle.clients.push((pooled, Instant::now()));
        if !std::mem::replace(&mut idle.has_expiry_thread, true) {
            let weak_idle = Arc::downgrade(&self.0);
            thread::spawn(move || close_expired_clients(&weak_idle));
        }
    }

    pub fn close_clients(&self) {
        self.0.lock().unwrap().clients.clear();
    }
}

/// Returns when the pool is empty or dropped.
fn close_expired_clients(weak_idle: &Weak<Mutex<IdleClients>>) {
    loop {
        thread::sleep(EXPIRY_INTERVAL);
        let Some(idle) = weak_idle.upgrade() else { return };
        let mut idle = idle.lock().unwrap();
        idle.clients.retain(|(_, return_time)| return_time.elapsed() < IDLE_TIMEOUT);
        if idle.clients.is_empty() {
            idle.has_expiry_thread = false;
            return;
        }
    }
}
