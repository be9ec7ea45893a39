//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use jumpjack_api::{MonitorOptions, Server};
use jumpjack_error::flags::{check_id, unknown_flag};
use jumpjack_error::{Context, Error, ErrorKind, report};
use jumpjack_telemetry::logger::{LoggerConfig, parse_level};
use lexopt::{Arg, Parser, ValueExt};

pub const HELP: &str = "\
A microVM monitor that gives every boot its own kernel layout.

usage: jumpjack-vmm [--api-sock PATH] [--config-file FILE] [OPTIONS]
       jumpjack-vmm --no-api --config-file FILE [OPTIONS]

  --api-sock PATH        the API's socket, which must not exist [default: /run/firecracker.socket]
  --config-file FILE     boot this machine at once; it is in Firecracker's JSON
  --no-api               serve no API
  --id ID                the microVM's name [default: anonymous-instance]
  --metadata FILE        JSON to put in the metadata service
  --boot-timer           let the guest have its boot time logged
  --enable-pci           put the devices on PCI, where they can be hot-plugged
  --randomization MODE   start no guest with less than this: kaslr or fgkaslr

  --allow-path DIR        open nothing but under DIR, with Landlock; may be repeated
  --seccomp-filter FILE   system call filters from seccompiler-bin, in place of the built-in ones
  --no-seccomp            install no system call filter
  --show-seccomp          print the built-in filters, as JSON for seccompiler-bin

  --log-path FILE      a file or FIFO for the log [default: standard error]
  --log-format FORMAT  text, or json for programs, whose last line says how it ended [default: text]
  --level LEVEL        Off, Error, Warn, Info, Debug or Trace [default: Info]
  --module PREFIX      log only from modules that begin with this
  --show-level         put the level in log lines
  --show-log-origin    put the source file and line in log lines
  --metrics-path FILE  a file or FIFO for the metrics
  --trace-file FILE    a file or FIFO for timestamps of the boot

  --http-api-max-payload-size BYTES   the largest request body [default: 51200]
  --mmds-size-limit BYTES             the most metadata [default: the same]
  --start-time-us N                   a jailer's start, for the metrics
  --start-time-cpu-us N               the CPU time of its process by then
  --parent-cpu-time-us N              the CPU time of the processes that it forked from

  --describe-snapshot FILE   print the format of a snapshot's state file
  --snapshot-version         print the format that this release writes
  --version                  print the interface level and this program's version
  -h, --help                 print this

The guest's serial console is on standard input and output.
";

// Firecracker's statuses.
const BAD_LEVEL: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

pub enum Action {
    Help,
    Version,
    ShowSeccomp,
    SnapshotVersion,
    DescribeSnapshot(PathBuf),
    Run(Box<Settings>),
}

pub enum Seccomp {
    BuiltIn,
    File(PathBuf),
    Off,
}

pub struct Settings {
    pub api_socket: Option<PathBuf>,
    pub payload_limit: usize,
    pub config_file: Option<PathBuf>,
    pub id: String,
    pub logger: LoggerConfig,
    pub metrics_path: Option<PathBuf>,
    pub trace_file: Option<PathBuf>,
    pub metadata: Option<PathBuf>,
    pub seccomp: Seccomp,
    pub allowed_paths: Vec<PathBuf>,
    pub options: MonitorOptions,
}

pub struct BadArguments {
    pub error: Error,
    pub status: u8,
}

fn bad(what: impl std::fmt::Display, help: &str) -> BadArguments {
    Error::new(what).help(help).into()
}

impl From<Error> for BadArguments {
    fn from(error: Error) -> Self {
        let (error, status) = (error.with_kind(ErrorKind::Invalid), BAD_ARGUMENTS);
        Self { error, status }
    }
}

impl From<lexopt::Error> for BadArguments {
    fn from(error: lexopt::Error) -> Self {
        bad(error, "see --help")
    }
}

pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Action, BadArguments> {
    let words: Vec<OsString> = words.take_while(|word| word != "--").collect();
    if words.iter().any(|word| word == "--help" || word == "-h") {
        return Ok(Action::Help);
    }
    if words.iter().any(|word| word == "--version") {
        return Ok(Action::Version);
    }

    let mut settings = Settings {
        api_socket: Some("/run/firecracker.socket".into()),
        payload_limit: Server::DEFAULT_PAYLOAD_LIMIT,
        config_file: None,
        id: "anonymous-instance".into(),
        logger: LoggerConfig::default(),
        metrics_path: None,
        trace_file: None,
        metadata: None,
        seccomp: Seccomp::BuiltIn,
        allowed_paths: Vec::new(),
        options: MonitorOptions::default(),
    };
    let (mut parser, mut seen, mut question) = (Parser::from_args(words), Vec::new(), None);
    while let Some(word) = parser.next()? {
        let Arg::Long(flag) = word else {
            return Err(word.unexpected().into());
        };
        let flag = flag.to_owned();
        if seen.contains(&flag) && flag != "allow-path" {
            return Err(bad(format!("--{flag} is given twice"), "give it once"));
        }
        match flag.as_str() {
            "show-seccomp" => question = Some(Action::ShowSeccomp),
            "snapshot-version" => question = Some(Action::SnapshotVersion),
            "describe-snapshot" => {
                question = Some(Action::DescribeSnapshot(value(&flag, &mut parser)?.into()))
            }
            _ => take_flag(&flag, &mut parser, &mut settings)?,
        }
        seen.push(flag);
    }
    let has = |flag: &str| seen.iter().any(|given| given == flag);
    if has("no-api") {
        settings.api_socket = None;
        if settings.config_file.is_none() {
            return Err(bad(
                "--no-api needs --config-file",
                "give a config file, or leave --no-api out",
            ));
        }
    }
    if has("seccomp-filter") && (has("no-seccomp") || has("seccomp-level")) {
        return Err(bad(
            "--seccomp-filter and --no-seccomp rule each other out",
            "give one of them",
        ));
    }
    if !has("mmds-size-limit") {
        settings.options.mmds_size_limit = settings.payload_limit;
    }
    Ok(question.unwrap_or(Action::Run(Box::new(settings))))
}

fn take_flag(flag: &str, parser: &mut Parser, settings: &mut Settings) -> Result<(), BadArguments> {
    let (logger, options) = (&mut settings.logger, &mut settings.options);
    let mut value = || value(flag, parser);
    match flag {
        "api-sock" => settings.api_socket = Some(value()?.into()),
        "config-file" => settings.config_file = Some(value()?.into()),
        "id" => settings.id = check_id(value()?.string()?)?,
        "metadata" => settings.metadata = Some(value()?.into()),
        "metrics-path" => settings.metrics_path = Some(value()?.into()),
        "trace-file" => settings.trace_file = Some(value()?.into()),
        "http-api-max-payload-size" => settings.payload_limit = number(flag, &value()?)?,
        "mmds-size-limit" => options.mmds_size_limit = number(flag, &value()?)?,
        "start-time-us" => options.start_times.clock = Some(number(flag, &value()?)?),
        "start-time-cpu-us" => options.start_times.cpu = Some(number(flag, &value()?)?),
        "parent-cpu-time-us" => options.start_times.parents_cpu = Some(number(flag, &value()?)?),
        "randomization" => {
            let mode = value()?.string()?;
            let mode = (mode != "auto").then(|| mode.parse()).transpose();
            let mode = mode.context(|| "--randomization")?;
            options.least_randomization = mode.unwrap_or(options.least_randomization);
        }
        "boot-timer" => options.boot_timer = true,
        "log-path" => logger.log_path = Some(value()?.into()),
        "log-format" => report::set_format(&value()?.string()?)?,
        "level" => {
            let level = parse_level(&value()?.string()?);
            logger.level = Some(level.map_err(|error| BadArguments {
                status: BAD_LEVEL,
                ..error.into()
            })?);
        }
        "module" => logger.module = Some(value()?.string()?),
        "show-level" => logger.show_level = Some(true),
        "show-log-origin" => logger.show_log_origin = Some(true),
        "no-api" => {}
        "allow-path" => settings.allowed_paths.push(value()?.into()),
        "seccomp-filter" => settings.seccomp = Seccomp::File(value()?.into()),
        "no-seccomp" => settings.seccomp = Seccomp::Off,
        // The old way to say --no-seccomp.
        "seccomp-level" if value()? == "0" => settings.seccomp = Seccomp::Off,
        "enable-pci" => options.pci = true,
        "seccomp-level" => {
            return Err(bad(
                format!("--{flag} is not supported"),
                "leave it out; see --help",
            ));
        }
        _ => return Err(unknown_flag(flag, HELP).into()),
    }
    Ok(())
}

/// The next flag is not taken for a value, as it would be after an empty shell variable.
fn value(flag: &str, parser: &mut Parser) -> Result<OsString, BadArguments> {
    let value = parser.value()?;
    if value.as_encoded_bytes().starts_with(b"--") {
        return Err(bad(
            format!("--{flag} has no value before {}", value.display()),
            "give it one",
        ));
    }
    Ok(value)
}

fn number<T: std::str::FromStr>(flag: &str, value: &OsString) -> Result<T, BadArguments> {
    let number = value.to_str().and_then(|digits| digits.parse().ok());
    number.ok_or_else(|| {
        bad(
            format!("--{flag} cannot be \"{}\"", value.display()),
            "give a whole number, with no unit",
        )
    })
}
