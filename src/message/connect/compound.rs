//! Writes structs, arrays and maps to a [`ValueSink`], in the order of calls that it expects.

use std::marker::PhantomData;

use super::schema::{ConnectField, ConnectSchema, ConnectType};
use super::sink::{CollectionKind, ValueSink};

/// Writes a struct's fields, in the order of its schema.
pub struct StructWriter<'a, S> {
    remaining_fields: &'a [ConnectField],
    body_start: usize,
    out: &'a mut Vec<u8>,
    sink: PhantomData<S>,
}

impl<'a, S: ValueSink> StructWriter<'a, S> {
    #[inline]
    pub fn new(schema: &'a ConnectSchema, out: &'a mut Vec<u8>) -> Self {
        S::begin_struct(out);
        Self { remaining_fields: schema.get_fields(), body_start: out.len(), out, sink: PhantomData }
    }

    #[inline]
    pub fn has_remaining_fields(&self) -> bool {
        !self.remaining_fields.is_empty()
    }

    /// Writes the next field, if there is one. `write_value` returns false, and appends nothing, for a null.
    #[inline]
    pub fn write_nullable(&mut self, write_value: impl FnOnce(&ConnectField, &mut Vec<u8>) -> bool) {
        let (Some(field), start) = (self.remaining_fields.split_off_first(), self.out.len()) else { return };
        S::begin_field(field, start == self.body_start, self.out);
        if write_value(field, self.out) {
            return;
        }
        if S::OMITS_NULL_FIELDS { self.out.truncate(start) } else { S::write_null(&field.schema, self.out) }
    }

    pub fn write_value(&mut self, write_value: impl FnOnce(&ConnectSchema, &mut Vec<u8>)) {
        self.write_nullable(|field, out| {
            S::begin_value(&field.schema, out);
            write_value(&field.schema, out);
            true
        });
    }

    pub fn write_null(&mut self) {
        self.write_nullable(|_, _| false);
    }

    pub fn write_integer(&mut self, value: i64) {
        self.write_value(|_, out| S::write_integer(value, out));
    }

    pub fn write_double(&mut self, value: f64) {
        self.write_value(|_, out| S::write_double(value, out));
    }

    pub fn write_string(&mut self, text: &str) {
        self.write_value(|_, out| S::write_string(text.as_bytes(), out));
    }

    /// Writes null for each remaining field.
    #[inline]
    pub fn end_struct(mut self) {
        while self.has_remaining_fields() {
            self.write_null();
        }
        S::end_struct(self.out);
    }
}

/// Writes an array's items or a map's entries.
pub struct CollectionWriter<'a, S> {
    kind: CollectionKind,
    /// Of the keys, and of the items or values.
    schemas: [&'a ConnectSchema; 2],
    start: usize,
    item_count: usize,
    sink: PhantomData<S>,
}

impl<'a, S: ValueSink> CollectionWriter<'a, S> {
    /// `schema` must be that of an array or a map.
    pub fn new(schema: &'a ConnectSchema, out: &mut Vec<u8>) -> Self {
        let (kind, schemas) = match &schema.kind {
            ConnectType::Array(items) => (CollectionKind::Array, [&**items; 2]),
            ConnectType::Map(entry) if entry[0].kind == ConnectType::String => {
                (CollectionKind::StringMap, entry.each_ref())
            }
            ConnectType::Map(entry) => (CollectionKind::PairMap, entry.each_ref()),
            other => unreachable!("a collection has the schema type {other:?}"),
        };
        let start = out.len();
        S::begin_collection(kind, out);
        Self { kind, schemas, start, item_count: 0, sink: PhantomData }
    }

    pub fn get_item_schema(&self) -> &'a ConnectSchema {
        self.schemas[1]
    }

    /// Writes an array's item, which is null if `write_value` is None.
    pub fn write_item<T>(
        &mut self,
        out: &mut Vec<u8>,
        write_value: Option<impl FnOnce(&mut Vec<u8>) -> T>,
    ) -> Option<T> {
        S::begin_item(self.kind, self.item_count == 0, out);
        self.finish_item(out, write_value)
    }

    /// Writes a map's entry, whose value is null if `write_value` is None.
    pub fn write_entry(
        &mut self,
        out: &mut Vec<u8>,
        write_key: impl FnOnce(&mut Vec<u8>),
        write_value: Option<impl FnOnce(&mut Vec<u8>)>,
    ) {
        S::begin_item(self.kind, self.item_count == 0, out);
        S::begin_value(self.schemas[0], out);
        write_key(out);
        S::begin_map_value(self.kind, out);
        self.finish_item(out, write_value);
    }

    pub fn write_string_entry(&mut self, key: &[u8], value: Option<&[u8]>, out: &mut Vec<u8>) {
        let write_value = value.map(|text| |out: &mut Vec<u8>| S::write_string(text, out));
        self.write_entry(out, |out| S::write_string(key, out), write_value);
    }

    fn finish_item<T>(&mut self, out: &mut Vec<u8>, write_value: Option<impl FnOnce(&mut Vec<u8>) -> T>) -> Option<T> {
        if write_value.is_some() {
            S::begin_value(self.schemas[1], out)
        } else {
            S::write_null(self.schemas[1], out)
        }
        let result = write_value.map(|write_value| write_value(out));
        S::end_item(self.kind, out);
        self.item_count += 1;
        result
    }

    /// Returns the number of items.
    pub fn end_collection(self, out: &mut Vec<u8>) -> usize {
        S::end_collection(self.kind, self.start, self.item_count, out);
        self.item_count
    }
}
