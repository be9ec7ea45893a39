//! Man pages and shell completions for the three programs, made from their own help.

mod pages;

use std::fs;
use std::path::{Path, PathBuf};
use std::process;

use clap::{Arg, ArgAction, Command, ValueHint};
use clap_complete::Shell;
use jumpjack_error::{Context, Result};
use jumpjack_sandbox::child::output_of;
use jumpjack_sandbox::places;

#[derive(clap::Args)]
pub struct Options {
    /// They go under PREFIX/share
    prefix: PathBuf,
}

impl Options {
    pub fn run(self, launcher: Command) -> Result<()> {
        let share = self.prefix.join("share");
        let mut programs = vec![launcher];
        for name in [places::MONITOR, places::JAILER] {
            let help = output_of(process::Command::new(places::sibling(name)?).arg("--help"))?;
            programs.push(from_help(name, &help));
        }
        (programs.into_iter())
            .try_for_each(|program| write(program, &share))
            .context(|| format!("cannot write the manuals under \"{}\"", share.display()))
            .help("choose a PREFIX that you can write to")
    }
}

fn write(mut program: Command, share: &Path) -> std::io::Result<()> {
    let name = program.get_name().to_owned();
    let folder = |path| fs::create_dir_all(share.join(path)).map(|()| share.join(path));
    for (file, text) in pages::of(program.clone())? {
        fs::write(folder("man/man1")?.join(file), text)?;
    }
    for (shell, place, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
        (
            Shell::Fish,
            "fish/vendor_completions.d",
            format!("{name}.fish"),
        ),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut program, &name, &mut script);
        fs::write(folder(place)?.join(file), script)?;
    }
    Ok(())
}

/// The monitor and the jailer do without clap, to stay small. Their help has a summary, the usage,
/// a line for each flag, and remarks, with blank lines between them.
fn from_help(name: &'static str, help: &str) -> Command {
    let mut parts = help.trim().split("\n\n");
    let mut program = Command::new(name)
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_flag(true)
        .disable_version_flag(true)
        .about(parts.next().unwrap_or_default().to_owned());
    for part in parts {
        program = match part.strip_prefix("usage: ") {
            Some(usage) => program.override_usage(usage.to_owned()),
            None if part.starts_with(' ') => program.args(part.lines().filter_map(flag)),
            None => program.after_help(part.to_owned()),
        };
    }
    program
}

/// From a line such as `  -x, --flag VALUE   what it does`.
fn flag(line: &str) -> Option<Arg> {
    let (short, rest) = line.trim().split_once("--")?;
    let (form, meaning) = rest.split_once("  ")?;
    let mut words = form.split(' ').map(str::to_owned);
    let name = words.next()?;
    let flag = (Arg::new(&name).long(name))
        .short(short.chars().nth(1))
        .help(meaning.trim().to_owned());
    Some(match words.next() {
        None => flag.action(ArgAction::SetTrue),
        Some(value) => flag
            .value_hint(match value.as_str() {
                "FILE" | "PATH" => ValueHint::FilePath,
                "DIR" => ValueHint::DirPath,
                _ => ValueHint::Other,
            })
            .value_name(value),
    })
}
