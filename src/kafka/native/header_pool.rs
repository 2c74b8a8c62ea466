//! Reuses the header lists of delivered records.
//!
//! librdkafka allocates each header separately, which in Debezium's dialect costs more than encoding the record.
//! Consecutive records mostly differ in their last headers, so only those are replaced.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Mutex;

use rdkafka::bindings as sys;

use super::ffi::{NO_ERROR, OwnedPtr, borrow_slice};
use crate::model::headers::Headers;

/// A list that takes more memory is freed.
const MAX_POOLED_LIST_BYTES: usize = 2048;
const MAX_REMOVED_NAME_BYTES: usize = 64;

pub(super) struct HeaderList(OwnedPtr<sys::rd_kafka_headers_t>);

// SAFETY: the list is plain memory, to which nothing else refers.
unsafe impl Send for HeaderList {}

/// Holds at most as many lists as were queued at one time.
#[derive(Default)]
pub(super) struct HeaderPool(Mutex<Vec<HeaderList>>);

impl HeaderPool {
    pub fn build_list(&self, headers: Headers) -> HeaderList {
        let pooled_list = self.0.lock().unwrap().pop();
        let (list, retained_count) = pooled_list
            .and_then(|mut list| list.retain_common_prefix(headers).map(|count| (list, count)))
            .unwrap_or_else(|| (HeaderList::with_capacity(headers.iter().count()), 0));
        for (name, value) in headers.iter().skip(retained_count) {
            let (value, value_size) = value.map_or((ptr::null(), 0), |value| (value.as_ptr().cast(), value.len()));
            // SAFETY: the list is alive, and the bytes are copied.
            unsafe {
                sys::rd_kafka_header_add(list.0.ptr, name.as_ptr().cast(), name.len() as _, value, value_size as _)
            };
        }
        list
    }

    /// Takes the list of a record whose headers use `memory_bytes`.
    ///
    /// # Safety
    /// `record` is the argument of a delivery callback that has not returned.
    #[inline]
    pub unsafe fn recycle_list(&self, record: *const sys::rd_kafka_message_t, memory_bytes: usize) {
        let mut list = ptr::null_mut();
        // SAFETY: the record is alive, and no longer owns a detached list.
        unsafe {
            if (1..=MAX_POOLED_LIST_BYTES).contains(&memory_bytes)
                && sys::rd_kafka_message_detach_headers(record.cast_mut(), &mut list) == NO_ERROR
            {
                self.0.lock().unwrap().extend(OwnedPtr::new(list, sys::rd_kafka_headers_destroy).map(HeaderList));
            }
        }
    }
}

impl HeaderList {
    fn with_capacity(header_count: usize) -> Self {
        // SAFETY: the caller owns a new list.
        let list = unsafe { OwnedPtr::new(sys::rd_kafka_headers_new(header_count), sys::rd_kafka_headers_destroy) };
        Self(list.expect("librdkafka aborts if an allocation fails"))
    }

    /// The caller must pass it to a record, or destroy it.
    pub fn into_raw(self) -> *mut sys::rd_kafka_headers_t {
        ManuallyDrop::new(self).0.ptr
    }

    fn get_header_count(&self) -> usize {
        // SAFETY: the list is alive.
        unsafe { sys::rd_kafka_header_cnt(self.0.ptr) }
    }

    fn get_header(&self, index: usize) -> Option<(&CStr, Option<&[u8]>)> {
        let (mut name, mut value, mut value_size) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the results point into the list, which stays borrowed.
        unsafe {
            (sys::rd_kafka_header_get_all(self.0.ptr, index, &mut name, &mut value, &mut value_size) == NO_ERROR)
                .then(|| (CStr::from_ptr(name), borrow_slice(value.cast(), value_size)))
        }
    }

    /// Removes all but the headers that `headers` also starts with, and returns their count. After `None` the list must
    /// be discarded.
    fn retain_common_prefix(&mut self, headers: Headers) -> Option<usize> {
        let is_equal = |&(index, header): &(usize, _)| {
            self.get_header(index).is_some_and(|(name, value)| (name.to_bytes(), value) == header)
        };
        let retained_count = headers.iter().enumerate().take_while(is_equal).count();
        while let Some((name, _)) = self.get_header(retained_count) {
            // The removal frees `name` before it has compared the other headers with it.
            let mut name_copy = [0; MAX_REMOVED_NAME_BYTES];
            name_copy.get_mut(..=name.count_bytes())?.copy_from_slice(name.to_bytes_with_nul());
            let header_count = self.get_header_count();
            // SAFETY: the list is alive, and `name_copy` is a C string.
            unsafe { sys::rd_kafka_header_remove(self.0.ptr, name_copy.as_ptr().cast()) };
            // A repeated name may also have been removed from the prefix.
            if self.get_header_count() + 1 != header_count {
                return None;
            }
        }
        Some(retained_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::headers::write_header;

    #[test]
    fn a_reused_list_has_exactly_the_new_headers() {
        let (pool, mut random) = (HeaderPool::default(), fastrand::Rng::with_seed(1));
        let names = ["a", "b", "", &"n".repeat(MAX_REMOVED_NAME_BYTES)];
        let values: [Option<&[u8]>; 3] = [None, Some(b""), Some(b"\0v")];
        let mut expected = Vec::new();
        for _ in 0..2000 {
            expected.truncate(random.usize(..=expected.len()));
            expected.extend((0..random.u8(..4)).map(|_| (names[random.usize(..4)], values[random.usize(..3)])));
            let mut packed = Vec::new();
            expected.iter().for_each(|&(name, value)| write_header(&mut packed, name, value));
            let list = pool.build_list(Headers::from_packed(&packed));
            let headers = (0..).map_while(|index| list.get_header(index));
            assert_eq!(Vec::from_iter(headers.map(|(name, value)| (name.to_str().unwrap(), value))), expected);
            pool.0.lock().unwrap().push(list);
        }
    }
}
