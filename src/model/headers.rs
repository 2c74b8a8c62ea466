//! The headers of a Kafka record, packed into one byte slice so that a batch stores them in its arena.
//!
//! Each header is a name and a value, both prefixed with their length. Packed lists can be concatenated, so headers that
//! many records share are packed once and then copied.

const LENGTH_BYTES: usize = size_of::<u32>();
const NULL_LENGTH: u32 = u32::MAX;

/// A packed list of headers, in record order. A name may repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers<'a>(&'a [u8]);

/// Appends one header to the packed list at the end of `out`. `None` is Kafka's null value.
#[inline]
pub fn write_header(out: &mut Vec<u8>, name: impl AsRef<[u8]>, value: Option<&[u8]>) {
    write_prefixed(out, Some(name.as_ref()));
    write_prefixed(out, value);
}

/// Like [`write_header`], for a value that `write_value` appends to `out`. Returns its result.
#[inline]
pub fn write_header_with<T>(out: &mut Vec<u8>, name: &str, write_value: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    write_header(out, name, Some(&[]));
    let value_start = out.len();
    let result = write_value(out);
    let length = (out.len() - value_start) as u32;
    out[value_start - LENGTH_BYTES..value_start].copy_from_slice(&length.to_le_bytes());
    result
}

#[inline]
fn write_prefixed(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    out.extend(bytes.map_or(NULL_LENGTH, |bytes| bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes.unwrap_or_default());
}

impl<'a> Headers<'a> {
    /// `bytes` is the output of [`write_header`] and [`write_header_with`].
    #[inline]
    pub fn from_packed(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn as_packed(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Yields each name and value.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut rest = self.0;
        std::iter::from_fn(move || Some((read_prefixed(&mut rest)??, read_prefixed(&mut rest)?)))
    }

    /// The value of the last header named `name`, as Kafka's `lastHeader` finds it. None if it is absent or null.
    pub fn find_value(self, name: &str) -> Option<&'a [u8]> {
        self.iter().filter(|(header_name, _)| *header_name == name.as_bytes()).last()?.1
    }
}

/// The outer `None` is the end of the list.
#[inline]
fn read_prefixed<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let (length, after_length) = rest.split_first_chunk()?;
    *rest = after_length;
    match u32::from_le_bytes(*length) {
        NULL_LENGTH => Some(None),
        length => rest.split_off(..length as usize).map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_empty_and_repeated_headers_round_trip() {
        let mut packed = Vec::new();
        write_header(&mut packed, "a", Some(b"first"));
        write_header(&mut packed, "null", None);
        write_header(&mut packed, "", Some(b""));
        write_header_with(&mut packed, "a", |out| out.extend(b"last"));
        let headers = Headers::from_packed(&packed);
        let expected: [(&[u8], Option<&[u8]>); 4] =
            [(b"a", Some(b"first")), (b"null", None), (b"", Some(b"")), (b"a", Some(b"last"))];
        assert_eq!(Vec::from_iter(headers.iter()), expected);
        assert_eq!(["a", "null", "absent"].map(|name| headers.find_value(name)), [Some(&b"last"[..]), None, None]);
    }
}
