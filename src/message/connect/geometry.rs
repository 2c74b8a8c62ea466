//! Writes PostgreSQL's geometric types as Debezium's structs, with little-endian well-known binary (WKB).

use super::compound::{CollectionWriter, StructWriter};
use super::conversion::ShapeType;
use super::schema::ConnectSchema;
use super::sink::ValueSink;
use crate::message::text::scalar::parse_float;

const WKB_POINT: u32 = 1;
const WKB_LINE_STRING: u32 = 2;
const WKB_POLYGON: u32 = 3;

pub fn write_shape<S: ValueSink>(
    shape_type: ShapeType,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Option<()> {
    let tokens = text.split(|byte| b"()[]<>{},".contains(byte)).filter(|token| !token.is_empty());
    let numbers: Vec<f64> = tokens.map(parse_float).collect::<Option<_>>()?;
    let mut fields = StructWriter::<S>::new(schema, out);
    match (shape_type, &numbers[..]) {
        (ShapeType::Point, &[x, y]) => write_point(x, y, &mut fields),
        (ShapeType::Line, &[_, _, _]) => numbers.iter().for_each(|&number| fields.write_double(number)),
        (ShapeType::Circle, &[x, y, radius]) => {
            fields.write_value(|schema, out| {
                let mut center = StructWriter::<S>::new(schema, out);
                write_point(x, y, &mut center);
                center.end_struct();
            });
            fields.write_double(radius);
        }
        (ShapeType::Segment, &[_, _, _, _]) => {
            write_geometry(WKB_LINE_STRING, &numbers, &[("type", "lseg")], &mut fields)
        }
        (ShapeType::Box, &[x1, y1, x2, y2]) => {
            write_geometry(WKB_POLYGON, &[x1, y1, x1, y2, x2, y2, x2, y1, x1, y1], &[("type", "box")], &mut fields);
        }
        (ShapeType::Path, _) => {
            let is_closed = if text.starts_with(b"[") { "false" } else { "true" };
            write_geometry(WKB_LINE_STRING, &numbers, &[("type", "path"), ("closed", is_closed)], &mut fields);
        }
        (ShapeType::Polygon, &[x, y, ..]) => {
            let closing_point = if numbers.ends_with(&[x, y]) { &[][..] } else { &[x, y] };
            write_geometry(WKB_POLYGON, &[&numbers, closing_point].concat(), &[("type", "polygon")], &mut fields);
        }
        _ => return None,
    }
    fields.end_struct();
    Some(())
}

fn write_point<S: ValueSink>(x: f64, y: f64, fields: &mut StructWriter<S>) {
    fields.write_double(x);
    fields.write_double(y);
    write_wkb(&[WKB_POINT], &[x, y], fields);
}

fn write_geometry<S: ValueSink>(
    wkb_type: u32,
    coordinates: &[f64],
    extensions: &[(&str, &str)],
    fields: &mut StructWriter<S>,
) {
    let (ring_count, point_count) = (1, coordinates.len() as u32 / 2);
    let header =
        if wkb_type == WKB_POLYGON { &[wkb_type, ring_count, point_count][..] } else { &[wkb_type, point_count] };
    write_wkb(header, coordinates, fields);
    fields.write_null(); // srid
    fields.write_value(|schema, out| {
        let mut entries = CollectionWriter::<S>::new(schema, out);
        extensions
            .iter()
            .for_each(|(key, value)| entries.write_string_entry(key.as_bytes(), Some(value.as_bytes()), out));
        entries.end_collection(out);
    });
}

fn write_wkb<S: ValueSink>(header: &[u32], coordinates: &[f64], fields: &mut StructWriter<S>) {
    const LITTLE_ENDIAN: u8 = 1;
    fields.write_value(|_, out| {
        S::write_bytes_with(out, |out| {
            out.push(LITTLE_ENDIAN);
            out.extend(header.iter().flat_map(|word| word.to_le_bytes()));
            out.extend(coordinates.iter().flat_map(|coordinate| coordinate.to_le_bytes()));
        });
    });
}
