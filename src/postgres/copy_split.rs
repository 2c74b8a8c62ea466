//! Splits each large CopyData message into small ones, because tokio-postgres buffers a whole message.
//!
//! The fragments follow a message that announces the row's size, so a reader can refuse the row without buffering it.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::codec::header::HEADER_BYTES;

const FRAGMENT_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 64 << 10;

/// The size of the row whose fragments follow, if `message` announces one. No row in text format starts with a NUL.
#[inline]
pub fn parse_row_size(message: &[u8]) -> Option<usize> {
    let [0, size @ ..] = message else { return None };
    Some(u32::from_be_bytes(size.try_into().ok()?) as usize)
}

/// `reader` must be at the start of a message.
pub(super) struct CopySplitter<R> {
    reader: R,
    input: BytesMut,
    /// Headers that are output before any more input.
    inserted_headers: BytesMut,
    /// How many bytes of input are output before a header must be read or inserted.
    passthrough_bytes: usize,
    /// How many bytes of the current row are not yet assigned to a fragment.
    unsplit_bytes: usize,
}

impl<R> CopySplitter<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            input: BytesMut::new(),
            inserted_headers: BytesMut::new(),
            passthrough_bytes: 0,
            unsplit_bytes: 0,
        }
    }

    fn scan_headers(&mut self) {
        while self.unsplit_bytes == 0
            && let Some(&[tag, length @ ..]) =
                self.input.get(self.passthrough_bytes..).and_then(<[u8]>::first_chunk::<HEADER_BYTES>)
        {
            let body_bytes = (u32::from_be_bytes(length) as usize).saturating_sub(4);
            if tag != b'd' || body_bytes <= FRAGMENT_BYTES {
                self.passthrough_bytes += HEADER_BYTES + body_bytes;
            } else if self.passthrough_bytes == 0 {
                self.input.advance(HEADER_BYTES);
                self.inserted_headers.put_slice(b"d\0\0\0\x09\0");
                self.inserted_headers.put_u32(body_bytes as u32);
                self.unsplit_bytes = body_bytes;
            } else {
                return;
            }
        }
        if self.unsplit_bytes > 0 && self.passthrough_bytes == 0 {
            self.passthrough_bytes = self.unsplit_bytes.min(FRAGMENT_BYTES);
            self.unsplit_bytes -= self.passthrough_bytes;
            self.inserted_headers.put_u8(b'd');
            self.inserted_headers.put_u32(self.passthrough_bytes as u32 + 4);
        }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for CopySplitter<R> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, output: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            this.scan_headers();
            if !this.inserted_headers.is_empty() {
                move_bytes(&mut this.inserted_headers, usize::MAX, output);
                return Poll::Ready(Ok(()));
            }
            if this.passthrough_bytes > 0 && !this.input.is_empty() {
                this.passthrough_bytes -= move_bytes(&mut this.input, this.passthrough_bytes, output);
                return Poll::Ready(Ok(()));
            }
            this.input.reserve(READ_BYTES);
            if ready!(pin!(this.reader.read_buf(&mut this.input)).poll(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

fn move_bytes(source: &mut BytesMut, max_bytes: usize, output: &mut ReadBuf<'_>) -> usize {
    let byte_count = source.len().min(max_bytes).min(output.remaining());
    output.put_slice(&source[..byte_count]);
    source.advance(byte_count);
    byte_count
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn build_message(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
    }

    #[tokio::test]
    async fn only_large_rows_are_split_for_any_read_size() {
        let row = Vec::from_iter((0..2 * FRAGMENT_BYTES + 1).map(|index| index as u8 | 1));
        let unsplit = [build_message(b'd', b"1\n"), build_message(b'D', &row)].concat();
        let input = [unsplit.clone(), build_message(b'd', &row)].concat().repeat(2);
        let announcement = [&[0][..], &(row.len() as u32).to_be_bytes()].concat();
        assert_eq!(parse_row_size(&announcement), Some(row.len()));
        let fragments = row.chunks(FRAGMENT_BYTES).flat_map(|fragment| build_message(b'd', fragment));
        let expected = [unsplit, build_message(b'd', &announcement), fragments.collect()].concat().repeat(2);
        for read_bytes in [3, 1000, 1 << 20] {
            let ((reader, mut writer), input) = (tokio::io::duplex(read_bytes), input.clone());
            tokio::spawn(async move { writer.write_all(&input).await });
            let mut output = Vec::new();
            CopySplitter::new(reader).read_to_end(&mut output).await.unwrap();
            assert!(output == expected, "read_bytes = {read_bytes}");
        }
    }
}
