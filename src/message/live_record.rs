//! The result of looking up a key in its topic.

use std::sync::Arc;

use super::datum::TextRow;
use super::decoder::{RecordBytes, RecordDecoder};
use crate::error::Result;
use crate::model::headers::Headers;

/// A key's latest record, if that is not a tombstone.
#[derive(Clone)]
pub struct LiveRecord {
    pub position: i64,
    /// The framed value with its decoder. None if it was not requested, or pgsluice did not write it.
    pub value: Option<(Arc<RecordDecoder>, Vec<u8>)>,
    /// The record's packed headers, if it has `value`.
    pub headers: Vec<u8>,
}

impl LiveRecord {
    pub fn from_position(position: i64) -> Self {
        Self { position, value: None, headers: Vec::new() }
    }

    pub fn from_value(position: i64, decoder: Arc<RecordDecoder>, value: RecordBytes) -> Self {
        Self { position, value: Some((decoder, value.bytes.to_vec())), headers: value.headers.as_packed().to_vec() }
    }

    /// None if the record has no `value`.
    pub fn decode_row(&self) -> Result<Option<TextRow>> {
        let headers = Headers::from_packed(&self.headers);
        self.value.as_ref().map(|(decoder, value)| decoder.decode_after_row((&value[..], headers))).transpose()
    }

    pub fn get_value_bytes(&self) -> usize {
        self.value.as_ref().map_or(0, |(_, value)| value.len() + self.headers.len())
    }
}
