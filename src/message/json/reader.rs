//! Reads JSON in place, without allocating and without quoting a value in an error. A number keeps its exact digits.

use memchr::memchr2;

/// Bounds the recursion for a record that another program wrote.
const MAX_DEPTH: u8 = 32;

/// The unread part of a JSON text. Each method returns None for malformed text.
#[derive(Clone, Copy)]
pub struct JsonReader<'a> {
    rest: &'a [u8],
    depth: u8,
}

/// The next value of a [`JsonReader`]. For an array or an object, nothing has been consumed.
#[derive(Clone, Copy, PartialEq)]
pub enum JsonToken<'a> {
    Null,
    Boolean(bool),
    Number(&'a [u8]),
    /// Without its quotes, and with its escapes.
    String(&'a [u8]),
    Array,
    Object,
}

impl<'a> JsonReader<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { rest: text, depth: 0 }
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.trim_ascii_start().is_empty()
    }

    #[inline]
    pub fn read_token(&mut self) -> Option<JsonToken<'a>> {
        self.rest = self.rest.trim_ascii_start();
        match self.rest.first()? {
            b'"' => self.read_string().map(JsonToken::String),
            b'[' => Some(JsonToken::Array),
            b'{' => Some(JsonToken::Object),
            b'n' => self.skip_literal(b"null").then_some(JsonToken::Null),
            b't' => self.skip_literal(b"true").then_some(JsonToken::Boolean(true)),
            b'f' => self.skip_literal(b"false").then_some(JsonToken::Boolean(false)),
            b'-' | b'0'..=b'9' => {
                let is_in_number = |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
                self.rest.split_off(..self.rest.iter().take_while(is_in_number).count()).map(JsonToken::Number)
            }
            _ => None,
        }
    }

    /// Consumes the next value if it is null.
    #[inline]
    pub fn skip_null(&mut self) -> bool {
        self.skip_literal(b"null")
    }

    #[inline]
    fn skip_literal<const N: usize>(&mut self, literal: &[u8; N]) -> bool {
        self.rest.trim_ascii_start().strip_prefix(literal).map(|rest| self.rest = rest).is_some()
    }

    /// Returns the string without its quotes, and with its escapes.
    #[inline]
    pub fn read_string(&mut self) -> Option<&'a [u8]> {
        self.skip_literal(b"\"").then_some(())?;
        let mut end = memchr2(b'"', b'\\', self.rest)?;
        while self.rest[end] == b'\\' {
            end += 2 + memchr2(b'"', b'\\', self.rest.get(end + 2..)?)?;
        }
        Some(&self.rest.split_off(..=end)?[..end])
    }

    /// Calls `read_item` for each item of an array. It must consume the item.
    #[inline]
    pub fn read_items(&mut self, read_item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.read_sequence(b"[", b"]", read_item)
    }

    /// Calls `read_value` with the escaped name of each member of an object. It must consume the value.
    #[inline]
    pub fn read_members(&mut self, mut read_value: impl FnMut(&'a [u8], &mut Self) -> Option<()>) -> Option<()> {
        self.read_sequence(b"{", b"}", |reader| {
            let name = reader.read_string()?;
            reader.skip_literal(b":").then_some(())?;
            read_value(name, reader)
        })
    }

    #[inline]
    fn read_sequence(
        &mut self,
        opening: &[u8; 1],
        closing: &[u8; 1],
        mut read_element: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        (self.depth < MAX_DEPTH && self.skip_literal(opening)).then_some(())?;
        self.depth += 1;
        let mut is_first = true;
        while !self.skip_literal(closing) {
            (std::mem::take(&mut is_first) || self.skip_literal(b",")).then_some(())?;
            read_element(self)?;
        }
        self.depth -= 1;
        Some(())
    }

    /// Consumes the next value, and returns its text.
    pub fn read_raw_value(&mut self) -> Option<&'a [u8]> {
        let start = self.rest.trim_ascii_start();
        match self.read_token()? {
            JsonToken::Array => self.read_items(|reader| reader.read_raw_value().map(drop))?,
            JsonToken::Object => self.read_members(|_, reader| reader.read_raw_value().map(drop))?,
            _ => {}
        }
        Some(&start[..start.len() - self.rest.len()])
    }
}

/// The text of the member `name` of the object `json`.
pub fn find_member<'a>(json: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut found = None;
    JsonReader::new(json).read_members(|member_name, reader| {
        let value = reader.read_raw_value()?;
        found = found.or((member_name == name.as_bytes()).then_some(value));
        Some(())
    })?;
    found
}

/// Appends the text of a string that [`JsonReader::read_string`] returned.
pub fn unescape_string(mut escaped: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let take_unit = |escaped: &mut &[u8]| {
        let mut bytes = [0; 2];
        hex::decode_to_slice(escaped.split_off(..4)?, &mut bytes).ok().map(|()| u16::from_be_bytes(bytes))
    };
    while let Some(index) = memchr::memchr(b'\\', escaped) {
        out.extend_from_slice(&escaped.split_off(..=index)?[..index]);
        match *escaped.split_off_first()? {
            byte @ (b'"' | b'\\' | b'/') => out.push(byte),
            b'n' => out.push(b'\n'),
            b'r' => out.push(b'\r'),
            b't' => out.push(b'\t'),
            b'b' => out.push(0x08),
            b'f' => out.push(0x0c),
            b'u' => {
                let mut units = [take_unit(&mut escaped)?, 0];
                if char::from_u32(units[0].into()).is_none() {
                    escaped = escaped.strip_prefix(br"\u")?;
                    units[1] = take_unit(&mut escaped)?;
                }
                out.extend_from_slice(char::decode_utf16(units).next()?.ok()?.encode_utf8(&mut [0; 4]).as_bytes());
            }
            _ => return None,
        }
    }
    out.extend_from_slice(escaped);
    Some(())
}

/// Like [`unescape_string`], into a new string.
pub fn decode_string(escaped: &[u8]) -> Option<String> {
    let mut text = Vec::with_capacity(escaped.len());
    unescape_string(escaped, &mut text)?;
    String::from_utf8(text).ok()
}

/// The string that the JSON text `json` is.
pub fn parse_string(json: &[u8]) -> Option<String> {
    decode_string(JsonReader::new(json).read_string()?)
}
