//! Where a record has the id of its Avro schema: before the body, in 4 or 8 bytes, or in one of Apicurio's headers.

use super::wire::{build_foreign_record_error, split_header, write_header};
use crate::error::Result;
use crate::model::headers::{self, Headers};
use crate::model::message_options::AvroFraming;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordSide {
    Key,
    Value,
}

impl RecordSide {
    /// The names of the headers for the global id, the content id and the encoding.
    fn get_header_names(self) -> [&'static str; 3] {
        match self {
            Self::Key => ["apicurio.key.globalId", "apicurio.key.contentId", "apicurio.key.encoding"],
            Self::Value => ["apicurio.value.globalId", "apicurio.value.contentId", "apicurio.value.encoding"],
        }
    }
}

#[inline]
pub fn write_id_prefix(framing: AvroFraming, schema_id: u32, out: &mut Vec<u8>) {
    match framing {
        AvroFraming::Prefix => write_header(schema_id, out),
        AvroFraming::LongPrefix => {
            out.push(0);
            out.extend(u64::from(schema_id).to_be_bytes());
        }
        AvroFraming::GlobalIdHeader | AvroFraming::ContentIdHeader => {}
    }
}

/// Appends packed headers, unless `framing` is a prefix.
#[inline]
pub fn write_id_headers(framing: AvroFraming, side: RecordSide, schema_id: u32, out: &mut Vec<u8>) {
    let [global_id_name, content_id_name, encoding_name] = side.get_header_names();
    let id_name = match framing {
        AvroFraming::Prefix | AvroFraming::LongPrefix => return,
        AvroFraming::GlobalIdHeader => global_id_name,
        AvroFraming::ContentIdHeader => content_id_name,
    };
    headers::write_header(out, id_name, Some(&u64::from(schema_id).to_be_bytes()));
    headers::write_header(out, encoding_name, Some(b"BINARY"));
}

pub fn find_header_id(headers: Headers, side: RecordSide) -> Option<u32> {
    let id_bytes = side.get_header_names()[..2].iter().find_map(|name| headers.find_value(name))?;
    u64::from_be_bytes(id_bytes.try_into().ok()?).try_into().ok()
}

/// Returns the schema id and the Avro body of a key or a value in any framing.
pub fn split_framing<'a>(bytes: &'a [u8], headers: Headers, side: RecordSide) -> Result<(u32, &'a [u8])> {
    if let Some(schema_id) = find_header_id(headers, side) {
        return Ok((schema_id, bytes));
    }
    match split_header(bytes)? {
        // No registry assigns the id 0, so these are the upper bytes of a long id.
        (0, rest) => match rest.split_first_chunk() {
            Some((id_bytes, body)) => Ok((u32::from_be_bytes(*id_bytes), body)),
            None => Err(build_foreign_record_error("a record ends within its 8-byte schema id")),
        },
        framed => Ok(framed),
    }
}
