//! The log, in Firecracker's line format.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;
use std::time::SystemTime;

use jumpjack_api::LoggerConfig;
use jumpjack_error::{Context, Error, Result, printable};
use log::{LevelFilter, Log, Metadata, Record};

static LOGGER: OnceLock<Logger> = OnceLock::new();

struct Logger {
    id: String,
    config: LoggerConfig,
    /// Without one the log goes to standard error, where the guest's console cannot forge a line.
    file: Option<File>,
}

pub fn start(id: String, config: LoggerConfig) -> Result<()> {
    let open = |path: &std::path::PathBuf| {
        // Read-write and non-blocking, so that a FIFO with no reader holds nothing up.
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path);
        file.context(|| format!("cannot open the log \"{}\"", path.display()))
            .help("name a file in a folder that you can write to")
    };
    let file = config.log_path.as_ref().map(open).transpose()?;
    log::set_max_level(config.level.unwrap_or(LevelFilter::Info));
    log::set_logger(LOGGER.get_or_init(|| Logger { id, config, file })).map_err(Error::new)
}

/// A fatal error goes to standard error in any case, and belongs in a log file too.
pub fn copy_to_file(error: &Error) {
    if LOGGER.get().is_some_and(|logger| logger.file.is_some()) {
        log::error!("{error}");
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Libraries log what a guest can repeat at will, with its addresses; we report it ourselves.
        metadata.target().starts_with("jumpjack")
            && self
                .config
                .module
                .as_ref()
                .is_none_or(|prefix| metadata.target().starts_with(prefix))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let mut line = format!(
            "{} [{}:{}",
            local_time(),
            self.id,
            std::thread::current().name().unwrap_or("-")
        );
        if self.config.show_level == Some(true) {
            let _ = write!(line, ":{}", record.level());
        }
        if self.config.show_log_origin == Some(true) {
            let _ = write!(
                line,
                ":{}:{}",
                record.file().unwrap_or("?"),
                record.line().unwrap_or(0)
            );
        }
        let _ = writeln!(line, "] {}", printable(&record.args().to_string()));
        // A line that cannot be written is dropped: the guest matters more.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
    }

    fn flush(&self) {}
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
