//! Reads identifiers that the server cannot send as UTF-8. One such name in a result fails the whole query.
//!
//! A SQL_ASCII database stores any bytes in a name, and some single-byte encodings accept bytes that mean no character.

/// The well-formed byte sequences of RFC 3629, in hex.
const UTF8_HEX_PATTERN: &str = concat!(
    "^(?:[0-7].|(?:c[2-9a-f]|d.)[89ab].",
    "|(?:e0[ab].|e[1-9abcef][89ab].|ed[89].)[89ab].",
    "|(?:f0[9ab].|f[1-3][89ab].|f48.)(?:[89ab].){2})*$",
);

/// By server encoding, the bytes that have no UTF-8 equivalent.
const UNMAPPED_BYTES: &[(&str, &str)] = &[
    ("ISO_8859_6", r"\xa1-\xa3\xa5-\xab\xae-\xba\xbc-\xbe\xc0\xdb-\xdf\xf3-\xff"),
    ("ISO_8859_7", r"\xae\xd2\xff"),
    ("ISO_8859_8", r"\xa1\xbf-\xde\xfb\xfc\xff"),
    ("LATIN3", r"\xa5\xae\xbe\xc3\xd0\xe3\xf0"),
    ("WIN874", r"\x81-\x84\x86-\x90\x98-\x9f\xdb-\xde\xfc-\xff"),
    ("WIN1250", r"\x81\x83\x88\x90\x98"),
    ("WIN1251", r"\x98"),
    ("WIN1252", r"\x81\x8d\x8f\x90\x9d"),
    ("WIN1253", r"\x81\x88\x8a\x8c-\x90\x98\x9a\x9c-\x9f\xaa\xd2\xff"),
    ("WIN1254", r"\x81\x8d-\x90\x9d\x9e"),
    ("WIN1255", r"\x81\x8a\x8c-\x90\x9a\x9c-\x9f\xca\xd9-\xdf\xfb\xfc\xff"),
    ("WIN1257", r"\x81\x83\x88\x8a\x8c\x90\x98\x9a\x9c\x9f\xa1\xa5"),
    ("WIN1258", r"\x81\x8a\x8d-\x90\x9a\x9d\x9e"),
];

/// SQL that is true if the server can send the expression `name` as UTF-8.
pub(super) fn build_utf8_check_sql(name: &str) -> String {
    let cases = UNMAPPED_BYTES.iter().map(|(encoding, bytes)| format!("WHEN '{encoding}' THEN {name} !~ '[{bytes}]' "));
    format!(
        "(CASE getdatabaseencoding() WHEN 'UTF8' THEN true
          WHEN 'SQL_ASCII' THEN encode(convert_to({name}, 'SQL_ASCII'), 'hex') ~ '{UTF8_HEX_PATTERN}' {} ELSE true END)",
        String::from_iter(cases)
    )
}

/// SQL for the expression `name` as `text`. If it cannot be sent as UTF-8, its non-ASCII bytes become octal escapes.
pub fn build_name_sql(name: &str) -> String {
    let is_valid = build_utf8_check_sql(name);
    format!("(CASE WHEN {is_valid} THEN {name}::text ELSE encode(convert_to({name}, 'SQL_ASCII'), 'escape') END)")
}

/// Like [`build_name_sql`], for a role or a database. All databases share those names, so they can be invalid
/// even in a UTF8 database.
pub fn build_shared_name_sql(name: &str) -> String {
    format!(
        "(CASE WHEN getdatabaseencoding() <> 'UTF8' THEN {}
          WHEN encode(namesend({name}), 'hex') ~ '{UTF8_HEX_PATTERN}' THEN {name}::text
          ELSE encode(namesend({name}), 'escape') END)",
        build_name_sql(name)
    )
}
