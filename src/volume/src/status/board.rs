//! Where a primary's threads note how things stand. No I/O waits under its lock, so a status always comes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind};

use super::{Member, MemberState, Repair, State, Status};
use crate::link::Address;
use crate::{Event, Log};

pub struct Board {
    status: Mutex<Status>,
    log: Log,
    /// Why it serves no more.
    end: OnceLock<Error>,
    first_failure: OnceLock<Error>,
    /// Where one page is bad, more may be.
    pub wants_scrub: AtomicBool,
    /// Set when a repair could not be written.
    pub has_unrepaired: AtomicBool,
}

impl Board {
    pub fn new(mut status: Status, log: Log) -> Self {
        status.repair = Some(Repair::default());
        let (status, end, first_failure) = (status.into(), OnceLock::new(), OnceLock::new());
        Self {
            status,
            log,
            end,
            first_failure,
            wants_scrub: false.into(),
            has_unrepaired: false.into(),
        }
    }

    pub fn status(&self) -> Status {
        let mut status = lock(&self.status).clone();
        if let Some(error) = self.end.get() {
            (status.state, status.problem) = (State::Failed, Some(error.to_string()));
        } else if status.problem.is_some()
            || status
                .backups
                .iter()
                .any(|it| it.state != MemberState::Current)
        {
            status.state = State::Waiting;
        }
        status
    }

    pub fn named(&self, error: Error) -> Error {
        error.context(format!("volume \"{}\"", lock(&self.status).name))
    }

    pub fn warn(&self, error: Error) {
        (self.log)(Event::Warning(self.named(error)));
    }

    pub fn say(&self, text: &str) {
        (self.log)(Event::Notice(self.named(Error::new(text)).to_string()));
    }

    /// Every request fails from here on.
    pub fn end(&self, why: Error) -> Error {
        if self.end.set(why.clone()).is_ok() {
            self.warn(why.clone());
        }
        why
    }

    pub fn ending(&self) -> Option<Error> {
        self.end.get().cloned()
    }

    pub fn first_failure(&self) -> Option<Error> {
        self.first_failure.get().cloned()
    }

    pub fn request_failed(&self, error: &Error) {
        let _ = self.first_failure.set(error.clone());
        // A guest can repeat it without end.
        if self
            .repair(|it| bump(&mut it.failed_requests, 1))
            .is_power_of_two()
            && self.end.get() != Some(error)
        {
            self.warn(error.clone().context("a request has failed"));
        }
    }

    /// What keeps it waiting, apart from a backup.
    pub fn set_problem(&self, problem: Option<Error>) {
        let text = problem.as_ref().map(Error::to_string);
        if std::mem::replace(&mut lock(&self.status).problem, text.clone()) != text {
            problem
                .into_iter()
                .for_each(|it| self.warn(it.context("flushes wait")));
        }
    }

    pub fn repair<T>(&self, change: impl FnOnce(&mut Repair) -> T) -> T {
        change(lock(&self.status).repair.get_or_insert_default())
    }

    /// In a backup's copy, or in the primary's.
    pub fn repaired(&self, backup: Option<&Address>, pages: usize) {
        match backup {
            Some(address) => drop(self.member(address, |it| bump(&mut it.repaired_pages, pages))),
            None => {
                let (total, is_whole) =
                    self.repair(|it| (bump(&mut it.repaired_pages, pages), it.is_whole));
                if is_whole && !self.wants_scrub.swap(true, SeqCst) && total == pages as u64 {
                    self.warn(Error::new(
                        "its copy has been changed, and is repaired from a backup",
                    ));
                }
            }
        }
    }

    pub fn repair_failed(&self, error: Error) {
        if !self.has_unrepaired.swap(true, SeqCst) {
            self.warn(error.context("cannot repair its copy"));
        }
    }

    pub fn set_backups(&self, addresses: &[Address]) {
        let members = &mut lock(&self.status).backups;
        let member = |address: &Address| {
            (members.iter().find(|it| it.address == *address).cloned())
                .unwrap_or_else(|| Member::away(address))
        };
        *members = addresses.iter().map(member).collect();
    }

    fn member<T>(&self, address: &Address, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        lock(&self.status)
            .backups
            .iter_mut()
            .find(|it| it.address == *address)
            .map(change)
    }

    pub fn backup_failed(&self, address: &Address, error: Error) {
        if error.kind() == ErrorKind::Busy {
            self.end(error);
            return;
        }
        let problem = Some(error.to_string());
        let is_new = self.member(address, |it| {
            it.state = MemberState::Away;
            std::mem::replace(&mut it.problem, problem.clone()) != problem
        });
        if is_new == Some(true) {
            self.warn(error.context(format!("it waits for its backup {address}")));
        }
    }

    pub fn backup_is_behind(&self, address: &Address, flushes: u64) {
        self.member(address, |it| {
            (it.state, it.lag_flushes) = (MemberState::Behind, flushes)
        });
    }

    pub fn backup_is_current(&self, address: &Address) {
        let problem = self.member(address, |it| {
            (it.state, it.lag_flushes) = (MemberState::Current, 0);
            it.problem.take()
        });
        if problem.flatten().is_some() {
            self.say(&format!("its backup {address} is back"));
        }
    }

    pub fn written(&self, bytes: usize) {
        lock(&self.status)
            .backups
            .iter_mut()
            .for_each(|it| it.lag_bytes += bytes as u64);
    }

    pub fn flushed(&self, flush: u64) {
        let mut status = lock(&self.status);
        status.flush = flush;
        status.backups.iter_mut().for_each(|it| it.lag_bytes = 0);
    }
}

fn bump(counter: &mut u64, by: usize) -> u64 {
    *counter += by as u64;
    *counter
}
