//! The log, in Firecracker's line format or as JSON.

use std::fmt::Write as _;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use jumpjack_error::report::{self, Record as Line};
use jumpjack_error::{Context, Error, Result, printable};
use log::{LevelFilter, Log, Metadata, Record};

use crate::{Counter, LineSink};

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Messages that were left out of the log, because a guest had caused too many of their kind.
pub static SUPPRESSED: Counter = Counter::new();

/// Settings of the log. One that is `None` stays as it is.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct LoggerConfig {
    /// A file or a FIFO.
    pub log_path: Option<PathBuf>,
    /// The least important messages to write.
    pub level: Option<LevelFilter>,
    /// Whether lines name their level.
    pub show_level: Option<bool>,
    /// Whether lines name their place in the source.
    pub show_log_origin: Option<bool>,
    /// Only messages from modules that begin with this.
    pub module: Option<String>,
}

/// Reads the name of a level, in any case.
pub fn parse_level(name: &str) -> Result<LevelFilter> {
    let known = if name.eq_ignore_ascii_case("warning") {
        "warn"
    } else {
        name
    };
    known.parse().map_err(|_| {
        Error::new(format!("\"{name}\" is not a log level"))
            .help("use Off, Error, Warn, Info, Debug or Trace")
    })
}

/// The process's logger.
pub struct Logger {
    id: String,
    output: Mutex<Output>,
    missed: Counter,
}

struct Output {
    sink: LineSink,
    is_standard_error: bool,
    show_level: bool,
    show_origin: bool,
    module: String,
}

impl Logger {
    /// Starts the log on standard error, where a guest's console cannot forge a line.
    pub fn start(id: String) -> Result<&'static Self> {
        let output = Mutex::new(Output {
            sink: LineSink::standard_error()?,
            is_standard_error: true,
            show_level: false,
            show_origin: false,
            module: String::new(),
        });
        let logger = LOGGER.get_or_init(|| Self {
            id,
            output,
            missed: Counter::default(),
        });
        log::set_logger(logger).map_err(Error::new)?;
        log::set_max_level(LevelFilter::Info);
        Ok(logger)
    }

    /// The name of the microVM, which every line has.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Applies all of `config`, or none of it.
    pub fn configure(&self, config: LoggerConfig) -> Result<()> {
        let open = |path: PathBuf| {
            LineSink::open(&path).context(|| format!("cannot open the log \"{}\"", path.display()))
        };
        let sink = config.log_path.map(open).transpose()?;
        let mut output = self.output();
        if let Some(sink) = sink {
            (output.sink, output.is_standard_error) = (sink, false);
        }
        output.show_level = config.show_level.unwrap_or(output.show_level);
        output.show_origin = config.show_log_origin.unwrap_or(output.show_origin);
        if let Some(module) = config.module {
            output.module = module;
        }
        log::set_max_level(config.level.unwrap_or(log::max_level()));
        Ok(())
    }

    /// How many lines were dropped since this was last asked.
    pub fn take_missed(&self) -> u64 {
        self.missed.take()
    }

    fn format(&self, record: &Record, message: String, output: &Output) -> String {
        let (time, thread) = (local_time(), std::thread::current());
        let thread = thread.name().unwrap_or("-");
        if report::is_json() {
            let line = Line::Log {
                time,
                id: self.id.clone(),
                thread: thread.into(),
                level: record.level().to_string(),
                message,
            };
            return line.to_line();
        }
        let mut line = format!("{time} [{}:{thread}", self.id);
        if output.show_level {
            let _ = write!(line, ":{}", record.level());
        }
        if output.show_origin {
            let (file, number) = (record.file().unwrap_or("?"), record.line().unwrap_or(0));
            let _ = write!(line, ":{file}:{number}");
        }
        let _ = writeln!(line, "] {message}");
        line
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A fatal error goes to standard error in any case, and belongs in a log file too.
pub fn copy_to_file(error: &Error) {
    if LOGGER
        .get()
        .is_some_and(|logger| !logger.output().is_standard_error)
    {
        log::error!("{error}");
    }
}

/// As [`copy_to_file`], from a signal handler: it waits for no lock, and adds no time.
pub fn copy_last_words(lines: &[u8]) {
    if let Some(Ok(mut output)) = LOGGER.get().map(|logger| logger.output.try_lock())
        && !output.is_standard_error
    {
        output.sink.write(lines);
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Libraries log what a guest can repeat at will, with its addresses; we report it ourselves.
        metadata.target().starts_with("jumpjack")
            && metadata.target().starts_with(&self.output().module)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let message = printable(&record.args().to_string());
        let mut output = self.output();
        let line = self.format(record, message, &output);
        if !output.sink.write(line.as_bytes()) {
            self.missed.bump();
        }
    }

    fn flush(&self) {}
}

/// Reads the time zone's file, which the first line of the log would otherwise open.
pub fn load_time_zone() {
    local_time();
}

fn local_time() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let seconds = now.as_secs().cast_signed();
    // SAFETY: all zeros is a valid `tm`, and both pointers are good for the length of the call.
    let time = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::localtime_r(&raw const seconds, &raw mut time);
        time
    };
    let (year, month, day) = (time.tm_year + 1900, time.tm_mon + 1, time.tm_mday);
    format!(
        "{year}-{month:02}-{day:02}T{:02}:{:02}:{:02}.{:09}",
        time.tm_hour,
        time.tm_min,
        time.tm_sec,
        now.subsec_nanos()
    )
}
