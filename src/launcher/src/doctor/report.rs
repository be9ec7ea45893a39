//! The doctor's findings, as text. These are also its JSON fields, which docs/doctor.md lists.

use std::fmt::{self, Display};
use std::path::PathBuf;

use jumpjack_error::{Error, Result, printable};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub ready: bool,
    pub guests_boot: Option<GuestsBoot>,
    pub checks: Checks,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestsBoot {
    Native,
    Emulated,
}

#[derive(Default, Serialize)]
pub struct Checks(Vec<Check>);

#[derive(Serialize)]
struct Check {
    #[serde(skip)]
    subject: &'static str,
    name: String,
    ok: bool,
    #[serde(flatten)]
    fact: Fact,
    fix: Option<String>,
    needed_by: &'static [&'static str],
}

/// What a check has found.
#[derive(Serialize)]
pub struct Fact {
    detail: String,
    path: Option<String>,
    version: Option<String>,
}

impl Fact {
    pub fn words(detail: impl Display) -> Self {
        Self {
            detail: detail.to_string(),
            path: None,
            version: None,
        }
    }

    pub fn file(path: PathBuf) -> Self {
        Self {
            path: Some(path.to_string_lossy().into()),
            ..Self::words(format_args!("{path:?}"))
        }
    }

    pub fn with_version(mut self, version: &str) -> Self {
        self.detail += &format!(" is {version}");
        self.version = Some(version.into());
        self
    }
}

impl Checks {
    /// Returns whether the finding is good.
    pub fn add(&mut self, subject: &'static str, finding: Result<Fact>) -> bool {
        let ok = finding.is_ok();
        self.add_for(&[], subject, finding);
        ok
    }

    /// Adds a finding that matters only to those `options` of `jumpjack run`.
    pub fn add_for(
        &mut self,
        options: &'static [&'static str],
        subject: &'static str,
        finding: Result<Fact>,
    ) {
        let fix = finding.as_ref().err().and_then(Error::way_out);
        self.0.push(Check {
            subject,
            name: subject.to_lowercase().replace(' ', "_"),
            ok: finding.is_ok(),
            fix: fix.map(Into::into),
            fact: finding.unwrap_or_else(Fact::words),
            needed_by: options,
        });
    }
}

impl Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.ok { "ok" } else { "lacks" };
        let (subject, detail) = (self.subject, printable(&self.fact.detail));
        write!(formatter, "{state:<5} {subject:<13} {detail}")?;
        if !self.needed_by.is_empty() {
            write!(formatter, " (for run {})", self.needed_by.join(" and "))?;
        }
        match &self.fix {
            Some(fix) => write!(formatter, "\n{:20}fix: {}", "", printable(fix)),
            None => Ok(()),
        }
    }
}

impl Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks.0 {
            writeln!(formatter, "{check}")?;
        }
        let verdict = match (self.guests_boot, self.ready) {
            (None, _) => {
                "Guests cannot boot: fix the processor and KVM, or else QEMU and the host kernel."
            }
            (_, false) => "`jumpjack run` needs the monitor, a guest kernel and a guest root.",
            (Some(GuestsBoot::Native), true) => "Guests boot on this host's own KVM.",
            (Some(GuestsBoot::Emulated), true) => {
                "Guests boot on the emulated host, which works but is slow."
            }
        };
        writeln!(formatter, "\n{verdict}")
    }
}
