//! Formats text and writes it to standard output. Names and values are untrusted, so control characters are escaped.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::LazyLock;

use indicatif::{HumanCount, MultiProgress};
use serde::Serialize;

use crate::error::{Error, ErrorCode, Result};
use crate::message::Datum;

const BUFFER_BYTES: usize = 64 << 10;

/// Drawn only on a terminal. Every write to standard output or standard error suspends them.
pub static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Escapes control characters and bidirectional overrides as JSON does, so that a line of JSON keeps its meaning.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    // A fold has no early exit, so it compiles to vector instructions.
    if text.bytes().fold(true, |is_printable, byte| is_printable & matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

/// Buffers lines for standard output. Its methods return `Break` once the pipe is closed, which is not an error.
#[derive(Default)]
pub struct LineBuffer(String);

impl LineBuffer {
    pub fn add_line(&mut self, line: &str) -> Result<ControlFlow<()>> {
        self.0.extend([&*escape_control_characters(line), "\n"]);
        if self.0.len() < BUFFER_BYTES { Ok(ControlFlow::Continue(())) } else { self.flush_lines() }
    }

    pub fn flush_lines(&mut self) -> Result<ControlFlow<()>> {
        let result = PROGRESS_BARS.suspend(|| io::stdout().write_all(self.0.as_bytes()));
        self.0.clear();
        match result {
            Ok(()) => Ok(ControlFlow::Continue(())),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
            Err(error) => Err(build_output_error(error)),
        }
    }
}

pub fn build_output_error(error: io::Error) -> Error {
    Error::without_mend(ErrorCode::OutputFailed, format!("cannot write to standard output: {error}"))
}

pub fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let mut buffer = LineBuffer::default();
    lines.into_iter().try_for_each(|line| buffer.add_line(&line.to_string()).map(drop))?;
    buffer.flush_lines().map(drop)
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print_lines(serde_json::to_string_pretty(report).expect("a report has only serializable fields").split('\n'))
}

pub fn format_json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a record has only serializable fields")
}

/// Formats a key or a row as `id=7 item="paper cups"`. Text is quoted unless it is one unambiguous word.
pub fn format_columns(row: &[(Cow<str>, Datum)]) -> String {
    let is_word = |text: &str| {
        !matches!(text, "" | "null")
            && text.chars().all(|character| character.is_alphanumeric() || "_-+.:/@".contains(character))
    };
    let mut line = Vec::with_capacity(32 * row.len());
    for (name, value) in row {
        for (datum, separator) in [(&Datum::from(&**name), b'='), (value, b' ')] {
            match datum.as_str().filter(|text| is_word(text)) {
                Some(word) => line.extend_from_slice(word.as_bytes()),
                None => serde_json::to_writer(&mut line, datum).expect("a datum is serializable"),
            }
            line.push(separator);
        }
    }
    line.pop();
    String::from_utf8(line).expect("the line consists of UTF-8 strings")
}

/// As in "1 row" and "1,200 rows".
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// The cause, followed by the SQLSTATE if there is one.
pub fn format_cause(error: &Error) -> String {
    error
        .get_sqlstate()
        .map_or_else(|| error.cause.clone(), |sqlstate| format!("{} (SQLSTATE {sqlstate})", error.cause))
}

/// The code, the cause and the mend, for one line of a report.
pub fn format_error(error: &Error) -> String {
    let mend = error.mend.as_ref().map(|mend| format!(". Mend: {mend}")).unwrap_or_default();
    format!("error[{}]: {}{mend}", error.code.as_str(), format_cause(error))
}

/// Compares the JSON of `report` with `tests/fixtures/golden/<file_name>`, byte for byte.
#[cfg(test)]
pub fn assert_matches_golden_file(report: &impl Serialize, file_name: &str) {
    let path = format!("{}/tests/fixtures/golden/{file_name}", env!("CARGO_MANIFEST_DIR"));
    assert_eq!(serde_json::to_string_pretty(report).unwrap() + "\n", std::fs::read_to_string(path).unwrap());
}
