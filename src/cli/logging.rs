//! Writes log events to standard error, one per line, as text or JSON.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::time::SystemTime;

use tracing::Level;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{Writer, debug_fn};

use super::output::{PROGRESS_BARS, escape_control_characters};

static LOG_FORMAT: OnceLock<LogFormat> = OnceLock::new();
static PIPELINE_NAME: OnceLock<String> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LoggingFlags {
    /// The format of log events and errors; PGSLUICE_LOG sets the level
    #[arg(long, global = true, env = "PGSLUICE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LoggingFlags {
    /// Only pgsluice's own events are enabled, because libraries log statements with their parameters.
    pub fn install_logger(self) {
        let level = std::env::var("PGSLUICE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
        let write_timestamp: fn(&mut Writer<'_>) -> fmt::Result =
            |writer| write!(writer, "{}", humantime::format_rfc3339_millis(SystemTime::now()));
        let builder = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(format!("pgsluice={level}")))
            .with_writer(|| LogWriter)
            .with_timer(write_timestamp)
            .with_target(false);
        let text_fields = debug_fn(|writer, field, value| {
            let text = if field.name() == "message" { format!("{value:?}") } else { format!("{field}={value:?}") };
            writer.write_str(&escape_control_characters(&text))
        });
        match LOG_FORMAT.get_or_init(|| self.log_format) {
            LogFormat::Text => {
                builder.with_ansi(io::stderr().is_terminal()).fmt_fields(text_fields.delimited(" ")).init()
            }
            LogFormat::Json => builder.json().flatten_event(true).init(),
        }
    }
}

pub fn is_json_format() -> bool {
    LOG_FORMAT.get() == Some(&LogFormat::Json)
}

/// Adds the field `pipeline` to every later event. A span would not reach the events of other threads.
pub fn set_pipeline_name(name: &str) {
    PIPELINE_NAME.get_or_init(|| name.into());
}

/// Receives one whole event per call, and writes it above the progress bars.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A pipeline's name has no character that needs escaping.
        let (event, suffix) = match (PIPELINE_NAME.get(), line) {
            (Some(name), [event @ .., b'}', b'\n']) if is_json_format() => {
                (event, format!(",\"pipeline\":\"{name}\"}}\n"))
            }
            (Some(name), [event @ .., b'\n']) => (event, format!(" pipeline={name}\n")),
            _ => (line, String::new()),
        };
        PROGRESS_BARS.suspend(|| io::stderr().write_all(&[event, suffix.as_bytes()].concat()))?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
