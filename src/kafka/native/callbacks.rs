//! The functions that librdkafka calls, and the state that they record. Every delivery report is inspected, and the
//! first delivery error is kept.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;

use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaApiKey;

use super::ffi::{NO_ERROR, check_code, copy_c_string};
use super::header_pool::HeaderPool;
use super::oauthbearer::TokenRefresher;
use crate::kafka::client_error::{ClientError, Code};

/// Approximately what librdkafka allocates for a record, in addition to its key and value.
pub(super) const RECORD_OVERHEAD_BYTES: usize = 160;
/// A record's opaque pointer has the memory of its headers in the lower bits. The bits from here on have the index of
/// its partition plus one, or zero if it is not tracked.
pub(super) const PARTITION_TAG_SHIFT: u32 = 32;

#[derive(Default)]
pub(super) struct CallbackState {
    pub deliveries: DeliveryState,
    /// The error of a partition that can no longer be fetched. Only its reason names the topic.
    pub lost_partition: Mutex<Option<ClientError>>,
    pub connection_error: Mutex<Option<ClientError>>,
    pub are_all_brokers_down: AtomicBool,
    pub token_refresher: Option<TokenRefresher>,
}

#[derive(Default)]
pub(super) struct DeliveryState {
    pub queued_bytes: AtomicUsize,
    pub last_offset: AtomicI64,
    pub produce_request_count: AtomicUsize,
    pub end_txn_request_count: AtomicUsize,
    /// Zero until a broker has responded.
    pub min_round_trip_micros: AtomicI64,
    pub first_error: Mutex<Option<DeliveryError>>,
    /// The run that ends at `last_offset`. One thread polls a client that tracks records, so these need no lock.
    open_run_tag: AtomicUsize,
    open_run_length: AtomicU64,
    pub closed_runs: Mutex<Vec<AcknowledgedRun>>,
    pub unparked_thread: OnceLock<Thread>,
    pub header_pool: HeaderPool,
}

/// Acknowledged records of one partition, at consecutive offsets.
pub struct AcknowledgedRun {
    pub partition_index: usize,
    pub record_count: u64,
    pub last_offset: i64,
}

/// A record that was not written.
#[derive(Clone)]
pub(super) struct DeliveryError {
    pub topic: String,
    pub record_bytes: usize,
    pub error: ClientError,
}

impl DeliveryError {
    /// Whether the record failed only because its transaction did, so that another error has the cause.
    pub fn is_secondary(&self) -> bool {
        matches!(self.error.code, Code::PurgeQueue | Code::PurgeInflight | Code::State | Code::Fatal)
    }
}

impl DeliveryState {
    #[inline]
    fn record_offset(&self, partition_tag: usize, offset: i64) {
        if partition_tag != self.open_run_tag.load(Relaxed) || offset != self.last_offset.load(Relaxed) + 1 {
            self.close_run();
            self.open_run_tag.store(partition_tag, Relaxed);
        }
        self.open_run_length.store(self.open_run_length.load(Relaxed) + 1, Relaxed);
        self.last_offset.store(offset, Relaxed);
    }

    pub fn close_run(&self) {
        let (record_count, last_offset) = (self.open_run_length.swap(0, Relaxed), self.last_offset.load(Relaxed));
        if let Some(partition_index) = self.open_run_tag.load(Relaxed).checked_sub(1).filter(|_| record_count > 0) {
            self.closed_runs.lock().unwrap().push(AcknowledgedRun { partition_index, record_count, last_offset });
        }
    }

    /// Keeps the first primary error. A broker rejects a whole batch, of which the largest record is reported.
    pub fn record_error(&self, new_error: DeliveryError) {
        let mut first_error = self.first_error.lock().unwrap();
        let is_less_specific = |old_error: &DeliveryError| {
            old_error.is_secondary()
                || (old_error.error.code == new_error.error.code
                    && old_error.topic == new_error.topic
                    && old_error.record_bytes < new_error.record_bytes)
        };
        if first_error.as_ref().is_none_or(is_less_specific) {
            *first_error = Some(new_error);
        }
    }
}

pub(super) unsafe extern "C" fn handle_error(
    _: *mut sys::rd_kafka_t,
    code: c_int,
    reason: *const c_char,
    opaque: *mut c_void,
) {
    // SAFETY: `opaque` is the client's `CallbackState`, and `reason` is a C string.
    let (callback_state, reason) = unsafe { (&*opaque.cast::<CallbackState>(), copy_c_string(reason)) };
    match sys::rd_kafka_resp_err_t::try_from(code).map(Code::from) {
        Ok(Code::AllBrokersDown) => callback_state.are_all_brokers_down.store(true, Relaxed),
        Ok(code @ (Code::BrokerTransportFailure | Code::Resolve | Code::SSL | Code::Authentication)) => {
            // Without the timings at its end, repetitions of one error have the same text.
            let reason = reason.split(" (after ").next().unwrap_or_default();
            let refresher = callback_state.token_refresher.as_ref().filter(|_| code == Code::Authentication);
            let error = refresher
                .map_or_else(|| ClientError::new(code, reason), |refresher| refresher.handle_rejection(reason));
            *callback_state.connection_error.lock().unwrap() = Some(error);
        }
        Ok(code @ (Code::UnknownPartition | Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed)) => {
            *callback_state.lost_partition.lock().unwrap() = Some(ClientError::new(code, reason));
        }
        _ => {}
    }
}

pub(super) unsafe extern "C" fn handle_token_refresh(
    client: *mut sys::rd_kafka_t,
    _: *const c_char,
    opaque: *mut c_void,
) {
    // SAFETY: `opaque` is the client's `CallbackState`, and librdkafka joins this thread before it frees `client`.
    unsafe {
        if let Some(refresher) = &(*opaque.cast::<CallbackState>()).token_refresher {
            refresher.refresh_token(client);
        }
    }
}

/// Installs a producer's callbacks.
///
/// # Safety
/// `config` is alive, and `callback_state` points at a `CallbackState` that outlives the client created from it.
pub(super) unsafe fn install_producer_callbacks(config: *mut sys::rd_kafka_conf_t, callback_state: *mut c_void) {
    // SAFETY: by this function's contract.
    unsafe {
        sys::rd_kafka_conf_set_dr_msg_cb(config, Some(handle_delivery));
        sys::rd_kafka_conf_interceptor_add_on_new(config, c"pgsluice".as_ptr(), Some(add_interceptors), callback_state);
    }
}

unsafe extern "C" fn handle_delivery(
    _: *mut sys::rd_kafka_t,
    report: *const sys::rd_kafka_message_t,
    callback_state: *mut c_void,
) {
    // SAFETY: `report` is valid during this call, and `callback_state` is the pointer that was installed.
    let (record, deliveries) = unsafe { (&*report, &(*callback_state.cast::<CallbackState>()).deliveries) };
    let bytes = record.key_len + record.len;
    let (partition_tag, header_bytes) = (record._private.addr() >> PARTITION_TAG_SHIFT, record._private.addr() as u32);
    deliveries.queued_bytes.fetch_sub(bytes + header_bytes as usize + RECORD_OVERHEAD_BYTES, Relaxed);
    // SAFETY: this is the delivery callback of `report`.
    unsafe { deliveries.header_pool.recycle_list(report, header_bytes as usize) };
    match check_code(record.err) {
        Ok(()) => deliveries.record_offset(partition_tag, record.offset),
        Err(error) => {
            // SAFETY: the record holds its topic.
            let topic = unsafe { copy_c_string(sys::rd_kafka_topic_name(record.rkt)) };
            deliveries.record_error(DeliveryError { topic, record_bytes: bytes, error });
        }
    }
}

pub(super) unsafe extern "C" fn unpark_thread(_: *mut sys::rd_kafka_t, callback_state: *mut c_void) {
    // SAFETY: `callback_state` is the pointer that was installed.
    let deliveries = &unsafe { &*callback_state.cast::<CallbackState>() }.deliveries;
    deliveries.unparked_thread.get().inspect(|thread| thread.unpark());
}

unsafe extern "C" fn add_interceptors(
    client: *mut sys::rd_kafka_t,
    _config: *const sys::rd_kafka_conf_t,
    callback_state: *mut c_void,
    _reason: *mut c_char,
    _reason_size: usize,
) -> sys::rd_kafka_resp_err_t {
    // SAFETY: librdkafka allows adding an interceptor only from this callback.
    unsafe {
        sys::rd_kafka_interceptor_add_on_response_received(
            client,
            c"pgsluice".as_ptr(),
            Some(record_round_trip),
            callback_state,
        );
        sys::rd_kafka_interceptor_add_on_request_sent(client, c"pgsluice".as_ptr(), Some(count_request), callback_state)
    }
}

unsafe extern "C" fn count_request(
    _client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker: *const c_char,
    _broker_id: i32,
    api_key: i16,
    _api_version: i16,
    _correlation_id: i32,
    _size: usize,
    callback_state: *mut c_void,
) -> sys::rd_kafka_resp_err_t {
    // SAFETY: `callback_state` is the pointer that was installed.
    let deliveries = &unsafe { &*callback_state.cast::<CallbackState>() }.deliveries;
    if api_key == RDKafkaApiKey::Produce as i16 {
        deliveries.produce_request_count.fetch_add(1, Relaxed);
    } else if api_key == RDKafkaApiKey::EndTxn as i16 {
        deliveries.end_txn_request_count.fetch_add(1, Relaxed);
    }
    NO_ERROR
}

unsafe extern "C" fn record_round_trip(
    _client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker: *const c_char,
    _broker_id: i32,
    _api_key: i16,
    _api_version: i16,
    _correlation_id: i32,
    _size: usize,
    micros: i64,
    _error: sys::rd_kafka_resp_err_t,
    callback_state: *mut c_void,
) -> sys::rd_kafka_resp_err_t {
    // SAFETY: `callback_state` is the pointer that was installed.
    let min_micros = &unsafe { &*callback_state.cast::<CallbackState>() }.deliveries.min_round_trip_micros;
    let _ = min_micros.try_update(Relaxed, Relaxed, |old_error| {
        (micros > 0 && (old_error == 0 || micros < old_error)).then_some(micros)
    });
    NO_ERROR
}
