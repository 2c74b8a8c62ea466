//! Reserves positions in the checkpoint before a record has them.

use crate::model::tail::TailBounds;

/// A position is also a time in microseconds, so a session that writes little must not move the next one's far ahead.
const MIN_RANGE_LENGTH: i64 = 1 << 16;
const MAX_RANGE_LENGTH: i64 = 1 << 24;
const MAX_FORMER_RANGE_COUNT: usize = 4;

pub struct PositionReservation {
    reserved_position: i64,
    /// That of the next reservation. Each delays the stream, so it doubles.
    range_length: i64,
    former_ranges: Vec<(i64, i64)>,
    /// The session writes no further record.
    pub is_released: bool,
}

impl PositionReservation {
    /// `stored` is None after a clean stop.
    pub fn new(stored: Option<&TailBounds>) -> Self {
        let mut former_ranges = stored.map(|bounds| bounds.former_ranges.clone()).unwrap_or_default();
        if let Some(bounds) = stored.filter(|bounds| bounds.start_position < bounds.reserved_position) {
            former_ranges.retain(|&(start_position, _)| start_position != bounds.start_position);
            former_ranges.push((bounds.start_position, bounds.reserved_position));
            former_ranges.drain(..former_ranges.len().saturating_sub(MAX_FORMER_RANGE_COUNT));
        }
        let reserved_position = stored.map_or(0, |bounds| bounds.reserved_position);
        Self { reserved_position, range_length: MIN_RANGE_LENGTH, former_ranges, is_released: false }
    }

    /// Returns true if the reservation was extended, and so must be stored before the records below `next_position`.
    pub fn reserve_positions(&mut self, next_position: i64) -> bool {
        let is_extended = next_position > self.reserved_position;
        if is_extended {
            self.reserved_position = next_position + self.range_length;
            self.range_length = MAX_RANGE_LENGTH.min(2 * self.range_length);
        }
        is_extended
    }

    pub fn build_bounds(&self, start_position: i64) -> TailBounds {
        let (reserved_position, former_ranges) = (self.reserved_position, self.former_ranges.clone());
        TailBounds { start_position, reserved_position, former_ranges }
    }
}
