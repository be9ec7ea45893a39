//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use jumpjack_api::{LoggerConfig, parse_level};
use jumpjack_error::Error;
use lexopt::{Arg, Parser, ValueExt};

pub const HELP: &str = "\
A microVM monitor that gives every boot its own kernel layout.

usage: jumpjack-vmm --no-api --config-file FILE [OPTIONS]

  --config-file FILE   the machine to boot, in Firecracker's JSON
  --no-api             serve no API; required
  --id ID              the name in log lines [default: anonymous-instance]
  --log-path FILE      a file or FIFO for the log [default: standard error]
  --level LEVEL        Off, Error, Warn, Info, Debug or Trace [default: Info]
  --module PREFIX      log only from modules that begin with this
  --show-level         put the level in log lines
  --show-log-origin    put the source file and line in log lines
  --boot-timer         let the guest have its boot time logged
  --api-sock PATH      unused with --no-api
  --no-seccomp         install no system call filter, which is so anyway
  --version            print the interface level and this program's version
  -h, --help           print this

The guest's serial console is on standard input and output.
";

/// Firecracker's flags that ask for something this monitor does not have.
const UNSUPPORTED: [&str; 11] = [
    "describe-snapshot",
    "enable-pci",
    "http-api-max-payload-size",
    "metadata",
    "metrics-path",
    "mmds-size-limit",
    "parent-cpu-time-us",
    "seccomp-filter",
    "snapshot-version",
    "start-time-cpu-us",
    "start-time-us",
];
const MAX_ID_LENGTH: usize = 64;

// Firecracker's statuses.
const BAD_LEVEL: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

pub enum Action {
    Help,
    Version,
    Boot(Boot),
}

pub struct Boot {
    pub config_file: PathBuf,
    pub id: String,
    pub logger: LoggerConfig,
    pub boot_timer: bool,
}

pub struct BadArguments {
    pub error: Error,
    pub status: u8,
}

fn bad(what: impl std::fmt::Display, help: &str) -> BadArguments {
    BadArguments {
        error: Error::new(what).help(help),
        status: BAD_ARGUMENTS,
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

    let mut boot = Boot {
        config_file: PathBuf::new(),
        id: "anonymous-instance".into(),
        logger: LoggerConfig::default(),
        boot_timer: false,
    };
    let (mut parser, mut seen) = (Parser::from_args(words), Vec::new());
    while let Some(word) = parser.next()? {
        let Arg::Long(flag) = word else {
            return Err(word.unexpected().into());
        };
        let flag = flag.to_owned();
        if seen.contains(&flag) {
            return Err(bad(format!("--{flag} is given twice"), "give it once"));
        }
        take_flag(&flag, &mut parser, &mut boot)?;
        seen.push(flag);
    }
    if !["no-api", "config-file"]
        .iter()
        .all(|needed| seen.iter().any(|flag| flag == needed))
    {
        return Err(bad(
            "the API socket is not supported, so both --no-api and --config-file are needed",
            "run it as: jumpjack-vmm --no-api --config-file FILE",
        ));
    }
    Ok(Action::Boot(boot))
}

fn take_flag(flag: &str, parser: &mut Parser, boot: &mut Boot) -> Result<(), BadArguments> {
    match flag {
        "config-file" => boot.config_file = parser.value()?.into(),
        "id" => boot.id = check_id(parser.value()?.string()?)?,
        "log-path" => boot.logger.log_path = Some(parser.value()?.into()),
        "level" => {
            let level = parse_level(&parser.value()?.string()?);
            boot.logger.level = Some(level.map_err(|error| BadArguments {
                error,
                status: BAD_LEVEL,
            })?);
        }
        "module" => boot.logger.module = Some(parser.value()?.string()?),
        "show-level" => boot.logger.show_level = Some(true),
        "show-log-origin" => boot.logger.show_log_origin = Some(true),
        "boot-timer" => boot.boot_timer = true,
        "api-sock" => drop(parser.value()?),
        "no-api" | "no-seccomp" => {}
        _ if UNSUPPORTED.contains(&flag) => {
            return Err(bad(
                format!("--{flag} is not supported"),
                "leave it out; see --help",
            ));
        }
        _ => return Err(Arg::Long(flag).unexpected().into()),
    }
    Ok(())
}

fn check_id(id: String) -> Result<String, BadArguments> {
    if (1..=MAX_ID_LENGTH).contains(&id.len())
        && id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    {
        return Ok(id);
    }
    Err(bad(
        format!("\"{id}\" cannot be an --id"),
        &format!("use from 1 to {MAX_ID_LENGTH} letters, digits and hyphens"),
    ))
}
