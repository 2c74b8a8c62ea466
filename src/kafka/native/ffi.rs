//! Ownership of librdkafka's pointers, and conversions of its strings, arrays and error codes.

use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use rdkafka::bindings as sys;

use crate::kafka::client_error::{ClientError, Code};

pub(super) type ClientResult<T = ()> = Result<T, ClientError>;

/// The timeout for one request to a broker.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const NO_ERROR: sys::rd_kafka_resp_err_t = sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;

/// A pointer whose ownership librdkafka has transferred, with the function that frees it.
pub(super) struct OwnedPtr<T> {
    pub ptr: *mut T,
    destroy: unsafe extern "C" fn(*mut T),
}

impl<T> OwnedPtr<T> {
    /// # Safety
    /// `ptr` is null, or is the caller's to free with `destroy`.
    pub unsafe fn new(ptr: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        (!ptr.is_null()).then(|| Self { ptr, destroy })
    }
}

impl<T> Drop for OwnedPtr<T> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`.
        unsafe { (self.destroy)(self.ptr) }
    }
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn copy_c_string(text: *const c_char) -> String {
    // SAFETY: by this function's contract.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

/// # Safety
/// `first` is null, or points at `count` items that outlive `'a`.
pub(super) unsafe fn borrow_slice<'a, T>(first: *const T, count: usize) -> Option<&'a [T]> {
    // SAFETY: by this function's contract.
    (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) })
}

pub(super) fn to_c_string(text: &str) -> ClientResult<CString> {
    CString::new(text).map_err(|_| ClientError::new(Code::InvalidConfig, "a name or setting contains a NUL byte"))
}

pub(super) fn to_millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

pub(super) fn build_client_error(code: sys::rd_kafka_resp_err_t) -> ClientError {
    // SAFETY: librdkafka has a text for every code.
    ClientError::new(code.into(), unsafe { copy_c_string(sys::rd_kafka_err2str(code)) })
}

/// For calls that leave their code in a thread-local.
pub(super) fn get_last_error() -> ClientError {
    // SAFETY: it only reads that thread-local.
    build_client_error(unsafe { sys::rd_kafka_last_error() })
}

pub(super) fn check_code(code: sys::rd_kafka_resp_err_t) -> ClientResult {
    if code == NO_ERROR { Ok(()) } else { Err(build_client_error(code)) }
}

/// # Safety
/// `reason` is null or a C string.
pub(super) unsafe fn check_code_with_reason(code: sys::rd_kafka_resp_err_t, reason: *const c_char) -> ClientResult {
    // SAFETY: by this function's contract.
    check_code(code).map_err(|error| match unsafe { copy_c_string(reason) } {
        reason if reason.is_empty() => error,
        reason => ClientError { reason, ..error },
    })
}
