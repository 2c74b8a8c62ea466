//! Admin requests. Each method sends one request, and returns one result per requested item, in the same order.

use std::collections::BTreeMap;
use std::ptr;

use rdkafka::{Offset, TopicPartitionList, bindings as sys};

use super::client::NativeClient;
use super::ffi::{
    ClientResult, OwnedPtr, REQUEST_TIMEOUT, borrow_slice, check_code, check_code_with_reason, copy_c_string,
    to_c_string, to_millis,
};
use crate::kafka::client_error::{ClientError, Code};

pub struct NewTopic<'a> {
    pub name: &'a str,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CreationMode {
    Create,
    /// The brokers apply their checks and their policy, and create nothing.
    ValidateOnly,
}

#[derive(Clone, Copy)]
pub enum ConfigResourceKind {
    Topic,
    Broker,
}

#[derive(Clone, Copy)]
pub enum OffsetBound {
    Earliest,
    /// The high watermark, regardless of open transactions.
    Latest,
    /// The first record with at least this timestamp, in Unix milliseconds. The offset is -1 if there is none.
    Timestamp(i64),
}

pub struct TopicDescription {
    /// None before Kafka 2.8.
    pub id: Option<String>,
    pub partition_count: i32,
}

type AdminOptionsPtr = *mut sys::rd_kafka_AdminOptions_t;
type ConfigEntryPtr = *const sys::rd_kafka_ConfigEntry_t;

impl NativeClient {
    /// The event is the request's result, and owns all that is read from it.
    fn send_admin_request(
        &self,
        send_request: impl FnOnce(AdminOptionsPtr, *mut sys::rd_kafka_queue_t),
    ) -> ClientResult<OwnedPtr<sys::rd_kafka_event_t>> {
        let queue = self.create_queue();
        // SAFETY: the options and the event are owned here. The request timeout ends the wait with an event.
        unsafe {
            let options =
                sys::rd_kafka_AdminOptions_new(self.as_ptr(), sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
            let options =
                OwnedPtr::new(options, sys::rd_kafka_AdminOptions_destroy).ok_or_else(build_argument_error)?;
            let timeout = to_millis(REQUEST_TIMEOUT);
            check_code(sys::rd_kafka_AdminOptions_set_request_timeout(options.ptr, timeout, ptr::null_mut(), 0))?;
            send_request(options.ptr, queue.ptr);
            let event = OwnedPtr::new(sys::rd_kafka_queue_poll(queue.ptr, 2 * timeout), sys::rd_kafka_event_destroy)
                .ok_or_else(|| ClientError::new(Code::OperationTimedOut, "the admin request timed out"))?;
            check_code_with_reason(sys::rd_kafka_event_error(event.ptr), sys::rd_kafka_event_error_string(event.ptr))
                .map_err(|error| self.attach_connection_error(error))?;
            Ok(event)
        }
    }

    pub fn create_topics(&self, topics: &[NewTopic<'_>], mode: CreationMode) -> ClientResult<Vec<ClientResult>> {
        let topics = topics.iter().map(build_native_topic).collect::<ClientResult<Vec<_>>>()?;
        // SAFETY: the request copies the topics, and the results are read while the event lives.
        unsafe {
            let event = self.send_admin_request(|options, queue| {
                let is_validation = (mode == CreationMode::ValidateOnly).into();
                // It fails only for a value other than 0 and 1.
                sys::rd_kafka_AdminOptions_set_validate_only(options, is_validation, ptr::null_mut(), 0);
                let mut pointers = collect_pointers(&topics);
                sys::rd_kafka_CreateTopics(self.as_ptr(), pointers.as_mut_ptr(), topics.len(), options, queue);
            })?;
            let check_topic = |topic| check_topic_result(topic);
            Ok(read_array(|count| sys::rd_kafka_CreateTopics_result_topics(event.ptr, count), check_topic))
        }
    }

    pub fn delete_topics(&self, names: &[String]) -> ClientResult<Vec<ClientResult>> {
        // SAFETY: the topics are owned here, and both functions belong to the same request.
        unsafe {
            let build_topic = |name: &String| {
                OwnedPtr::new(
                    sys::rd_kafka_DeleteTopic_new(to_c_string(name)?.as_ptr()),
                    sys::rd_kafka_DeleteTopic_destroy,
                )
                .ok_or_else(build_argument_error)
            };
            let topics = names.iter().map(build_topic).collect::<ClientResult<Vec<_>>>()?;
            self.send_topics_request(&topics, sys::rd_kafka_DeleteTopics, sys::rd_kafka_DeleteTopics_result_topics)
        }
    }

    /// Each of `topics` has the partition count that it is to have in total.
    pub fn create_partitions(&self, topics: &[(String, i32)]) -> ClientResult<Vec<ClientResult>> {
        // SAFETY: the items are owned here, and both functions belong to the same request.
        unsafe {
            let build_item = |(name, count): &(String, i32)| {
                let name = to_c_string(name)?;
                let item = sys::rd_kafka_NewPartitions_new(name.as_ptr(), *count as usize, ptr::null_mut(), 0);
                OwnedPtr::new(item, sys::rd_kafka_NewPartitions_destroy).ok_or_else(build_argument_error)
            };
            let items = topics.iter().map(build_item).collect::<ClientResult<Vec<_>>>()?;
            self.send_topics_request(
                &items,
                sys::rd_kafka_CreatePartitions,
                sys::rd_kafka_CreatePartitions_result_topics,
            )
        }
    }

    /// Returns a result for each of `topics`.
    ///
    /// # Safety
    ///
    /// `get_results` must be the accessor for the result of the request that `send_request` sends.
    unsafe fn send_topics_request<T>(
        &self,
        topics: &[OwnedPtr<T>],
        send_request: unsafe extern "C" fn(
            *mut sys::rd_kafka_t,
            *mut *mut T,
            usize,
            *const sys::rd_kafka_AdminOptions_t,
            *mut sys::rd_kafka_queue_t,
        ),
        get_results: unsafe extern "C" fn(
            *const sys::rd_kafka_event_t,
            *mut usize,
        ) -> *mut *const sys::rd_kafka_topic_result_t,
    ) -> ClientResult<Vec<ClientResult>> {
        // SAFETY: the request copies the topics, and the results are read while the event lives.
        unsafe {
            let event = self.send_admin_request(|options, queue| {
                send_request(self.as_ptr(), collect_pointers(topics).as_mut_ptr(), topics.len(), options, queue);
            })?;
            Ok(read_array(|count| get_results(event.ptr, count), |topic| check_topic_result(topic)))
        }
    }

    /// Deletes the records below each partition's offset.
    pub fn delete_records(&self, topic: &str, end_offsets: &[(i32, i64)]) -> ClientResult {
        let offsets = build_partition_list(
            end_offsets.iter().map(|&(partition, offset)| (topic, partition, Offset::Offset(offset))),
        )?;
        // SAFETY: each step copies its input, and the results are read while the event lives.
        unsafe {
            let records =
                OwnedPtr::new(sys::rd_kafka_DeleteRecords_new(offsets.ptr()), sys::rd_kafka_DeleteRecords_destroy)
                    .ok_or_else(build_argument_error)?;
            let event = self.send_admin_request(|options, queue| {
                sys::rd_kafka_DeleteRecords(self.as_ptr(), [records.ptr].as_mut_ptr(), 1, options, queue);
            })?;
            let results = &*sys::rd_kafka_DeleteRecords_result_offsets(event.ptr);
            borrow_slice(results.elems, results.cnt as usize)
                .unwrap_or_default()
                .iter()
                .try_for_each(|result| check_code(result.err))
        }
    }

    /// Queries the broker `broker_id`, or any broker. It never creates a topic. `names` must be distinct.
    pub fn describe_topics(
        &self,
        names: &[&str],
        broker_id: Option<i32>,
    ) -> ClientResult<Vec<ClientResult<TopicDescription>>> {
        let names = names.iter().map(|name| to_c_string(name)).collect::<ClientResult<Vec<_>>>()?;
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: each step copies its input, and the results are read while the event lives.
        unsafe {
            let topics = sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let topics =
                OwnedPtr::new(topics, sys::rd_kafka_TopicCollection_destroy).ok_or_else(build_argument_error)?;
            let event = self.send_admin_request(|options, queue| {
                if let Some(broker_id) = broker_id {
                    // It fails only for a negative id.
                    sys::rd_kafka_AdminOptions_set_broker(options, broker_id, ptr::null_mut(), 0);
                }
                sys::rd_kafka_DescribeTopics(self.as_ptr(), topics.ptr, options, queue);
            })?;
            let read_topic = |topic| read_topic_description(topic);
            Ok(read_array(|count| sys::rd_kafka_DescribeTopics_result_topics(event.ptr, count), read_topic))
        }
    }

    pub fn describe_configs(
        &self,
        kind: ConfigResourceKind,
        names: &[String],
    ) -> ClientResult<Vec<ClientResult<BTreeMap<String, String>>>> {
        self.describe_entries(kind, names, Some)
    }

    /// The settings that the topic would have without its own overrides.
    pub fn describe_inherited_config(&self, topic: &str) -> ClientResult<BTreeMap<String, String>> {
        // SAFETY: the entry and its synonyms, which are in order of precedence, live as long as the event.
        let find_inherited = |entry| unsafe {
            let synonyms: Vec<_> =
                read_array(|count| sys::rd_kafka_ConfigEntry_synonyms(entry, count), |synonym| synonym);
            let overridden = sys::rd_kafka_ConfigSource_t::RD_KAFKA_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG;
            [entry].into_iter().chain(synonyms).find(|&source| sys::rd_kafka_ConfigEntry_source(source) != overridden)
        };
        self.describe_entries(ConfigResourceKind::Topic, &[topic.into()], find_inherited)?
            .pop()
            .ok_or_else(build_argument_error)?
    }

    /// `select_source` gives the entry that has a setting's value: the setting itself or one of its synonyms.
    fn describe_entries(
        &self,
        kind: ConfigResourceKind,
        names: &[String],
        select_source: impl Fn(ConfigEntryPtr) -> Option<ConfigEntryPtr>,
    ) -> ClientResult<Vec<ClientResult<BTreeMap<String, String>>>> {
        let kind = match kind {
            ConfigResourceKind::Topic => sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC,
            ConfigResourceKind::Broker => sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER,
        };
        // SAFETY: the resources are owned here, the request copies them, and the results are read while the event
        // lives.
        unsafe {
            let build_resource = |name: &String| {
                let resource = sys::rd_kafka_ConfigResource_new(kind, to_c_string(name)?.as_ptr());
                OwnedPtr::new(resource, sys::rd_kafka_ConfigResource_destroy).ok_or_else(build_argument_error)
            };
            let requested = names.iter().map(build_resource).collect::<ClientResult<Vec<_>>>()?;
            let event = self.send_admin_request(|options, queue| {
                sys::rd_kafka_DescribeConfigs(
                    self.as_ptr(),
                    collect_pointers(&requested).as_mut_ptr(),
                    requested.len(),
                    options,
                    queue,
                );
            })?;
            let read_setting = |entry| {
                let value = sys::rd_kafka_ConfigEntry_value(select_source(entry)?);
                Some((copy_c_string(sys::rd_kafka_ConfigEntry_name(entry)), copy_c_string(value)))
            };
            let read_settings = |result| {
                check_code_with_reason(
                    sys::rd_kafka_ConfigResource_error(result),
                    sys::rd_kafka_ConfigResource_error_string(result),
                )?;
                let entries: Vec<_> =
                    read_array(|count| sys::rd_kafka_ConfigResource_configs(result, count), read_setting);
                Ok(entries.into_iter().flatten().collect())
            };
            Ok(read_array(|count| sys::rd_kafka_DescribeConfigs_result_resources(event.ptr, count), read_settings))
        }
    }

    /// Queries each partition's leader. `partitions` must be distinct.
    pub fn list_offsets(&self, partitions: &[(&str, i32)], bound: OffsetBound) -> ClientResult<Vec<ClientResult<i64>>> {
        let offset = match bound {
            OffsetBound::Earliest => Offset::Beginning,
            OffsetBound::Latest => Offset::End,
            OffsetBound::Timestamp(millis) => Offset::Offset(millis.max(0)),
        };
        let requested = build_partition_list(partitions.iter().map(|&(topic, partition)| (topic, partition, offset)))?;
        // SAFETY: the request copies the list, and the results are read while the event lives.
        let mut offsets: BTreeMap<_, _> = unsafe {
            let event = self.send_admin_request(|options, queue| {
                sys::rd_kafka_ListOffsets(self.as_ptr(), requested.ptr(), options, queue)
            })?;
            let read_entry = |info| {
                let result = &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info);
                ((copy_c_string(result.topic), result.partition), check_code(result.err).map(|()| result.offset))
            };
            read_array(|count| sys::rd_kafka_ListOffsets_result_infos(event.ptr, count), read_entry)
        };
        let take_offset = |&(topic, partition): &(&str, i32)| match offsets.remove(&(topic.to_owned(), partition)) {
            Some(Ok(-1)) if matches!(bound, OffsetBound::Timestamp(_)) => Ok(-1),
            Some(Ok(..0)) | None => Err(ClientError::new(Code::LeaderNotAvailable, "the partition has no leader")),
            Some(result) => result,
        };
        Ok(partitions.iter().map(take_offset).collect())
    }
}

fn build_argument_error() -> ClientError {
    ClientError::new(Code::InvalidConfig, "a name or number is out of range")
}

fn build_native_topic(topic: &NewTopic<'_>) -> ClientResult<OwnedPtr<sys::rd_kafka_NewTopic_t>> {
    const BROKERS_DEFAULT: i32 = -1;
    let name = to_c_string(topic.name)?;
    let [partitions, replicas] =
        [topic.partitions, topic.replication_factor].map(|count| count.unwrap_or(BROKERS_DEFAULT));
    // SAFETY: the strings are copied, and the topic is owned here.
    unsafe {
        let native = sys::rd_kafka_NewTopic_new(name.as_ptr(), partitions, replicas, ptr::null_mut(), 0);
        let native = OwnedPtr::new(native, sys::rd_kafka_NewTopic_destroy).ok_or_else(build_argument_error)?;
        for (name, value) in &topic.config {
            check_code(sys::rd_kafka_NewTopic_set_config(
                native.ptr,
                to_c_string(name)?.as_ptr(),
                to_c_string(value)?.as_ptr(),
            ))?;
        }
        Ok(native)
    }
}

fn build_partition_list<'a>(entries: impl Iterator<Item = (&'a str, i32, Offset)>) -> ClientResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (topic, partition, offset) in entries {
        list.add_partition(topic, partition).set_offset(offset).map_err(|_| build_argument_error())?;
    }
    Ok(list)
}

fn collect_pointers<T>(owned: &[OwnedPtr<T>]) -> Vec<*mut T> {
    owned.iter().map(|item| item.ptr).collect()
}

/// # Safety
/// `get_array` returns a live array and stores its length.
unsafe fn read_array<T, U, C: FromIterator<U>>(
    get_array: impl FnOnce(*mut usize) -> *mut *const T,
    read_item: impl FnMut(*const T) -> U,
) -> C {
    let mut count = 0;
    let first = get_array(&mut count);
    // SAFETY: by this function's contract.
    unsafe { borrow_slice(first, count) }.unwrap_or_default().iter().copied().map(read_item).collect()
}

/// # Safety
/// `topic` is null or alive.
unsafe fn read_topic_description(topic: *const sys::rd_kafka_TopicDescription_t) -> ClientResult<TopicDescription> {
    if topic.is_null() {
        return Err(ClientError::new(Code::BadMessage, "the response omits the topic"));
    }
    // SAFETY: by this function's contract. The error and the id belong to the description.
    unsafe {
        let error = sys::rd_kafka_TopicDescription_error(topic);
        if !error.is_null() {
            check_code(sys::rd_kafka_error_code(error))?;
        }
        let uuid = sys::rd_kafka_TopicDescription_topic_id(topic);
        let bits = [sys::rd_kafka_Uuid_most_significant_bits(uuid), sys::rd_kafka_Uuid_least_significant_bits(uuid)];
        let mut partition_count = 0;
        sys::rd_kafka_TopicDescription_partitions(topic, &mut partition_count);
        let id = (bits != [0, 0]).then(|| format!("{:016x}{:016x}", bits[0], bits[1]));
        Ok(TopicDescription { id, partition_count: partition_count as i32 })
    }
}

/// # Safety
/// `result` is alive.
unsafe fn check_topic_result(result: *const sys::rd_kafka_topic_result_t) -> ClientResult {
    // SAFETY: by this function's contract.
    unsafe {
        check_code_with_reason(
            sys::rd_kafka_topic_result_error(result),
            sys::rd_kafka_topic_result_error_string(result),
        )
    }
}
