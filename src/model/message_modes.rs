//! The values of the `[messages]` settings. The doc comments become the descriptions in `schemas/config.json`.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! declare_modes {
    ($($declaration:item)+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        $declaration
    )+};
}

declare_modes! {
    pub enum MessageFormat {
        /// Debezium's envelope, with `before`, `after` and `source`.
        Envelope,
        /// The row's fields, followed by metadata fields such as `__op`, `__deleted` and `__position`.
        Flat,
    }

    pub enum TimestampMode {
        /// Microseconds, which is PostgreSQL's precision.
        Micros,
        /// Rounded down to milliseconds. The exact text of a more precise value is in `unfit`.
        Millis,
        /// PostgreSQL's text representation, in UTC.
        Text,
    }

    pub enum MessageEncoding {
        /// Avro, with the id of its schema in a registry.
        Avro,
        /// JSON, as Kafka Connect's JsonConverter writes it.
        Json,
        /// Plain text, as Kafka Connect's StringConverter writes it.
        String,
    }

    pub enum MessageDialect {
        /// pgsluice's own fields and types.
        Pgsluice,
        /// Debezium's fields, schema names and types. What pgsluice adds is in headers.
        Debezium,
    }

    pub enum DeleteRecord {
        /// The old row, marked as deleted.
        Row,
        /// A null value that has the row's schema.
        Null,
        /// No record, other than the tombstone.
        None,
    }

    pub enum DecimalMode {
        /// The unscaled value as bytes, which JSON has in base64.
        Precise,
        /// Like "precise", but a number in JSON.
        Number,
        /// Decimal text.
        String,
        /// The nearest double.
        Double,
    }

    pub enum TimePrecisionMode {
        /// Milliseconds for a column with a precision of up to 3, and otherwise microseconds.
        Adaptive,
        /// Like "adaptive", but `time` is always in microseconds.
        AdaptiveTimeMicroseconds,
        /// Always microseconds.
        Microseconds,
        /// Always nanoseconds.
        Nanoseconds,
        /// ISO 8601 text.
        Isostring,
        /// Kafka Connect's own types, in milliseconds.
        Connect,
        /// A struct of calendar fields.
        Structured,
    }

    pub enum IntervalMode {
        /// Microseconds, with 30.4375 days to a month.
        Numeric,
        /// ISO 8601 text.
        String,
    }

    pub enum BinaryMode {
        /// Bytes, which JSON has in base64.
        Bytes,
        /// Base64 text.
        Base64,
        /// Base64 text in the URL-safe alphabet.
        Base64UrlSafe,
        /// Hexadecimal text.
        Hex,
    }

    pub enum HstoreMode {
        /// A string that holds a JSON object.
        Json,
        /// A map.
        Map,
    }

    pub enum NameAdjustment {
        /// Names are unchanged.
        None,
        /// A character that Avro does not allow becomes `_`.
        Avro,
        /// A character that Avro does not allow, and `_`, becomes `_u` and its code.
        AvroUnicode,
    }

    pub enum AvroConverter {
        /// Confluent's AvroConverter.
        Confluent,
        /// Apicurio's AvroConverter up to version 3.0.
        Apicurio2,
        /// Apicurio's AvroConverter from version 3.1.
        Apicurio3,
    }

    pub enum AvroFraming {
        /// A zero byte and a 4-byte id before the body, as Confluent and Apicurio 3 write it.
        Prefix,
        /// A zero byte and an 8-byte id before the body, as Apicurio 2 writes it with headers disabled.
        LongPrefix,
        /// The headers `apicurio.key.globalId` and `apicurio.value.globalId`, as Apicurio 2 writes them.
        GlobalIdHeader,
        /// The headers `apicurio.key.contentId` and `apicurio.value.contentId`.
        ContentIdHeader,
    }
}

/// A major and a minor version, such as "3.7".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(into = "String")]
#[schemars(with = "String")]
pub struct DebeziumVersion(pub u8, pub u8);

impl FromStr for DebeziumVersion {
    /// Describes the expected value.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let version =
            text.split_once('.').and_then(|(major, minor)| Some(Self(major.parse().ok()?, minor.parse().ok()?)));
        version
            .filter(|version| matches!(version, Self(1, 9) | Self(2, 0..=7) | Self(3, 0..=8)))
            .ok_or(r#"a major and a minor version from "1.9" to "3.8", in quotes"#)
    }
}

impl fmt::Display for DebeziumVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl From<DebeziumVersion> for String {
    fn from(version: DebeziumVersion) -> Self {
        version.to_string()
    }
}
