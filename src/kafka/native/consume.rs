//! Fetches from explicit partitions, with the simple consumer API, which needs no group and so no group ACL.

use std::collections::{HashMap, VecDeque};
use std::ffi::CStr;
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as sys;

use super::client::{NativeClient, NativeTopic};
use super::ffi::{ClientResult, NO_ERROR, OwnedPtr, borrow_slice, check_code_with_reason, get_last_error, to_millis};
use crate::kafka::client_error::ClientError;
use crate::model::headers::{Headers, write_header};

/// librdkafka reads the clock and locks the partition once for each call, however many messages that returns.
const BATCH_MESSAGE_COUNT: usize = 256;

#[derive(Clone, Copy)]
pub struct ConsumedRecord<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
}

/// Fetches until it is dropped.
pub struct Fetcher {
    current_message: Option<OwnedPtr<sys::rd_kafka_message_t>>,
    /// Taken from `queue`, and not returned yet.
    pending_messages: VecDeque<OwnedPtr<sys::rd_kafka_message_t>>,
    /// The packed headers of `current_message`.
    current_headers: Vec<u8>,
    /// See [`crate::kafka::TopicReader::omits_avro_headers`].
    pub omits_avro_headers: bool,
    /// In the order in which they were started. `None` once a partition is stopped.
    started_partitions: Vec<Option<(*mut sys::rd_kafka_topic_t, i32)>>,
    topics: HashMap<*mut sys::rd_kafka_topic_t, FetchedTopic, hashbrown::DefaultHashBuilder>,
    queue: OwnedPtr<sys::rd_kafka_queue_t>,
    client: NativeClient,
}

struct FetchedTopic {
    name: String,
    _handle: NativeTopic,
    /// By partition number, the index in `started_partitions`.
    partition_indexes: Vec<usize>,
}

/// A `usize` is the index of a partition, in the order in which they were started.
pub enum FetchResult<'a> {
    Record(usize, ConsumedRecord<'a>),
    /// Every record below this offset has been returned, and no later one is committed yet.
    PartitionEnd(usize, i64),
    Failed(&'a str, ClientError),
    Timeout,
}

impl NativeClient {
    pub(super) fn create_queue(&self) -> OwnedPtr<sys::rd_kafka_queue_t> {
        // SAFETY: the client is alive, and the queue is owned here.
        unsafe { OwnedPtr::new(sys::rd_kafka_queue_new(self.as_ptr()), sys::rd_kafka_queue_destroy) }
            .expect("librdkafka aborts rather than fail to allocate")
    }
}

impl Fetcher {
    pub fn new(client: &NativeClient) -> Self {
        // The client may have errors of an earlier read.
        client.poll_events(Duration::ZERO);
        client.get_callback_state().lost_partition.lock().unwrap().take();
        let (queue, client) = (client.create_queue(), client.clone());
        Self {
            current_message: None,
            pending_messages: VecDeque::new(),
            current_headers: Vec::new(),
            omits_avro_headers: false,
            started_partitions: Vec::new(),
            topics: HashMap::default(),
            queue,
            client,
        }
    }

    pub fn start_partition(&mut self, name: &str, partition: i32, offset: i64) -> ClientResult {
        let topic = self.client.create_topic_handle(name)?;
        // SAFETY: the handle and the queue are kept until the partition is stopped.
        if unsafe { sys::rd_kafka_consume_start_queue(topic.as_ptr(), partition, offset, self.queue.ptr) } != 0 {
            return Err(get_last_error());
        }
        let (topic_ptr, number) = (topic.as_ptr(), partition as usize);
        let build_topic = || FetchedTopic { name: name.to_owned(), _handle: topic, partition_indexes: Vec::new() };
        let indexes = &mut self.topics.entry(topic_ptr).or_insert_with(build_topic).partition_indexes;
        indexes.resize(indexes.len().max(number + 1), usize::MAX);
        indexes[number] = self.started_partitions.len();
        self.started_partitions.push(Some((topic_ptr, partition)));
        Ok(())
    }

    /// Results for the partition that were already fetched may still follow.
    pub fn stop_partition(&mut self, index: usize) {
        if let Some((topic, partition)) = self.started_partitions[index].take() {
            // SAFETY: `topics` still holds the handle.
            unsafe { sys::rd_kafka_consume_stop(topic, partition) };
        }
    }

    pub fn fetch_record(&mut self, timeout: Duration) -> FetchResult<'_> {
        if self.pending_messages.is_empty() {
            self.take_messages(timeout);
        }
        self.current_message = self.pending_messages.pop_front();
        // SAFETY: `current_message` keeps the message for as long as the result borrows `self`.
        unsafe {
            let Some(message) = self.current_message.as_ref().map(|message| &*message.ptr) else {
                self.client.poll_events(Duration::ZERO);
                return self.take_lost_partition().unwrap_or(FetchResult::Timeout);
            };
            let (topic, indexes): (&str, &[usize]) =
                self.topics.get(&message.rkt).map_or(("", &[]), |topic| (&topic.name, &topic.partition_indexes));
            let get_index = || indexes[message.partition as usize];
            if message.err == sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__PARTITION_EOF {
                return self.take_lost_partition().unwrap_or(FetchResult::PartitionEnd(get_index(), message.offset));
            }
            if message.err != NO_ERROR
                && let Err(error) = check_code_with_reason(message.err, sys::rd_kafka_message_errstr(message))
            {
                return FetchResult::Failed(topic, error);
            }
            let value = borrow_slice(message.payload.cast(), message.len);
            FetchResult::Record(
                get_index(),
                ConsumedRecord {
                    topic,
                    partition: message.partition,
                    offset: message.offset,
                    key: borrow_slice(message.key.cast(), message.key_len),
                    value,
                    headers: match value {
                        None | Some([0, ..]) if self.omits_avro_headers => Headers::default(),
                        _ => pack_headers(message, &mut self.current_headers),
                    },
                },
            )
        }
    }

    /// Takes the messages that are queued, or waits for one. A batch call would wait until its batch is full.
    fn take_messages(&mut self, timeout: Duration) {
        let mut messages = [ptr::null_mut(); BATCH_MESSAGE_COUNT];
        // SAFETY: librdkafka transfers the ownership of the first `count` messages, or of the one that it returns.
        unsafe {
            let count = sys::rd_kafka_consume_batch_queue(self.queue.ptr, 0, messages.as_mut_ptr(), messages.len());
            if count <= 0 {
                messages[0] = sys::rd_kafka_consume_queue(self.queue.ptr, to_millis(timeout));
            }
            let to_owned = |&message| OwnedPtr::new(message, sys::rd_kafka_message_destroy);
            self.pending_messages.extend(messages[..count.max(1) as usize].iter().filter_map(to_owned));
        }
    }

    /// librdkafka reports this to the error callback, not to the queue.
    fn take_lost_partition(&self) -> Option<FetchResult<'_>> {
        let error = self.client.get_callback_state().lost_partition.lock().unwrap().take()?;
        let topic_name = error.reason.split(' ').next()?;
        let topic = self.topics.values().find(|topic| topic.name == topic_name)?;
        Some(FetchResult::Failed(&topic.name, error))
    }
}

/// Replaces the contents of `buffer` with the headers of `message`.
///
/// # Safety
/// `message` is a record that librdkafka has fetched.
unsafe fn pack_headers<'a>(message: &sys::rd_kafka_message_t, buffer: &'a mut Vec<u8>) -> Headers<'a> {
    buffer.clear();
    let (mut list, mut name, mut value, mut size) = (ptr::null_mut(), ptr::null(), ptr::null(), 0);
    // SAFETY: the message owns the list, and each name is a C string.
    unsafe {
        if sys::rd_kafka_message_headers(message, &mut list) == NO_ERROR {
            let mut index = 0;
            while sys::rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size) == NO_ERROR {
                write_header(buffer, CStr::from_ptr(name).to_bytes(), borrow_slice(value.cast(), size));
                index += 1;
            }
        }
    }
    Headers::from_packed(buffer)
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        (0..self.started_partitions.len()).for_each(|index| self.stop_partition(index));
    }
}
