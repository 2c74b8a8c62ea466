//! A repair's progress, as `status`, `wait`, the status page and the metrics show it.

use super::definition::TableDefinition;
use super::repair::RepairCounters;
use super::table_phase::TablePhase;
use super::table_progress::TableProgress;

#[derive(Clone, Debug, PartialEq)]
pub struct RepairStatus {
    pub cause: String,
    pub step: RepairStep,
    /// Of `step`, from 0 to 1.
    pub fraction: f64,
    pub compared_row_count: u64,
    pub sent_row_count: u64,
    pub deleted_key_count: u64,
    /// Until the end of `step`, at its average rate so far. None while that is unknown.
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepairStep {
    Waiting,
    Comparing,
    Sending,
    Sweeping,
}

impl RepairStep {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Comparing => "comparing",
            Self::Sending => "sending",
            Self::Sweeping => "sweeping",
        }
    }
}

impl RepairStatus {
    /// None unless the table is being repaired or waits to be. `now` is in Unix microseconds.
    pub fn from_progress(definition: &TableDefinition, progress: &TableProgress, now: i64) -> Option<Self> {
        if let Some(resync) = progress.get_running_row_resync() {
            let fraction = resync.cursor.estimate_fraction(definition).clamp(0.0, 1.0);
            return Some(Self {
                cause: "a resync of matching rows was requested".into(),
                step: if resync.started_at.is_some() { RepairStep::Sending } else { RepairStep::Waiting },
                fraction,
                compared_row_count: 0,
                sent_row_count: resync.cursor.row_count,
                deleted_key_count: 0,
                seconds_left: resync
                    .started_at
                    .and_then(|started_at| estimate_seconds_left(fraction, now - started_at)),
            });
        }
        let repair = progress.repair.as_ref()?;
        let RepairCounters { started_at, compared_row_count, sent_row_count, deleted_key_count, .. } = repair.counters;
        let (step, fraction, step_started_at) = match (&progress.phase, repair.counters.differing_row_count) {
            (TablePhase::Streaming, _) => return None,
            (TablePhase::Pending, _) => (RepairStep::Waiting, 0.0, None),
            (TablePhase::Sweeping { .. }, _) => (RepairStep::Sweeping, 0.0, None),
            (TablePhase::Loading { cursor, .. }, _) if repair.get_comparison_scope().is_none() => {
                (RepairStep::Sending, cursor.estimate_fraction(definition), started_at)
            }
            (_, None) if started_at.is_none() => (RepairStep::Waiting, 0.0, None),
            (_, None) => (RepairStep::Comparing, f64::from(repair.counters.compared_permille) / 1000.0, started_at),
            (_, Some(differing_row_count)) => {
                let fraction = (sent_row_count + deleted_key_count) as f64 / differing_row_count.max(1) as f64;
                (RepairStep::Sending, fraction, repair.counters.sending_started_at)
            }
        };
        let fraction = fraction.clamp(0.0, 1.0);
        let seconds_left = step_started_at.and_then(|started_at| estimate_seconds_left(fraction, now - started_at));
        let cause = repair.cause.clone();
        Some(Self { cause, step, fraction, compared_row_count, sent_row_count, deleted_key_count, seconds_left })
    }

    pub fn get_percent(&self) -> u8 {
        (self.fraction * 100.0) as u8
    }
}

fn estimate_seconds_left(fraction: f64, elapsed_micros: i64) -> Option<u64> {
    (fraction > 0.0 && elapsed_micros > 0).then(|| (elapsed_micros as f64 / 1e6 * (1.0 / fraction - 1.0)).ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_is_unknown_without_progress_or_with_a_clock_that_is_behind() {
        assert_eq!(estimate_seconds_left(0.25, 10_000_000), Some(30));
        assert_eq!(estimate_seconds_left(1.0, 10_000_000), Some(0));
        assert_eq!(estimate_seconds_left(0.0, 10_000_000), None);
        assert_eq!(estimate_seconds_left(0.5, -1), None);
    }
}
