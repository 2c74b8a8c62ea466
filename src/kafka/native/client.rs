//! Creates and destroys a client, and manages its topic handles and cluster metadata.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaType;

use super::callbacks::{CallbackState, handle_error, handle_token_refresh, install_producer_callbacks};
use super::ffi::{
    ClientResult, OwnedPtr, REQUEST_TIMEOUT, borrow_slice, check_code, copy_c_string, get_last_error, to_c_string,
    to_millis,
};
use super::oauthbearer::TokenRefresher;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::client_error::{ClientError, Code};
use crate::kafka::properties::NativeConfig;

/// Time to try every address of every broker, as `localhost` may refuse on IPv6 and accept on IPv4.
const MIN_CONNECT_DURATION: Duration = Duration::from_millis(1500);
/// Up to this many topics, a request for each is cheaper than listing a large cluster.
const MAX_SINGLE_TOPIC_REQUESTS: usize = 16;
/// librdkafka takes a new handle's leaders from the last full metadata response, which is slow to process if there are
/// many handles.
const METADATA_CACHE_TTL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct NativeClient(Arc<ClientHandle>);

struct ClientHandle {
    ptr: *mut sys::rd_kafka_t,
    callback_state: Arc<CallbackState>,
    /// The last full metadata response that `open_topics` requested, with its time.
    metadata_cache: Mutex<Option<(Instant, ClusterMetadata)>>,
}

// SAFETY: librdkafka's clients are thread-safe.
unsafe impl Send for ClientHandle {}
// SAFETY: as above.
unsafe impl Sync for ClientHandle {}

pub struct NativeTopic {
    handle: OwnedPtr<sys::rd_kafka_topic_t>,
    _client: NativeClient,
}

/// A broker's advertised address.
pub struct Broker {
    pub id: i32,
    pub host: String,
    pub port: u16,
}

pub struct ClusterMetadata {
    pub brokers: Vec<Broker>,
    /// Each topic's partition count.
    pub topics: BTreeMap<String, ClientResult<i32>>,
}

impl NativeClient {
    pub fn create_producer(config: &NativeConfig) -> Result<Self> {
        Self::new(config, RDKafkaType::RD_KAFKA_PRODUCER)
    }

    pub fn create_consumer(config: &NativeConfig) -> Result<Self> {
        Self::new(config, RDKafkaType::RD_KAFKA_CONSUMER)
    }

    fn new(config: &NativeConfig, kind: RDKafkaType) -> Result<Self> {
        let build_config_error = |reason: &str| {
            Error::new(
                ErrorCode::ConfigInvalid,
                format!("cannot create a Kafka client: {reason}"),
                "correct [kafka] properties",
            )
        };
        // The wrapper's error would quote the value.
        let native = config.create_native_config().map_err(|_| build_config_error("a property is not valid"))?;
        let token_refresher = config.token_login.as_ref().map(TokenRefresher::new).transpose()?;
        let callback_state = Arc::new(CallbackState { token_refresher, ..CallbackState::default() });
        let mut reason = [0; 512];
        // SAFETY: `callback_state` outlives the client, because `ClientHandle` frees it afterwards. On success, the
        // client owns the config.
        unsafe {
            let opaque = Arc::as_ptr(&callback_state).cast_mut().cast();
            sys::rd_kafka_conf_set_opaque(native.ptr(), opaque);
            // librdkafka's log could quote a secret. Failures also reach the error callback.
            sys::rd_kafka_conf_set_log_cb(native.ptr(), None);
            sys::rd_kafka_conf_set_error_cb(native.ptr(), Some(handle_error));
            if kind == RDKafkaType::RD_KAFKA_PRODUCER {
                install_producer_callbacks(native.ptr(), opaque);
            }
            if config.token_login.is_some() {
                sys::rd_kafka_conf_set_oauthbearer_token_refresh_cb(native.ptr(), Some(handle_token_refresh));
                sys::rd_kafka_conf_enable_sasl_queue(native.ptr(), 1);
            }
            let ptr = sys::rd_kafka_new(kind, native.ptr(), reason.as_mut_ptr(), reason.len());
            if ptr.is_null() {
                return Err(build_config_error(&copy_c_string(reason.as_ptr())));
            }
            mem::forget(native);
            let client = Self(Arc::new(ClientHandle { ptr, callback_state, metadata_cache: Mutex::default() }));
            if config.token_login.is_some()
                && OwnedPtr::new(sys::rd_kafka_sasl_background_callbacks_enable(ptr), sys::rd_kafka_error_destroy)
                    .is_some()
            {
                return Err(Error::without_mend(
                    ErrorCode::WorkerStopped,
                    "cannot start librdkafka's background thread",
                ));
            }
            Ok(client)
        }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_t {
        self.0.ptr
    }

    pub(super) fn get_callback_state(&self) -> &CallbackState {
        &self.0.callback_state
    }

    /// Runs the pending callbacks, or waits up to `poll_timeout` for the first.
    pub fn poll_events(&self, poll_timeout: Duration) {
        // SAFETY: the client is alive.
        unsafe { sys::rd_kafka_poll(self.as_ptr(), to_millis(poll_timeout)) };
    }

    /// Waits for the list of brokers, which librdkafka requests when it connects. Fails early if all refuse the
    /// connection.
    pub fn wait_for_broker(&self, timeout: Duration) -> ClientResult {
        self.repeat_until_connected(timeout, |poll_timeout| {
            let start_time = Instant::now();
            // SAFETY: the client is alive.
            let controller_id = unsafe { sys::rd_kafka_controllerid(self.as_ptr(), to_millis(poll_timeout)) };
            // The call also returns early for a response that names no controller.
            let has_response = controller_id != -1 || start_time.elapsed() < poll_timeout / 2;
            if has_response { Ok(()) } else { Err(ClientError::new(Code::BrokerTransportFailure, "")) }
        })
    }

    /// As [`Self::wait_for_broker`], and returns the metadata of all topics.
    pub fn wait_for_metadata(&self, timeout: Duration) -> ClientResult<ClusterMetadata> {
        self.repeat_until_connected(timeout, |poll_timeout| self.request_metadata(true, ptr::null_mut(), poll_timeout))
    }

    fn repeat_until_connected<T>(
        &self,
        timeout: Duration,
        poll_response: impl Fn(Duration) -> ClientResult<T>,
    ) -> ClientResult<T> {
        let start_time = Instant::now();
        let mut poll_timeout = Duration::from_millis(100);
        loop {
            let error = match poll_response(poll_timeout) {
                Ok(response) => {
                    self.poll_events(Duration::ZERO);
                    self.get_callback_state().connection_error.lock().unwrap().take();
                    self.get_callback_state().are_all_brokers_down.store(false, Relaxed);
                    return Ok(response);
                }
                Err(error) => error,
            };
            if error.code == Code::OperationTimedOut {
                // The connection is open, but the round trip is long or the response is large.
                poll_timeout = (4 * poll_timeout).min(timeout.saturating_sub(start_time.elapsed()));
            }
            let error = self.attach_connection_error(ClientError::new(
                Code::AllBrokersDown,
                "no broker responded before the timeout",
            ));
            let is_refused = self.get_callback_state().are_all_brokers_down.load(Relaxed)
                && start_time.elapsed() >= MIN_CONNECT_DURATION;
            if is_refused || error.code == Code::Authentication || start_time.elapsed() >= timeout {
                return Err(error);
            }
        }
    }

    /// Whether a connection has failed since [`Self::wait_for_broker`] last succeeded.
    pub fn has_connection_error(&self) -> bool {
        self.poll_events(Duration::ZERO);
        let callback_state = self.get_callback_state();
        callback_state.are_all_brokers_down.load(Relaxed) || callback_state.connection_error.lock().unwrap().is_some()
    }

    /// If `error` is a timeout or a transport error, returns the latest connection error instead, which is more
    /// specific.
    pub fn attach_connection_error(&self, error: ClientError) -> ClientError {
        use Code::*;
        self.poll_events(Duration::ZERO);
        match error.code {
            AllBrokersDown | BrokerTransportFailure | OperationTimedOut | TimedOutQueue | MessageTimedOut => {
                self.get_callback_state().connection_error.lock().unwrap().clone().unwrap_or(error)
            }
            _ => error,
        }
    }

    pub fn create_topic_handle(&self, name: &str) -> ClientResult<NativeTopic> {
        let name = to_c_string(name)?;
        // SAFETY: the name is copied, and the handle keeps the client alive.
        let handle = unsafe {
            OwnedPtr::new(
                sys::rd_kafka_topic_new(self.as_ptr(), name.as_ptr(), ptr::null_mut()),
                sys::rd_kafka_topic_destroy,
            )
        };
        Ok(NativeTopic { handle: handle.ok_or_else(get_last_error)?, _client: self.clone() })
    }

    /// Creates handles and fetches their leaders now, for which librdkafka would wait for a timer.
    pub fn open_topics(&self, names: &[&str]) -> ClientResult<Vec<NativeTopic>> {
        let topics = names.iter().map(|name| self.create_topic_handle(name)).collect::<ClientResult<Vec<_>>>()?;
        let mut metadata_cache = self.0.metadata_cache.lock().unwrap();
        metadata_cache.take_if(|(fetch_time, _)| fetch_time.elapsed() > METADATA_CACHE_TTL);
        let is_listed = |name: &str| {
            matches!(metadata_cache.iter().find_map(|(_, metadata)| metadata.topics.get(name)), Some(Ok(1..)))
        };
        let unlisted: Vec<_> = names.iter().zip(&topics).filter(|(name, _)| !is_listed(name)).collect();
        if unlisted.len() > MAX_SINGLE_TOPIC_REQUESTS {
            let metadata = self.fetch_metadata(None)?;
            *metadata_cache = Some((Instant::now(), metadata));
        } else {
            unlisted.iter().try_for_each(|(_, topic)| self.fetch_metadata(Some(topic)).map(drop))?;
        }
        Ok(topics)
    }

    /// As [`Self::open_topics`], for a client with few handles. It takes one request, which lists no other topic.
    pub fn open_few_topics(&self, names: &[&str]) -> ClientResult<Vec<NativeTopic>> {
        let topics = names.iter().map(|name| self.create_topic_handle(name)).collect::<ClientResult<Vec<_>>>()?;
        let topic = match &topics[..] {
            [] => return Ok(topics),
            [topic] => topic.as_ptr(),
            // The request then names the topic of each handle.
            _ => ptr::null_mut(),
        };
        self.request_metadata(false, topic, REQUEST_TIMEOUT).map_err(|error| self.attach_connection_error(error))?;
        Ok(topics)
    }

    /// Fetches the metadata of `topic`, or of all topics. The response also updates the leaders of this client's
    /// handles.
    pub fn fetch_metadata(&self, topic: Option<&NativeTopic>) -> ClientResult<ClusterMetadata> {
        self.request_metadata(topic.is_none(), topic.map_or(ptr::null_mut(), NativeTopic::as_ptr), REQUEST_TIMEOUT)
            .map_err(|error| self.attach_connection_error(error))
    }

    /// The live brokers.
    pub fn list_brokers(&self) -> ClientResult<Vec<Broker>> {
        Ok(self.wait_for_metadata(REQUEST_TIMEOUT)?.brokers)
    }

    /// Refreshes the metadata of the topics in use, which detects a deleted one. The client must have a topic handle:
    /// without one, librdkafka allows the request to create topics.
    pub fn refresh_topics(&self, poll_timeout: Duration) {
        let _ = self.request_metadata(false, ptr::null_mut(), poll_timeout);
    }

    fn request_metadata(
        &self,
        all_topics: bool,
        topic: *mut sys::rd_kafka_topic_t,
        timeout: Duration,
    ) -> ClientResult<ClusterMetadata> {
        let mut response = ptr::null();
        // SAFETY: on success `response` is owned here, has arrays of the stated lengths, and is copied before it is
        // freed.
        unsafe {
            check_code(sys::rd_kafka_metadata(
                self.as_ptr(),
                all_topics.into(),
                topic,
                &mut response,
                to_millis(timeout),
            ))?;
            let brokers = borrow_slice((*response).brokers, (*response).broker_cnt as usize).unwrap_or_default();
            let topics = borrow_slice((*response).topics, (*response).topic_cnt as usize).unwrap_or_default();
            let topics = topics
                .iter()
                .map(|topic| (copy_c_string(topic.topic), check_code(topic.err).map(|()| topic.partition_cnt)));
            let metadata = ClusterMetadata {
                brokers: brokers
                    .iter()
                    .map(|broker| Broker { id: broker.id, host: copy_c_string(broker.host), port: broker.port as u16 })
                    .collect(),
                topics: topics.collect(),
            };
            sys::rd_kafka_metadata_destroy(response);
            Ok(metadata)
        }
    }
}

impl NativeTopic {
    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_topic_t {
        self.handle.ptr
    }
}

/// Destroying a client joins librdkafka's threads, which can block in a DNS lookup, so it runs on a detached thread.
impl Drop for ClientHandle {
    fn drop(&mut self) {
        let (address, callback_state) = (self.ptr.expose_provenance(), self.callback_state.clone());
        thread::spawn(move || {
            // SAFETY: this was the last owner, and every handle made from the client is gone.
            unsafe { sys::rd_kafka_destroy(ptr::with_exposed_provenance_mut(address)) };
            drop(callback_state);
        });
    }
}
