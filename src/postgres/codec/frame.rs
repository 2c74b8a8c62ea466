//! Parses the frames of a replication stream. No I/O, and no allocation.

use std::fmt;

use super::byte_reader::{ByteReader, build_malformed_error};
use super::header::{HEADER_BYTES, parse_message_length};
use super::server_error::ServerError;
use crate::error::{Error, ErrorCode, Result};
use crate::model::lsn::Lsn;

const ADMIN_SHUTDOWN: [u8; 5] = *b"57P01";

/// Times are the server's, in Unix microseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Frame<'a> {
    Data {
        lsn: Lsn,
        sent_at: i64,
        payload: &'a [u8],
    },
    Keepalive {
        wal_end: Lsn,
        reply: bool,
    },
    /// PostgreSQL 18 only warns that the publication did not exist at this point of the WAL, and drops the changes.
    PublicationMissing,
    Fragment(FrameFragment<'a>),
}

/// The tag of the messages into which `FrameReader` splits a frame above `MAX_WHOLE_FRAME_BYTES`. The server never
/// sends it.
pub(in crate::postgres) const FRAGMENT_TAG: u8 = b'f';

/// A part of a CopyData message's body. The parts arrive in order, and the first includes all fixed-size headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FrameFragment<'a> {
    pub frame_bytes: usize,
    pub offset: usize,
    pub bytes: &'a [u8],
}

/// Omits the payload, so that no log line can contain a value.
impl fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Data { lsn, payload, .. } => write!(f, "Data({} bytes at {lsn})", payload.len()),
            Self::Keepalive { wal_end, reply } => write!(f, "Keepalive({wal_end}, reply: {reply})"),
            Self::PublicationMissing => f.write_str("PublicationMissing"),
            Self::Fragment(FrameFragment { frame_bytes, offset, .. }) => {
                write!(f, "Fragment({offset} of {frame_bytes})")
            }
        }
    }
}

/// Removes the next frame from `bytes`, which must consist of whole messages. The end of the stream is an error.
pub fn take_frame<'a>(bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
    while !bytes.is_empty() {
        let message = parse_message_length(bytes)?.and_then(|length| bytes.split_off(..length));
        let message = message.ok_or_else(|| build_malformed_error("replication frame"))?;
        let body = &message[HEADER_BYTES..];
        match message[0] {
            b'd' => {
                return read_frame(ByteReader(body))
                    .map(Some)
                    .ok_or_else(|| build_malformed_error("replication frame"));
            }
            FRAGMENT_TAG => {
                return read_fragment(ByteReader(body))
                    .map(Some)
                    .ok_or_else(|| build_malformed_error("replication frame"));
            }
            b'N' if ServerError::from_body(body).is_publication_skipped() => {
                return Ok(Some(Frame::PublicationMissing));
            }
            b'N' | b'S' => {}
            b'E' => return Err(ServerError::from_body(body).into()),
            // A server that shuts down sends CommandComplete with no CopyDone.
            b'c' | b'C' => {
                let error =
                    Error::without_mend(ErrorCode::PostgresUnavailable, "PostgreSQL ended the replication stream");
                return Err(Error { sqlstate: Some(ADMIN_SHUTDOWN), ..error });
            }
            _ => return Err(build_malformed_error("replication frame")),
        }
    }
    Ok(None)
}

fn read_frame(mut reader: ByteReader<'_>) -> Option<Frame<'_>> {
    match reader.read_u8()? {
        b'w' => {
            let (lsn, _wal_end) = (reader.read_lsn()?, reader.read_lsn()?);
            Some(Frame::Data { lsn, sent_at: reader.read_unix_micros()?, payload: reader.0 })
        }
        b'k' => {
            let (wal_end, _sent_at) = (reader.read_lsn()?, reader.read_unix_micros()?);
            Some(Frame::Keepalive { wal_end, reply: reader.read_u8()? != 0 })
        }
        _ => None,
    }
}

fn read_fragment(mut reader: ByteReader<'_>) -> Option<Frame<'_>> {
    let (frame_bytes, offset) = (reader.read_u32()? as usize, reader.read_u32()? as usize);
    Some(Frame::Fragment(FrameFragment { frame_bytes, offset, bytes: reader.0 }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres::codec::byte_reader::POSTGRES_EPOCH_MICROS;

    fn build_message(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
    }

    fn build_stream() -> Vec<u8> {
        [
            build_message(b'd', b"w\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x01row"),
            build_message(b'N', b"C55000\0RNeedToWaitForStandbys\0Mwaiting\0\0"),
            build_message(b'N', b"C55000\0RLoadPublications\0M\xfcbersprungen\0\0"),
            build_message(b'd', b"k\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\0\x01"),
        ]
        .concat()
    }

    fn parse_frames(mut bytes: &[u8]) -> Result<Vec<Frame<'_>>> {
        std::iter::from_fn(|| take_frame(&mut bytes).transpose()).collect()
    }

    #[test]
    fn only_the_missing_publication_warning_becomes_a_frame() {
        let expected = [
            Frame::Data { lsn: Lsn(5), sent_at: POSTGRES_EPOCH_MICROS + 1, payload: b"row" },
            Frame::PublicationMissing,
            Frame::Keepalive { wal_end: Lsn(9), reply: true },
        ];
        assert_eq!(parse_frames(&build_stream()).unwrap(), expected);
        assert!(parse_frames(&build_message(b'c', b"")).unwrap_err().cause.contains("ended"));
    }
}
