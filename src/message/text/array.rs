//! Array literals, such as `{a,"b c",NULL}`. Only an array with one dimension and the lower bound 1 is accepted.

use memchr::memchr2;

pub enum ArrayElement<'a> {
    Null,
    /// Without its quotes, if it had any.
    Plain(&'a [u8]),
    /// Without its quotes, and with backslashes that [`unescape_element`] removes.
    Escaped(&'a [u8]),
}

/// Calls `visit` for each element, and returns their count. None if `text` is not accepted, or `visit` returns None.
#[inline]
pub fn parse_array<'a>(
    text: &'a [u8],
    delimiter: u8,
    mut visit: impl FnMut(ArrayElement<'a>) -> Option<()>,
) -> Option<usize> {
    // Other bounds are printed before the brace, as `[0:1]=`.
    let mut rest = text.strip_prefix(b"{")?.strip_suffix(b"}")?;
    let mut count = 0;
    while !rest.is_empty() {
        if count > 0 {
            rest = rest.strip_prefix(&[delimiter])?;
        }
        visit(take_element(&mut rest, delimiter)?)?;
        count += 1;
    }
    Some(count)
}

pub fn take_element<'a>(text: &mut &'a [u8], delimiter: u8) -> Option<ArrayElement<'a>> {
    let Some(quoted) = text.strip_prefix(b"\"") else {
        // Stopping at a brace makes a second dimension an empty element.
        return match text.split_off(..memchr2(delimiter, b'{', text).unwrap_or(text.len()))? {
            b"" => None,
            b"NULL" => Some(ArrayElement::Null),
            element => Some(ArrayElement::Plain(element)),
        };
    };
    let (mut end, mut has_escapes) = (memchr2(b'"', b'\\', quoted)?, false);
    while quoted[end] == b'\\' {
        (end, has_escapes) = (end + 2 + memchr2(b'"', b'\\', quoted.get(end + 2..)?)?, true);
    }
    *text = &quoted[end + 1..];
    Some(if has_escapes { ArrayElement::Escaped(&quoted[..end]) } else { ArrayElement::Plain(&quoted[..end]) })
}

pub fn unescape_element(mut escaped: &[u8], out: &mut Vec<u8>) {
    while let Some(index) = memchr::memchr(b'\\', escaped) {
        out.extend_from_slice(&escaped[..index]);
        out.push(escaped[index + 1]);
        escaped = &escaped[index + 2..];
    }
    out.extend_from_slice(escaped);
}

/// As PostgreSQL prints an array whose delimiter is the comma.
pub fn format_array(elements: impl Iterator<Item = Option<String>>) -> String {
    let special_characters = ['{', '}', ',', '"', '\\', ' ', '\t', '\n', '\r', '\x0b', '\x0c'];
    let literals = elements.map(|element| match element {
        None => "NULL".to_owned(),
        Some(text) if text.is_empty() || text.eq_ignore_ascii_case("NULL") || text.contains(special_characters) => {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
        }
        Some(text) => text,
    });
    format!("{{{}}}", literals.collect::<Vec<_>>().join(","))
}
