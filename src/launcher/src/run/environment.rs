//! The variables that the user gives the command.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jumpjack_base::decode_text;
use jumpjack_error::{Context, Error, Result};

/// Linux lets a program have about as much.
const MAX_FILE_MIB: u64 = 2;

/// A name, and its value. Without one, the variable is unset.
pub type Variable = (OsString, Option<OsString>);

#[derive(clap::Args)]
pub struct EnvironmentOptions {
    /// Set a variable; without a value, pass on this shell's; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables in a file, which has one such setting on each line; may be repeated
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

impl EnvironmentOptions {
    /// Of two with one name, the later counts.
    pub fn variables(&self) -> Result<Vec<Variable>> {
        let mut variables = Vec::new();
        for path in &self.env_file {
            variables
                .extend(read(path).context(|| format!("cannot use the variables in {path:?}"))?);
        }
        for setting in &self.env {
            variables.push(variable(setting.as_bytes()).context(|| "cannot use an --env")?);
        }
        Ok(variables)
    }
}

/// It may be a pipe.
fn read(path: &Path) -> Result<Vec<Variable>> {
    let (mut bytes, limit) = (Vec::new(), MAX_FILE_MIB << 20);
    (File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)))
        .help("check the path")?;
    if bytes.len() as u64 > limit {
        return Err(
            Error::new(format!("it is larger than the limit of {MAX_FILE_MIB} MiB"))
                .help("check that this is the right file"),
        );
    }
    parse(&decode_text(&bytes)?)
}

/// As in Docker, a value is the rest of its line, with any quotes and blanks.
fn parse(text: &str) -> Result<Vec<Variable>> {
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim_start));
    let setting = |(number, line): (usize, &str)| {
        let line = if line.contains('=') {
            line
        } else {
            line.trim_end()
        };
        variable(line.as_bytes()).context(|| format!("line {number}"))
    };
    let settings = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    settings.map(setting).collect()
}

/// An error quotes none of it, since it may be a secret.
fn variable(setting: &[u8]) -> Result<Variable> {
    let mut parts = setting
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    let cause = if name.is_empty() {
        "it has no name"
    } else if name.to_string_lossy().contains(char::is_whitespace) {
        "its name has a blank"
    } else if setting.contains(&0) {
        "it has a NUL"
    } else {
        let value = parts.next().map(Into::into).or_else(|| env::var_os(name));
        return Ok((name.into(), value));
    };
    Err(Error::new(cause)
        .help("write NAME=VALUE, with no blank around the = and no `export`, or only NAME"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_as_in_docker_with_any_line_ends() {
        let path = env::var("PATH").unwrap();
        let expected = [
            ("A", Some(" \"b\" # c=d")),
            ("E", Some("")),
            ("PATH", Some(&*path)),
            ("NOT_SET_HERE", None),
        ];
        let expected = expected.map(|(name, value)| (name.into(), value.map(Into::into)));
        for end in ["\n", "\r\n", "\r"] {
            let lines = [
                "# note",
                "",
                "  A= \"b\" # c=d",
                "\t",
                "E=",
                "PATH ",
                "NOT_SET_HERE",
            ];
            assert_eq!(parse(&lines.join(end)).unwrap(), expected);
        }
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_and_is_not_quoted() {
        for line in [
            "=secret",
            "export A=secret",
            "A = secret",
            "A=secret\0",
            "a secret",
        ] {
            let error = parse(&format!("B=1\r\n{line}")).unwrap_err().report();
            assert!(
                error.contains("line 2") && !error.contains("secret"),
                "{error}"
            );
        }
    }
}
