//! What `volume status` shows.

mod board;

use std::fmt::{self, Display};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub use board::Board;
use jumpjack_base::{MIB, with_short_path};
use jumpjack_error::{Result, printable};
use serde::{Deserialize, Serialize};

use crate::Volume;
use crate::ballots::Record;
use crate::format::Header;
use crate::link::{Address, Link};
use crate::tls::Tls;

const PATIENCE: Duration = Duration::from_secs(2);

/// A volume, as its primary sees it. If that is not on this host, as the registry and the backups do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) registry: Vec<String>,
    pub(crate) state: State,
    pub(crate) problem: Option<String>,
    pub(crate) primary: Option<String>,
    pub(crate) ballot: u32,
    pub(crate) flush: u64,
    pub(crate) backups: Vec<Member>,
    /// Only a running primary has these.
    pub(crate) repair: Option<Repair>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Serving,
    /// For a backup or the registry.
    Waiting,
    Failed,
    Stopped,
    /// Its primary is on another host, or has crashed.
    Elsewhere,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub address: Address,
    pub state: MemberState,
    pub problem: Option<String>,
    /// The flushes that it is known to lack.
    pub lag_flushes: u64,
    /// What has been written since the last that it confirmed.
    pub lag_bytes: u64,
    pub repaired_pages: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Current,
    Behind,
    Away,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Repair {
    /// False while the primary's copy is known to lack pages.
    pub is_whole: bool,
    /// How many times every page of every copy has been checked.
    pub scrubs: u64,
    pub checked_pages: u64,
    pub repaired_pages: u64,
    /// Those that no copy has, as far as the last scrub or this one has found.
    pub lost_pages: u64,
    pub failed_requests: u64,
}

impl Member {
    fn away(address: &Address) -> Self {
        let (address, state) = (address.clone(), MemberState::Away);
        Self {
            address,
            state,
            problem: None,
            lag_flushes: 0,
            lag_bytes: 0,
            repaired_pages: 0,
        }
    }
}

impl Status {
    pub(crate) fn new(volume: &Volume, record: &Record, state: State) -> Self {
        Self {
            name: volume.key.name.clone(),
            size: volume.key.size,
            registry: volume.key.registry.clone(),
            state,
            problem: None,
            primary: record.primary.clone(),
            ballot: record.ballot,
            flush: record.base.flush,
            backups: record.backups.iter().map(Member::away).collect(),
            repair: None,
        }
    }

    /// It changes nothing, and fences nobody.
    pub fn of(volume: &Volume) -> Result<Self> {
        let record = volume.registry().and_then(|it| it.read());
        let sockets = volume.status_sockets().into_iter();
        // With no registry, a primary that runs here still knows.
        let mut sockets =
            sockets.filter(|it| !record.as_ref().is_ok_and(|record| record.ballot != it.0));
        let ask = |(_, socket): (_, std::path::PathBuf)| {
            let stream = with_short_path(&socket, UnixStream::connect).ok()?;
            stream.set_read_timeout(Some(PATIENCE)).ok()?;
            serde_json::from_reader(std::io::BufReader::new(stream.take(MIB))).ok()
        };
        match sockets.find_map(ask) {
            Some(status) => Ok(status),
            None => Ok(Self::without_primary(
                volume,
                &record.map_err(|it| volume.named(it))?,
            )),
        }
    }

    fn without_primary(volume: &Volume, record: &Record) -> Self {
        let state = if record.primary.is_some() {
            State::Elsewhere
        } else {
            State::Stopped
        };
        let (mut status, tls) = (Self::new(volume, record, state), Tls::new(&volume.key));
        let ask = |address| Link::open(address, &tls, None).map(|it| it.welcome);
        let answers: Vec<_> = record.backups.iter().map(ask).collect();
        let witnesses = answers
            .iter()
            .flatten()
            .filter(|it| record.witnesses.contains(&it.witness.id));
        let roots = witnesses
            .filter_map(|it| it.witness.root)
            .chain([record.base]);
        let root = roots
            .max_by_key(|it| it.stamp())
            .expect("there is the base");
        status.flush = root.flush;
        for (member, answer) in status.backups.iter_mut().zip(answers) {
            match answer.as_ref().map(|it| it.headers.first()) {
                Ok(header) if Header::holds_of(header, &root) >= root.entry.nonce => {
                    member.state = MemberState::Current
                }
                Ok(header) => {
                    member.state = MemberState::Behind;
                    member.lag_flushes = root
                        .flush
                        .saturating_sub(header.map_or(0, |it| it.root.flush));
                }
                Err(error) => member.problem = Some(error.to_string()),
            }
        }
        status
    }
}

impl Display for Status {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let mut row = |label: &str, text: String| writeln!(to, "{label:<9} {}", printable(&text));
        let because = |problem: &Option<String>| {
            problem
                .as_ref()
                .map(|it| format!(": {it}"))
                .unwrap_or_default()
        };
        row(
            "volume",
            format!(
                "{}, {} MiB, at flush {}",
                self.name,
                self.size / MIB,
                self.flush
            ),
        )?;
        let state = match self.state {
            State::Serving => "serving",
            State::Waiting => "waiting",
            State::Failed => "failed",
            State::Stopped => "stopped",
            State::Elsewhere => "attached on another host, or crashed",
        };
        row("state", format!("{state}{}", because(&self.problem)))?;
        let is_file = self.registry.is_empty();
        row(
            "registry",
            if is_file {
                "a private file".into()
            } else {
                self.registry.join(", ")
            },
        )?;
        if let Some(primary) = &self.primary {
            row("primary", format!("{primary}, with ballot {}", self.ballot))?;
        }
        for backup in &self.backups {
            let Member {
                address,
                lag_flushes,
                lag_bytes,
                repaired_pages,
                ..
            } = backup;
            let state = match backup.state {
                MemberState::Current => "current",
                MemberState::Behind => "behind",
                MemberState::Away => "away",
            };
            let lag = format!(
                "lag {lag_flushes} flushes and {lag_bytes} bytes, {repaired_pages} pages repaired"
            );
            row(
                "backup",
                format!("{address}, {lag}, {state}{}", because(&backup.problem)),
            )?;
        }
        self.repair.iter().try_for_each(|it| {
            let Repair {
                scrubs,
                checked_pages,
                repaired_pages,
                lost_pages,
                ..
            } = it;
            let copy = if it.is_whole { "" } else { "under way, " };
            let pages = format!(
                "{checked_pages} pages checked, {repaired_pages} repaired, {lost_pages} lost"
            );
            row("repair", format!("{copy}{scrubs} scrubs, {pages}"))
        })
    }
}
