//! Reads the replication stream, and throttles its reads during a backlog to raise the throughput.
//!
//! The server makes one small write per message. If each is read at once, the walsender runs the network stack for
//! every one, which halves the catch-up rate. So during a backlog, reads are spaced out and the receive window is kept
//! small: once it closes, the kernel coalesces the server's writes. Until then, a low watermark keeps each write from
//! waking this thread.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use crate::error::Result;
use crate::postgres::FrameReader;

/// A slower server needs a longer pause to close the window, and a faster one would fill its send buffer meanwhile.
const MIN_READ_PAUSE: Duration = Duration::from_millis(12);
const MAX_READ_PAUSE: Duration = Duration::from_millis(48);
const TARGET_BYTES_PER_PAUSE: usize = 4 * RECEIVE_BUFFER_BYTES;
/// The kernel doubles it. With less, loopback's segments of 64 kB stall on delayed acknowledgements.
const RECEIVE_BUFFER_BYTES: usize = 128 << 10;
/// A window limits the rate to its size per round trip, so for a more distant server the kernel chooses it.
const MAX_THROTTLED_ROUND_TRIP: Duration = Duration::from_micros(1500);

pub struct FrameReceiver {
    reader: FrameReader,
    /// `None` for a distant server.
    drain_detector: Option<DrainDetector>,
    has_low_watermark: bool,
    /// The frames that the sequencer has not consumed.
    pub unread_frames: Bytes,
    /// A read of the stream has returned an error.
    pub has_failed: bool,
}

/// Detects that all data queued during a pause has arrived. It arrives at one window per round trip, in reads of any
/// size, so only a sample of two round trips with less than that proves it.
struct DrainDetector {
    sample_duration: Duration,
    sample_start: Instant,
    sample_bytes: usize,
    is_drained: bool,
    /// The duration of the next pause, and the bytes that were read since the last.
    pause: Duration,
    bytes_since_pause: usize,
}

impl FrameReceiver {
    pub fn new(reader: FrameReader) -> Self {
        let round_trip = reader.get_round_trip();
        let drain_detector = (round_trip < MAX_THROTTLED_ROUND_TRIP).then(|| {
            reader.set_receive_buffer(RECEIVE_BUFFER_BYTES);
            DrainDetector::new(2 * round_trip)
        });
        Self { reader, drain_detector, has_low_watermark: false, unread_frames: Bytes::new(), has_failed: false }
    }

    /// Replaces `unread_frames`. Cancel-safe.
    pub async fn receive_frames(&mut self, has_backlog: bool) -> Result<()> {
        self.unread_frames = Bytes::new();
        if let Some(detector) = self.drain_detector.as_mut().filter(|detector| has_backlog && detector.is_drained) {
            if !std::mem::replace(&mut self.has_low_watermark, true) {
                self.reader.set_low_watermark(RECEIVE_BUFFER_BYTES);
            }
            sleep_until(detector.sample_start + detector.pause).await;
            detector.finish_pause(Instant::now());
        }
        if std::mem::take(&mut self.has_low_watermark) {
            self.reader.set_low_watermark(1);
        }
        self.unread_frames = self.reader.read_batch().await.inspect_err(|_| self.has_failed = true)?;
        if let Some(detector) = &mut self.drain_detector {
            detector.record_read(self.unread_frames.len(), has_backlog, Instant::now());
        }
        Ok(())
    }
}

impl DrainDetector {
    fn new(sample_duration: Duration) -> Self {
        let (sample_start, pause) = (Instant::now(), MIN_READ_PAUSE);
        Self {
            sample_duration,
            sample_start,
            sample_bytes: 0,
            is_drained: false,
            pause,
            bytes_since_pause: TARGET_BYTES_PER_PAUSE,
        }
    }

    fn finish_pause(&mut self, now: Instant) {
        let ratio = TARGET_BYTES_PER_PAUSE as f64 / std::mem::take(&mut self.bytes_since_pause).max(1) as f64;
        self.pause = self.pause.mul_f64(ratio.clamp(0.8, 1.25)).clamp(MIN_READ_PAUSE, MAX_READ_PAUSE);
        (self.sample_start, self.is_drained) = (now, false);
    }

    fn record_read(&mut self, byte_count: usize, has_backlog: bool, now: Instant) {
        if !has_backlog {
            self.pause = MIN_READ_PAUSE;
        }
        self.bytes_since_pause = self.bytes_since_pause.saturating_add(byte_count);
        self.sample_bytes += byte_count;
        self.is_drained = false;
        if now >= self.sample_start + self.sample_duration {
            self.is_drained = self.sample_bytes < RECEIVE_BUFFER_BYTES / 2;
            (self.sample_start, self.sample_bytes) = (now, 0);
        }
    }
}
