//! The command line.

use std::ffi::OsString;
use std::path::{Component, PathBuf};

use jumpjack_error::flags::{check_id, unknown_flag};
use jumpjack_error::{Error, Result, report};
use lexopt::{Arg, Parser, ValueExt};
use rustix::process::{Gid, Uid};

pub const HELP: &str = "\
Starts a microVM monitor in a jail, as an ordinary user.

usage: jumpjack-jailer --id ID --exec-file FILE --uid N --gid N [OPTIONS] [-- MONITOR'S FLAGS]

  --id ID                      the microVM's name: letters, digits and hyphens
  --exec-file FILE             the monitor, which must be linked statically
  --uid N                      the user that it runs as
  --gid N                      and that user's only group
  --chroot-base-dir DIR        the jail is DIR/PROGRAM/ID/root [default: /srv/jailer]
  --netns FILE                 a network namespace to join
  --new-pid-ns                 make the monitor the first process of a new namespace
  --daemonize                  leave it in a session of its own, with no standard streams

  --cgroup NAME=VALUE          set a control file of the monitor's cgroup; may be repeated
  --cgroup-version N           1 or 2 [default: 1]
  --parent-cgroup PATH         the cgroup above the monitor's [default: the program's name]
  --resource-limit NAME=VALUE  fsize in bytes, or no-file [default: no-file=2048]; may be repeated

  --log-format FORMAT          text, or json to report an error to a program [default: text]
  --version                    print the interface level and this program's version
  -h, --help                   print this

The paths in the monitor's flags and API lie inside the jail.
";

const REQUIRED: [&str; 4] = ["id", "exec-file", "uid", "gid"];
const REPEATABLE: [&str; 2] = ["cgroup", "resource-limit"];

pub enum Action {
    Help,
    Version,
    Run(Box<Settings>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum CgroupVersion {
    One,
    Two,
}

pub struct Settings {
    pub id: String,
    pub exec_file: PathBuf,
    pub uid: Uid,
    pub gid: Gid,
    pub base: PathBuf,
    pub netns: Option<PathBuf>,
    pub new_pid_ns: bool,
    pub daemonize: bool,
    /// Control files and their values, in the order given.
    pub cgroup_files: Vec<(String, String)>,
    pub cgroup_version: CgroupVersion,
    pub parent_cgroup: Option<PathBuf>,
    pub max_file_size: Option<u64>,
    pub max_open_files: u64,
    pub monitor_arguments: Vec<OsString>,
}

pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Action> {
    let own: Vec<OsString> = words.by_ref().take_while(|word| word != "--").collect();
    if own.iter().any(|word| word == "--help" || word == "-h") {
        return Ok(Action::Help);
    }
    if own.iter().any(|word| word == "--version") {
        return Ok(Action::Version);
    }
    let mut settings = Settings {
        id: String::new(),
        exec_file: PathBuf::new(),
        uid: Uid::ROOT,
        gid: Gid::ROOT,
        base: "/srv/jailer".into(),
        netns: None,
        new_pid_ns: false,
        daemonize: false,
        cgroup_files: Vec::new(),
        cgroup_version: CgroupVersion::One,
        parent_cgroup: None,
        max_file_size: None,
        max_open_files: 2048,
        monitor_arguments: words.collect(),
    };
    let (mut parser, mut seen) = (Parser::from_args(own), Vec::new());
    while let Some(word) = parser.next().map_err(misuse)? {
        let Arg::Long(flag) = word else {
            return Err(misuse(word.unexpected()));
        };
        let flag = flag.to_owned();
        if seen.contains(&flag) && !REPEATABLE.contains(&flag.as_str()) {
            return Err(Error::new(format!("--{flag} is given twice")).help("give it once"));
        }
        settings.take(&flag, &mut parser)?;
        seen.push(flag);
    }
    match REQUIRED
        .iter()
        .find(|flag| !seen.iter().any(|it| it == *flag))
    {
        Some(flag) => Err(Error::new(format!("--{flag} is missing")).help("see --help")),
        None => Ok(Action::Run(Box::new(settings))),
    }
}

impl Settings {
    fn take(&mut self, flag: &str, parser: &mut Parser) -> Result<()> {
        let mut value = || parser.value().map_err(misuse);
        let mut text = || value()?.string().map_err(misuse);
        match flag {
            "id" => self.id = check_id(text()?)?,
            "uid" => self.uid = Uid::from_raw(identity(flag, &text()?)?),
            "gid" => self.gid = Gid::from_raw(identity(flag, &text()?)?),
            "cgroup" => self.cgroup_files.push(cgroup_file(&text()?)?),
            "resource-limit" => self.limit(&text()?)?,
            "cgroup-version" => {
                self.cgroup_version = match text()?.as_str() {
                    "1" => CgroupVersion::One,
                    "2" => CgroupVersion::Two,
                    other => return Err(refuse(flag, other, "use 1 or 2")),
                }
            }
            "parent-cgroup" => self.parent_cgroup = Some(parent_cgroup(&text()?)?),
            "exec-file" => self.exec_file = value()?.into(),
            "chroot-base-dir" => self.base = value()?.into(),
            "netns" => self.netns = Some(value()?.into()),
            "log-format" => report::set_format(&text()?)?,
            "new-pid-ns" => self.new_pid_ns = true,
            "daemonize" => self.daemonize = true,
            "node" => {
                return Err(Error::new("--node is not supported")
                    .help("use --cgroup cpuset.mems=NODE and --cgroup cpuset.cpus=LIST"));
            }
            _ => return Err(unknown_flag(flag, HELP)),
        }
        Ok(())
    }

    fn limit(&mut self, setting: &str) -> Result<()> {
        let (name, value) = setting.split_once('=').unwrap_or_default();
        match (name, value.parse()) {
            ("fsize", Ok(bytes)) => self.max_file_size = Some(bytes),
            ("no-file", Ok(count)) => self.max_open_files = count,
            _ => {
                let help = "write fsize=BYTES or no-file=COUNT, with a whole number";
                return Err(refuse("resource-limit", setting, help));
            }
        }
        Ok(())
    }
}

/// To Linux, the highest number means "leave it as it is".
fn identity(flag: &str, text: &str) -> Result<u32> {
    let number = text.parse().ok().filter(|&number| number != u32::MAX);
    number.ok_or_else(|| {
        refuse(
            flag,
            text,
            "give a number from 0 to 4294967294, as `id` prints",
        )
    })
}

fn cgroup_file(setting: &str) -> Result<(String, String)> {
    match setting.split_once('=') {
        Some((file, value))
            if file.find('.').is_some_and(|dot| dot > 0)
                && !file.contains('/')
                && !value.is_empty() =>
        {
            Ok((file.into(), value.into()))
        }
        _ => Err(refuse(
            "cgroup",
            setting,
            "write CONTROLLER.FILE=VALUE, such as pids.max=64",
        )),
    }
}

fn parent_cgroup(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    if text.is_empty() || !(path.components()).all(|part| matches!(part, Component::Normal(_))) {
        let help = "give a path below the cgroups' mount, with no leading / and no ..";
        return Err(refuse("parent-cgroup", text, help));
    }
    Ok(path)
}

fn refuse(flag: &str, value: &str, help: &str) -> Error {
    Error::new(format!("--{flag} cannot be \"{value}\"")).help(help)
}

fn misuse(error: lexopt::Error) -> Error {
    Error::new(error).help("see --help; the monitor's own flags go after --")
}
