//! Sends and receives protocol messages, and runs simple queries.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::codec::byte_reader::{ByteReader, build_malformed_error};
use super::codec::header::{HEADER_BYTES, parse_message_length};
use super::codec::server_error::ServerError;
use super::connection_error::build_connection_lost_error;
use crate::error::{Error, ErrorCode, Result};

pub(super) trait DuplexIo: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> DuplexIo for T {}
pub(super) type ByteStream = Box<dyn DuplexIo>;

pub(super) type TextRows = Vec<Vec<Option<String>>>;

pub(super) async fn write_and_flush(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await.map_err(build_connection_lost_error)?;
    stream.flush().await.map_err(build_connection_lost_error)
}

/// Converts end of file into an error, because the protocol always announces the end of a session.
pub(super) fn check_not_eof(read_result: io::Result<usize>) -> Result<()> {
    if read_result.map_err(build_connection_lost_error)? == 0 {
        Err(build_connection_lost_error("the server closed it"))
    } else {
        Ok(())
    }
}

pub(super) struct WireStream {
    pub stream: ByteStream,
    /// Bytes that were read from `stream`, and that `receive_message` has not returned yet.
    pub buffer: BytesMut,
}

impl WireStream {
    pub fn new(stream: ByteStream) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    pub async fn send_message(&mut self, encode_message: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode_message(&mut message).map_err(|error| {
            Error::new(
                ErrorCode::ConfigInvalid,
                format!("cannot encode a PostgreSQL message: {error}"),
                "remove any NUL from names and secrets",
            )
        })?;
        write_and_flush(&mut self.stream, &message).await
    }

    /// The next message's tag and body.
    pub async fn receive_message(&mut self) -> Result<(u8, Bytes)> {
        loop {
            if let Some(length) = parse_message_length(&self.buffer)?.filter(|&length| length <= self.buffer.len()) {
                let mut message = self.buffer.split_to(length).freeze();
                let tag = message[0];
                message.advance(HEADER_BYTES);
                return Ok((tag, message));
            }
            self.buffer.reserve(4096);
            check_not_eof(self.stream.read_buf(&mut self.buffer).await)?;
        }
    }

    /// Returns when the server is ready again, or has begun to stream.
    pub async fn run_query(&mut self, sql: &str) -> Result<TextRows> {
        self.send_message(|message| frontend::query(sql, message)).await?;
        let (mut rows, mut server_error) = (Vec::new(), None);
        loop {
            match self.receive_message().await {
                Ok((b'D', body)) => rows.push(read_row(ByteReader(&body)).ok_or_else(|| build_malformed_error("row"))?),
                Ok((b'E', body)) => server_error = Some(ServerError::from_body(&body).into()),
                Ok((b'Z' | b'W', _)) => return server_error.map_or(Ok(rows), Err),
                Ok(_) => {}
                // After a FATAL error the server closes the socket, and that error is the real cause.
                Err(error) => return Err(server_error.unwrap_or(error)),
            }
        }
    }
}

fn read_row(mut reader: ByteReader<'_>) -> Option<Vec<Option<String>>> {
    let columns = (0..reader.read_u16()?).map(|_| match usize::try_from(reader.read_i32()?) {
        Ok(length) => Some(Some(str::from_utf8(reader.read_bytes(length)?).ok()?.to_owned())),
        Err(_) => Some(None),
    });
    columns.collect()
}
