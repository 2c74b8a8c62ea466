//! Splits the text that `COPY ... TO STDOUT` writes into cells, in place.
//!
//! The server escapes every tab, newline and backslash inside a value, so an unescaped tab or newline is a delimiter.

use std::mem;

use memchr::{memchr, memchr3};

use super::byte_reader::build_malformed_error;
use crate::error::Result;
use crate::model::row::Cell;

/// Removes the next line from `rest`, and replaces the contents of `cells` with its values. Returns false if `rest` is
/// empty.
///
/// A row of no columns is written like a row of one empty string, and is read as that.
pub fn split_row<'a>(rest: &mut &'a mut [u8], cells: &mut Vec<Cell<'a>>) -> Result<bool> {
    cells.clear();
    if rest.is_empty() {
        return Ok(false);
    }
    loop {
        let (cell, delimiter) = take_cell(rest).ok_or_else(|| build_malformed_error("COPY row"))?;
        cells.push(cell);
        if delimiter == b'\n' {
            return Ok(true);
        }
    }
}

fn take_cell<'a>(rest: &mut &'a mut [u8]) -> Option<(Cell<'a>, u8)> {
    let special_index = memchr3(b'\t', b'\n', b'\\', rest)?;
    let is_escaped = rest[special_index] == b'\\';
    let end =
        if is_escaped { special_index + memchr::memchr2(b'\t', b'\n', &rest[special_index..])? } else { special_index };
    let (text, remainder) = mem::take(rest).split_at_mut(end);
    let (delimiter, remainder) = remainder.split_first_mut()?;
    *rest = remainder;
    let cell = match text {
        _ if !is_escaped => Cell::Text(text),
        [b'\\', b'N'] => Cell::Null,
        _ => Cell::Text(unescape_text(text)?),
    };
    Some((cell, *delimiter))
}

/// Appends `text` to `output` as one cell.
pub fn write_escaped(text: &[u8], output: &mut Vec<u8>) {
    for &byte in text {
        match byte {
            b'\\' => output.extend_from_slice(br"\\"),
            b'\n' => output.extend_from_slice(br"\n"),
            b'\t' => output.extend_from_slice(br"\t"),
            _ => output.push(byte),
        }
    }
}

/// Works in place. None for an escape sequence that the server does not write.
pub fn unescape_text(text: &mut [u8]) -> Option<&[u8]> {
    let (mut read_offset, mut write_offset) = (0, 0);
    while let Some(literal_length) = memchr(b'\\', &text[read_offset..]) {
        text.copy_within(read_offset..read_offset + literal_length, write_offset);
        text[write_offset + literal_length] = match text.get(read_offset + literal_length + 1)? {
            b'\\' => b'\\',
            b'n' => b'\n',
            b't' => b'\t',
            b'r' => b'\r',
            b'b' => 0x08,
            b'v' => 0x0b,
            b'f' => 0x0c,
            _ => return None,
        };
        read_offset += literal_length + 2;
        write_offset += literal_length + 1;
    }
    text.copy_within(read_offset.., write_offset);
    Some(&text[..write_offset + text.len() - read_offset])
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: &[u8] = b"1\t\\N\t\t\\\\N\na\\tb\\nc\\\\\t\\r\\b\\v\\fz\n";

    #[test]
    fn nulls_empty_strings_and_escapes_are_distinguished() {
        let mut buffer = ROWS.to_vec();
        let (mut rest, mut cells) = (&mut buffer[..], Vec::new());
        assert_eq!(split_row(&mut rest, &mut cells), Ok(true));
        assert_eq!(cells, [Cell::Text(b"1"), Cell::Null, Cell::Text(b""), Cell::Text(b"\\N")]);
        assert_eq!(split_row(&mut rest, &mut cells), Ok(true));
        assert_eq!(cells, [Cell::Text(b"a\tb\nc\\"), Cell::Text(b"\r\x08\x0b\x0cz")]);
        assert_eq!(split_row(&mut rest, &mut cells), Ok(false));
    }
}
