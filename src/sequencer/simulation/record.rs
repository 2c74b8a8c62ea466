//! Decodes the simulated tables' keys and envelopes. It shares no code with the encoder or the production decoder.

use serde_json::Value as JsonValue;

use super::schema::{INTEGER_COLUMNS, SimulatedSchema};
use super::server::SimulatedRow;

/// Represents a null in an integer column, which is a missing value or a column that a delete omits.
pub const NULL_INTEGER: u64 = u64::MAX;
const HEADER_BYTES: usize = 5;

/// A row as a consumer sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerRow {
    pub integers: SimulatedRow,
    id_column: String,
    /// The name and value of each text column that is not null.
    texts: Vec<(String, String)>,
}

impl ConsumerRow {
    pub fn from_table_row(row: SimulatedRow, schema: &SimulatedSchema) -> Self {
        let text_columns = schema.columns[INTEGER_COLUMNS.len()..].iter();
        let texts = text_columns.filter_map(|column| Some((column.name.into(), column.format_published_value(&row)?)));
        Self { integers: row, id_column: schema.columns[0].name.into(), texts: texts.collect() }
    }
}

#[derive(Debug)]
pub struct SimulatedRecord {
    pub partition: i32,
    pub key: Option<Vec<u8>>,
    pub op: u8,
    /// Its `source.cause` is `change`.
    pub is_streamed: bool,
    /// A differential repair sent it.
    pub is_from_repair: bool,
    pub before: Option<ConsumerRow>,
    pub after: Option<ConsumerRow>,
    pub lsn: u64,
    pub position: i64,
}

impl SimulatedRecord {
    /// `column_names` are those of the value's schema.
    pub fn from_envelope(partition: i32, key: Option<&[u8]>, value: &[u8], column_names: &[String]) -> Self {
        let mut reader = MinimalAvroReader(&value[HEADER_BYTES..]);
        let [before, after] = [(); 2].map(|()| reader.read_nullable(|reader| reader.read_row(column_names)));
        let (is_streamed, lsn, position) = reader.read_source();
        let op = reader.read_string().as_bytes()[0];
        Self {
            partition,
            key: key.map(Vec::from),
            op,
            is_streamed,
            is_from_repair: false,
            before,
            after,
            lsn,
            position,
        }
    }

    pub fn has_missing_value(&self) -> bool {
        self.after.as_ref().is_some_and(|row| row.integers.toast_version == NULL_INTEGER)
    }

    /// The version of the write that it reflects. None for a sweep's delete.
    pub fn get_version(&self) -> Option<u64> {
        self.after.as_ref().map(|row| row.integers.version).or(self.is_streamed.then_some(self.lsn))
    }
}

pub fn parse_schema_id(framed: &[u8]) -> u32 {
    u32::from_be_bytes(framed[1..HEADER_BYTES].try_into().unwrap())
}

/// The columns of a key or of an envelope's row.
pub fn parse_column_names(schema: &str) -> Vec<String> {
    let schema: JsonValue = serde_json::from_str(schema).unwrap();
    let fields = schema.pointer("/fields/0/type/1/fields").unwrap_or(&schema["fields"]).as_array().unwrap();
    fields.iter().map(|field| field["pg.name"].as_str().or(field["name"].as_str()).unwrap().into()).collect()
}

pub fn decode_key_values(key: &[u8]) -> Vec<u64> {
    let mut reader = MinimalAvroReader(&key[HEADER_BYTES..]);
    std::iter::from_fn(|| (!reader.0.is_empty()).then(|| reader.read_long())).collect()
}

/// Returns the version in the message's content, and its position.
pub fn decode_outbox_message(value: &[u8]) -> (u64, i64) {
    let mut reader = MinimalAvroReader(&value[HEADER_BYTES..]);
    let (_prefix, content) = (reader.read_string(), reader.read_string());
    (content.parse().unwrap(), reader.read_source().2)
}

struct MinimalAvroReader<'a>(&'a [u8]);

impl<'a> MinimalAvroReader<'a> {
    /// No simulated number is negative.
    fn read_long(&mut self) -> u64 {
        let length = self.0.iter().position(|&byte| byte < 0x80).unwrap() + 1;
        self.0.split_off(..length).unwrap().iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)) >> 1
    }

    fn read_string(&mut self) -> &'a str {
        let length = self.read_long() as usize;
        str::from_utf8(self.0.split_off(..length).unwrap()).unwrap()
    }

    fn read_nullable<T>(&mut self, read_value: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.read_long() == 1).then(|| read_value(self))
    }

    fn read_row(&mut self, column_names: &[String]) -> ConsumerRow {
        let [id, version, group, large, tenant] =
            INTEGER_COLUMNS.map(|_| self.read_nullable(Self::read_long).unwrap_or(NULL_INTEGER));
        let text_columns = column_names[INTEGER_COLUMNS.len()..].iter();
        let texts = text_columns.filter_map(|name| Some((name.clone(), self.read_nullable(Self::read_string)?.into())));
        let integers = SimulatedRow { id, version, group, toast_version: large, tenant };
        ConsumerRow { integers, id_column: column_names[0].clone(), texts: texts.collect() }
    }

    /// Returns whether the cause is `change`, the LSN and the position.
    fn read_source(&mut self) -> (bool, u64, i64) {
        let _names = [(); 6].map(|()| self.read_string());
        let _times = (self.read_long(), [(); 2].map(|()| self.read_nullable(Self::read_long)));
        let _snapshot_and_sequence = [(); 2].map(|()| self.read_nullable(Self::read_string));
        let _xid_and_xmin = [(); 2].map(|()| self.read_nullable(Self::read_long));
        let (cause, _origin) = (self.read_string(), self.read_nullable(Self::read_string));
        (cause == "change", self.read_nullable(Self::read_long).unwrap(), self.read_long() as i64)
    }
}
