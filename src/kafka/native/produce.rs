//! Produces records, and begins and ends transactions.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdkafka::bindings as sys;

use super::callbacks::{AcknowledgedRun, DeliveryError, PARTITION_TAG_SHIFT, RECORD_OVERHEAD_BYTES, unpark_thread};
use super::client::{NativeClient, NativeTopic};
use super::ffi::{ClientResult, NO_ERROR, OwnedPtr, check_code_with_reason, copy_c_string, get_last_error, to_millis};
use crate::error::Error;
use crate::kafka::client_error::{ClientError, Code};
use crate::model::batch::BatchRecord;

type ProduceArgument = sys::rd_kafka_vu_s__bindgen_ty_1;
type RawBytes = sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1;

/// Approximately what librdkafka allocates for a header in addition to its name and value. The list takes twice that.
const HEADER_OVERHEAD_BYTES: usize = 56;

impl NativeClient {
    /// Copies the record into the queue. If it returns false, [`NativeClient::check_deliveries`] returns the error.
    #[must_use]
    pub fn produce_record(&self, topic: &NativeTopic, record: &BatchRecord) -> bool {
        self.produce_tracked_record(topic, record, None)
    }

    /// With a `partition_index`, [`NativeClient::drain_acknowledged_runs`] reports the record.
    #[inline]
    #[must_use]
    pub fn produce_tracked_record(
        &self,
        topic: &NativeTopic,
        record: &BatchRecord,
        partition_index: Option<usize>,
    ) -> bool {
        let opaque = partition_index.map_or(0, |index| (index + 1) << PARTITION_TAG_SHIFT);
        let (key, value) = (to_raw_bytes(record.key), to_raw_bytes(record.value));
        let record_bytes = key.size + value.size;
        let result = if record.headers.is_empty() && record.timestamp_ms == 0 {
            let (topic, partition, flags) = (topic.as_ptr(), record.partition, sys::RD_KAFKA_MSG_F_COPY);
            // SAFETY: the handle is alive, and with this flag librdkafka only reads the bytes, during the call.
            let status = unsafe {
                sys::rd_kafka_produce(
                    topic,
                    partition,
                    flags,
                    value.ptr,
                    value.size,
                    key.ptr,
                    key.size,
                    ptr::without_provenance_mut(opaque),
                )
            };
            if status == 0 { Ok(0) } else { Err(get_last_error()) }
        } else {
            self.produce_with_metadata(topic, record, opaque)
        };
        let deliveries = &self.get_callback_state().deliveries;
        match result {
            Ok(header_bytes) => {
                deliveries.queued_bytes.fetch_add(record_bytes + header_bytes + RECORD_OVERHEAD_BYTES, Relaxed);
                true
            }
            Err(error) => {
                // SAFETY: the handle is alive.
                let topic = unsafe { copy_c_string(sys::rd_kafka_topic_name(topic.as_ptr())) };
                deliveries.record_error(DeliveryError { topic, record_bytes, error });
                false
            }
        }
    }

    /// The slower call, which takes headers and a timestamp. Returns the memory that librdkafka allocates for the headers.
    fn produce_with_metadata(&self, topic: &NativeTopic, record: &BatchRecord, opaque: usize) -> ClientResult<usize> {
        use sys::rd_kafka_vtype_t::*;
        let BatchRecord { partition, key, value, headers, timestamp_ms, .. } = *record;
        let header_bytes = headers.as_packed().len() + (headers.iter().count() + 2) * HEADER_OVERHEAD_BYTES;
        let list = self.get_callback_state().deliveries.header_pool.build_list(headers).into_raw();
        // SAFETY: librdkafka copies all bytes during the calls. It owns `list` only if the record is enqueued.
        unsafe {
            let arguments = [
                (RD_KAFKA_VTYPE_RKT, ProduceArgument { rkt: topic.as_ptr() }),
                (RD_KAFKA_VTYPE_PARTITION, ProduceArgument { i32_: partition }),
                (RD_KAFKA_VTYPE_MSGFLAGS, ProduceArgument { i: sys::RD_KAFKA_MSG_F_COPY }),
                (RD_KAFKA_VTYPE_KEY, ProduceArgument { mem: to_raw_bytes(key) }),
                (RD_KAFKA_VTYPE_VALUE, ProduceArgument { mem: to_raw_bytes(value) }),
                (RD_KAFKA_VTYPE_TIMESTAMP, ProduceArgument { i64_: timestamp_ms }),
                (RD_KAFKA_VTYPE_HEADERS, ProduceArgument { headers: list }),
                (RD_KAFKA_VTYPE_OPAQUE, ProduceArgument { ptr: ptr::without_provenance_mut(opaque | header_bytes) }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            take_error(sys::rd_kafka_produceva(self.as_ptr(), arguments.as_ptr(), arguments.len()))
                .inspect_err(|_| sys::rd_kafka_headers_destroy(list))?;
        }
        Ok(header_bytes)
    }

    /// The memory of the records that have no delivery report yet.
    #[inline]
    pub fn get_queued_bytes(&self) -> usize {
        self.get_callback_state().deliveries.queued_bytes.load(Relaxed)
    }

    /// Passes on the tracked records that delivery reports have acknowledged since the last call.
    pub fn drain_acknowledged_runs(&self, handle_run: impl FnMut(AcknowledgedRun)) {
        let deliveries = &self.get_callback_state().deliveries;
        deliveries.close_run();
        deliveries.closed_runs.lock().unwrap().drain(..).for_each(handle_run);
    }

    /// Unparks the calling thread whenever [`NativeClient::poll_events`] has a callback to run.
    pub fn unpark_thread_on_events(&self) {
        let callback_state = self.get_callback_state();
        callback_state.deliveries.unparked_thread.get_or_init(std::thread::current);
        // SAFETY: `callback_state` outlives the client. The queue keeps the callback when this reference is released.
        unsafe {
            let queue = sys::rd_kafka_queue_get_main(self.as_ptr());
            let opaque = ptr::from_ref(callback_state).cast_mut().cast();
            sys::rd_kafka_queue_cb_event_enable(queue, Some(unpark_thread), opaque);
            sys::rd_kafka_queue_destroy(queue);
        }
    }

    /// Discards the records that are not in flight.
    pub fn purge_queue(&self) {
        // SAFETY: the client is alive.
        unsafe { sys::rd_kafka_purge(self.as_ptr(), sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_NON_BLOCKING) };
    }

    pub fn build_timeout_error(&self, timeout: Duration) -> Error {
        let reason = format!("no acknowledgement within message.timeout.ms ({} ms)", timeout.as_millis());
        self.attach_connection_error(ClientError::new(Code::MessageTimedOut, reason)).into_error("write to Kafka")
    }

    pub fn get_sent_batch_count(&self) -> usize {
        self.get_callback_state().deliveries.produce_request_count.load(Relaxed)
    }

    /// The minimum latency of any request, truncated to milliseconds, so that a local broker's processing time counts
    /// as zero.
    pub fn get_round_trip(&self) -> Duration {
        Duration::from_millis(self.get_callback_state().deliveries.min_round_trip_micros.load(Relaxed) as u64 / 1000)
    }

    /// The topic, the size of the largest record and the error of the first batch that was rejected.
    pub fn get_rejected_batch(&self) -> Option<(String, usize, ClientError)> {
        let delivery_error = self.get_callback_state().deliveries.first_error.lock().unwrap().clone();
        delivery_error.map(|DeliveryError { topic, record_bytes, error }| (topic, record_bytes, error))
    }

    /// Sends without lingering. Returns whether every record has a delivery report within `timeout`.
    pub fn flush_records(&self, timeout: Duration) -> bool {
        // SAFETY: the client is alive.
        unsafe { sys::rd_kafka_flush(self.as_ptr(), to_millis(timeout)) == NO_ERROR }
    }

    /// Fails once the client or a broker has rejected any record.
    pub fn check_deliveries(&self) -> Result<(), Error> {
        let get_first_error = || self.get_callback_state().deliveries.first_error.lock().unwrap().clone();
        if get_first_error().is_some_and(|delivery_error| delivery_error.is_secondary()) {
            // The delivery report with the primary error may still be pending.
            self.flush_records(Duration::from_secs(1));
        }
        let Some(delivery_error) = get_first_error() else { return Ok(()) };
        let cause = delivery_error.is_secondary().then(|| self.find_failure_cause()).flatten();
        let DeliveryError { topic, record_bytes: bytes, error } = delivery_error;
        let error = self.attach_connection_error(cause.unwrap_or(error));
        Err(error.into_error(format_args!("write a record of {bytes} bytes to topic {topic}")))
    }

    fn find_failure_cause(&self) -> Option<ClientError> {
        // In a failed transaction every call returns the cause, and this call has no other effect.
        let error = self.begin_transaction().err()?;
        if error.code != Code::NotConfigured {
            return Some(error);
        }
        let mut reason = [0; 512];
        // SAFETY: the client is alive, and librdkafka leaves a C string in `reason`.
        unsafe {
            let code = sys::rd_kafka_fatal_error(self.as_ptr(), reason.as_mut_ptr(), reason.len());
            check_code_with_reason(code, reason.as_ptr()).err()
        }
    }

    /// The offset in the latest delivery report.
    pub fn get_last_offset(&self) -> i64 {
        self.get_callback_state().deliveries.last_offset.load(Relaxed)
    }

    pub fn init_transactions(&self, timeout: Duration) -> ClientResult {
        // SAFETY: the client is alive, and the returned error is owned here.
        unsafe { take_error(sys::rd_kafka_init_transactions(self.as_ptr(), to_millis(timeout))) }
    }

    pub fn begin_transaction(&self) -> ClientResult {
        // SAFETY: the client is alive, and the returned error is owned here.
        unsafe { take_error(sys::rd_kafka_begin_transaction(self.as_ptr())) }
    }

    /// Waits for as long as the transaction may live. Returns how many times the EndTxn request was sent.
    pub fn commit_transaction(&self) -> ClientResult<usize> {
        // SAFETY: the client is alive, and the returned error is owned here.
        unsafe { take_error(sys::rd_kafka_commit_transaction(self.as_ptr(), -1)) }?;
        Ok(self.get_callback_state().deliveries.end_txn_request_count.swap(0, Relaxed))
    }

    pub fn abort_transaction(&self, timeout: Duration) -> ClientResult {
        // SAFETY: the client is alive, and the returned error is owned here.
        unsafe { take_error(sys::rd_kafka_abort_transaction(self.as_ptr(), to_millis(timeout))) }
    }
}

#[inline]
fn to_raw_bytes(bytes: Option<&[u8]>) -> RawBytes {
    let (ptr, size) = bytes.map_or((ptr::null(), 0), |bytes| (bytes.as_ptr(), bytes.len()));
    RawBytes { ptr: ptr.cast_mut().cast(), size }
}

/// # Safety
/// `error` is null or the caller's to free.
unsafe fn take_error(error: *mut sys::rd_kafka_error_t) -> ClientResult {
    // SAFETY: by this function's contract.
    unsafe {
        let Some(error) = OwnedPtr::new(error, sys::rd_kafka_error_destroy) else { return Ok(()) };
        check_code_with_reason(sys::rd_kafka_error_code(error.ptr), sys::rd_kafka_error_string(error.ptr))
    }
}
