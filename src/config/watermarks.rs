//! The `[watermarks]` section.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::values::build_expected_error;

const HOUR: Duration = Duration::from_hours(1);
const DEFAULT_RETENTION: Duration = Duration::from_hours(24);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// Ten years, so that its milliseconds fit Kafka's `retention.ms`.
const MAX_RETENTION: Duration = Duration::from_hours(24 * 3650);

/// Records in `<name>.watermarks`, each of which marks one consistent state of the database in all topics.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WatermarksConfig {
    /// The time between two watermarks, from "100ms" to "1h".
    #[serde(deserialize_with = "deserialize_interval")]
    #[schemars(with = "String")]
    pub interval: Duration,
    /// The retention with which the topic is created, at least "1h". The default is "24h".
    #[serde(default, deserialize_with = "deserialize_retention")]
    #[schemars(with = "Option<String>")]
    retention: Option<Duration>,
}

impl WatermarksConfig {
    pub fn get_retention(&self) -> Duration {
        self.retention.unwrap_or(DEFAULT_RETENTION)
    }
}

/// A number without quotes has no unit, and gets the same message as any other invalid value.
fn read_duration<'de>(deserializer: impl Deserializer<'de>) -> Option<Duration> {
    humantime::parse_duration(&String::deserialize(deserializer).ok()?).ok()
}

fn deserialize_interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let interval = read_duration(deserializer).filter(|interval| (MIN_INTERVAL..=HOUR).contains(interval));
    interval.ok_or_else(|| build_expected_error(r#"a duration from "100ms" to "1h", such as "1s""#))
}

fn deserialize_retention<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let retention = read_duration(deserializer).filter(|retention| (HOUR..=MAX_RETENTION).contains(retention));
    retention.map(Some).ok_or_else(|| build_expected_error(r#"a duration from "1h" to "3650d", such as "7d""#))
}
