//! Escapes invalid UTF-8, which no encoding allows in a string.
//!
//! PostgreSQL 13 and 14 print a `"char"` above 127 as one raw byte, also inside an array or a composite, and a cast can
//! store that byte as `text`. Each such byte becomes the octal escape that later versions print, as in `\351`.

use std::borrow::Cow;

pub fn escape_invalid_utf8(text: &[u8]) -> Cow<'_, str> {
    match (str::from_utf8(text), text) {
        (Ok(valid), _) => valid.into(),
        (_, [b'{' | b'[', .., b'}']) => escape_elements(text, b"{},", r#"\""#).into(),
        (_, [b'(' | b'[', .., b')' | b']']) => escape_elements(text, b"(),", r#""""#).into(),
        _ => escape_bytes(text).into(),
    }
}

fn escape_bytes(text: &[u8]) -> String {
    let mut escaped = String::new();
    for chunk in text.utf8_chunks() {
        escaped.push_str(chunk.valid());
        escaped.extend(chunk.invalid().iter().map(|byte| format!("\\{byte:o}")));
    }
    escaped
}

/// An element that gains a backslash must be quoted, or the array or composite would parse as another value.
fn escape_elements(mut text: &[u8], delimiters: &[u8], escaped_quote: &str) -> String {
    let mut escaped = String::new();
    while !text.is_empty() {
        let mut is_quoted = false;
        let mut is_escaped = false;
        let length = text.iter().position(|&byte| {
            let is_literal = std::mem::take(&mut is_escaped);
            is_escaped = !is_literal && byte == b'\\';
            is_quoted ^= !is_literal && byte == b'"';
            !is_literal && !is_quoted && delimiters.contains(&byte)
        });
        let element = text.split_off(..length.unwrap_or(text.len()).max(1)).unwrap_or_default();
        match (str::from_utf8(element), element) {
            (Ok(valid), _) => escaped.push_str(valid),
            (_, [b'"', quoted @ .., b'"']) => {
                escaped += &quote_element(&escape_invalid_utf8(&unquote_element(quoted)), escaped_quote)
            }
            (_, [_] | [b'(', _, b')'] | [b'{', _, b'}']) => {
                escaped += &quote_element(&escape_invalid_utf8(element), escaped_quote)
            }
            _ => escaped += &escape_bytes(element),
        }
    }
    escaped
}

fn quote_element(element: &str, escaped_quote: &str) -> String {
    format!("\"{}\"", element.replace('\\', r"\\").replace('"', escaped_quote))
}

fn unquote_element(quoted: &[u8]) -> Vec<u8> {
    let mut bytes = quoted.iter().copied();
    std::iter::from_fn(|| bytes.next().and_then(|byte| if b"\\\"".contains(&byte) { bytes.next() } else { Some(byte) }))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_bytes_are_escaped_as_postgresql_15_prints_them() {
        for (text, expected) in [
            (&b"\xe9"[..], r"\351"),
            (b"caf\xc3\xa9 \xc3", r"café \303"),
            (b"[0:1]={a,\xe9}", r#"[0:1]={a,"\\351"}"#),
            (b"(\"a,\"\"\",\xe9,)", r#"("a,""","\\351",)"#),
            (b"{\"(1,\xe9)\",(\xe9)}", r#"{"(1,\"\\\\351\")","(\"\\\\351\")"}"#),
            (b"{\"\xe9}", r#"{"\351}"#),
        ] {
            assert_eq!(escape_invalid_utf8(text), expected);
        }
    }
}
