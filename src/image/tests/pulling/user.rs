//! A user who is not root, with a home and an environment of their own.
//!
//! The library reads its settings from the environment, so each pull runs in a process of its own: this
//! program again, running [`ERRAND_TEST`].

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ext4_view::Ext4;
use jumpjack_error::{Error, Result};
use jumpjack_image::{Image, Pull, Settings};
use jumpjack_registry::{Name, Repository};
use tempfile::TempDir;

const ERRAND_TEST: &str = "a_name_that_is_not_cached_is_refused_if_pulling_is_forbidden";
const NOBODY: u32 = 65534;

/// In a process that [`User::command`] started, does what that asks and exits.
pub fn run_any_errand() {
    let Ok(errand) = std::env::var("ERRAND") else {
        return;
    };
    let (how, name) = errand.split_once(' ').unwrap();
    let name = Path::new(name);
    let image = match how {
        "missing" => Image::of(name),
        "always" => Image::pulled(name, Pull::Always),
        "never" => Image::pulled(name, Pull::Never),
        "immutable" => Image::immutable(name, Ok),
        "zip" => Image::of_zip(name),
        digest => Err(fetch_impatiently(name, digest).unwrap_err()),
    };
    let result = image.map(|it| (it.disk, it.settings, it.warning));
    println!("\n{}", serde_json::to_string(&result).unwrap());
    std::process::exit(0);
}

/// A pull would wait for half a minute.
fn fetch_impatiently(name: &Path, digest: &str) -> Result<()> {
    let repository = Repository::open(&Name::of(name).unwrap(), Duration::from_secs(2))?;
    repository.blob(digest, 0..1000, |_, _| Ok(()))
}

pub struct Pulled {
    pub disk: PathBuf,
    pub settings: Settings,
}

impl Pulled {
    pub fn read(&self, file: &str) -> Vec<u8> {
        let files = Ext4::load_from_path(&self.disk).unwrap();
        files.read(file).unwrap()
    }
}

pub struct User {
    home: TempDir,
    variables: Vec<(&'static str, OsString)>,
}

impl User {
    pub fn new() -> Self {
        let home = TempDir::new().unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
        let path = format!("{}:/usr/bin:/bin", home.path().display());
        let variables = vec![("HOME", home.path().into()), ("PATH", path.into())];
        Self { home, variables }
    }

    pub fn set(&mut self, variable: &'static str, value: impl Into<OsString>) {
        self.variables.push((variable, value.into()));
    }

    /// Writes a file into the home, which is on the path too.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.home.path().join(name);
        // A shell writes it: a program that we have open cannot be run, and other tests fork meanwhile.
        let script = r#"umask 022; mkdir -p "${0%/*}"; printf %s "$1" >"$0"; chmod 755 "$0""#;
        let mut shell = Command::new("sh");
        let status = shell.args(["-ec", script]).arg(&path).arg(text).status();
        assert!(status.unwrap().success());
        path
    }

    pub fn command(&self, how: &str, name: &str) -> Command {
        // By this name it can be run from a checkout that only root may enter.
        let mut command = Command::new("/proc/self/exe");
        command.args([ERRAND_TEST, "--exact", "--nocapture"]);
        command.env_clear().envs(self.variables.iter().cloned());
        command.env("ERRAND", format!("{how} {name}"));
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.home);
        command
    }

    /// Gives the lines of progress too, which a busy host may add to any pull. Nothing else is printed.
    pub fn watch(&self, how: &str, name: &str) -> (Result<Pulled>, String) {
        let output = self.command(how, name).output().unwrap();
        let [text, said] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        let is_progress = said.lines().all(|line| line.starts_with("jumpjack: "));
        assert!(output.status.success() && is_progress, "{text}{said}");
        let result: Result<(_, _, Option<Error>)> =
            serde_json::from_str(text.lines().last().unwrap()).unwrap();
        let pulled = result.map(|(disk, settings, warning)| {
            assert_eq!(warning, None);
            Pulled { disk, settings }
        });
        (pulled, said)
    }

    #[track_caller]
    pub fn pull(&self, how: &str, name: &str) -> Pulled {
        self.watch(how, name).0.unwrap()
    }

    /// The error must say `cause`, and a way out.
    #[track_caller]
    pub fn fail(&self, how: &str, name: &str, cause: &str) -> Error {
        let error = self.watch(how, name).0.err().expect("it should fail");
        let report = error.report();
        assert!(
            report.contains(cause) && error.way_out().is_some(),
            "{report}"
        );
        error
    }

    pub fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/jumpjack")
    }

    /// The entries of all the cache's parts, as `PART/NAME`.
    pub fn cached(&self) -> Vec<String> {
        let walk = walkdir::WalkDir::new(self.cache()).sort_by_file_name();
        let name = |path: &Path| {
            path.strip_prefix(self.cache())
                .unwrap()
                .display()
                .to_string()
        };
        let entries = walk.min_depth(2).max_depth(2).into_iter();
        entries.map(|it| name(it.unwrap().path())).collect()
    }
}
