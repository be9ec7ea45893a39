//! Reading and writing pages on all copies: each is checked, and a bad one is replaced by a good one.

use std::sync::Arc;

use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_nbd::Token;
use zerocopy::IntoBytes;

use crate::cipher::Cipher;
use crate::copy::{Copy, bytes_of};
use crate::format::{Node, PAGE, Page, PageId, empty_node};
use crate::link::{Address, Link};
use crate::status::Board;
use crate::wire::Request;

pub enum Fault {
    /// It takes a backup that is away.
    Wait,
    /// No copy has that page.
    Lost(PageId),
    Failed(Error),
}

impl Fault {
    /// For a caller that cannot wait.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Wait => Error::new("it needs a backup that is away")
                .with_kind(ErrorKind::Unavailable)
                .help("try again when its backups run"),
            Self::Lost(id) => {
                let place = match id.level {
                    0 => format!("block {}", id.index),
                    _ => format!(
                        "the table of the {} KiB at byte {}",
                        id.span() >> 10,
                        id.offset()
                    ),
                };
                Error::new(format!(
                    "{place} has been changed or rolled back, and no copy has it"
                ))
                .with_kind(ErrorKind::Invalid)
                .help("put the right copy back, or get the rest out with `jumpjack volume recover`")
            }
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Pages {
    pub cipher: Arc<Cipher>,
    pub copy: Arc<Copy>,
    /// Whether what a backup gives is also written to `copy`.
    pub repairs: bool,
    /// Those that there should be, and the connections to them.
    pub backups: Vec<Address>,
    pub links: Vec<Link>,
    /// Whether every backup is connected, current and a witness. Writes and flushes wait for that.
    pub is_ready: bool,
    pub board: Arc<Board>,
}

impl Pages {
    /// With no backups yet.
    pub fn new(cipher: Cipher, copy: Copy, board: Arc<Board>) -> Self {
        let (cipher, copy, backups, links) = (cipher.into(), copy.into(), Vec::new(), Vec::new());
        Self {
            cipher,
            copy,
            repairs: true,
            backups,
            links,
            is_ready: true,
            board,
        }
    }

    pub fn set_backups(&mut self, backups: &[Address]) {
        if self.backups != backups {
            self.links.retain(|it| backups.contains(&it.address));
            (self.backups, self.is_ready) = (backups.into(), false);
            self.board.set_backups(backups);
        }
    }

    pub fn absent(&self) -> Vec<Address> {
        let is_absent = |address: &&Address| self.links.iter().all(|it| it.address != **address);
        self.backups.iter().filter(is_absent).cloned().collect()
    }

    /// Unless the list has changed since it was opened.
    pub fn add(&mut self, link: Link) {
        let twin = self
            .links
            .iter()
            .find(|it| it.welcome.witness.id == link.welcome.witness.id);
        if let Some(twin) = twin {
            let error = Error::new(format!("it is the same backup as {}", twin.address));
            self.board.backup_failed(
                &link.address,
                error.help("remove one with `jumpjack volume members`"),
            );
        } else if self.absent().contains(&link.address) {
            self.links.push(link);
        }
    }

    /// In an order that does not depend on when they connected.
    pub fn witnesses(&self) -> Vec<Token> {
        let mut ids: Vec<_> = self.links.iter().map(|it| it.welcome.witness.id).collect();
        ids.sort_unstable();
        ids
    }

    /// A link on which `work` fails is dropped.
    pub fn on_links(&mut self, mut work: impl FnMut(&mut Link) -> Result<()>) {
        self.links.retain_mut(|link| {
            let done = work(link).map_err(|error| self.board.backup_failed(&link.address, error));
            self.is_ready &= done.is_ok();
            done.is_ok()
        });
    }

    /// Returns once each backup has done it, or is dropped.
    pub fn tell_all(&mut self, request: &Request) {
        self.on_links(|link| link.ask(request));
        self.on_links(Link::await_done);
    }

    /// Fills `sealed` with the pages as they were written, and gives the places of those that no copy has.
    pub fn gather(&mut self, pages: &[Page], sealed: &mut [u8]) -> Result<Vec<usize>, Fault> {
        self.copy.read(pages, sealed);
        let (cipher, copy, board) = (self.cipher.clone(), self.copy.clone(), self.board.clone());
        let is_bad = |&at: &usize| !cipher.is_authentic(&pages[at], &sealed[bytes_of(at..at + 1)]);
        let mut bad: Vec<_> = (0..pages.len()).filter(is_bad).collect();
        if bad.is_empty() {
            return Ok(bad);
        }
        let mut mended = vec![
            Page {
                entry: Default::default(),
                ..pages[0]
            };
            pages.len()
        ];
        self.on_links(|link| {
            let wanted: Vec<_> = bad.iter().map(|&at| pages[at]).collect();
            let fetched = link.fetch(&wanted)?;
            let mut fetched = fetched.chunks(PAGE);
            bad.retain(|&at| {
                let good = fetched
                    .next()
                    .filter(|it| cipher.is_authentic(&pages[at], it));
                good.inspect(|it| {
                    sealed[bytes_of(at..at + 1)].copy_from_slice(it);
                    mended[at] = pages[at];
                })
                .is_none()
            });
            Ok(())
        });
        for (slot, run) in copy.runs(&mended).into_iter().filter(|_| self.repairs) {
            // The reader has its pages either way.
            match copy.write_slots(slot, &sealed[bytes_of(run.clone())]) {
                Ok(()) => board.repaired(None, run.len()),
                Err((_, error)) => board.repair_failed(error),
            }
        }
        match bad.is_empty() || self.links.len() == self.backups.len() {
            true => Ok(bad),
            false => Err(Fault::Wait),
        }
    }

    /// Their contents, in the clear.
    pub fn load(&mut self, pages: &[Page], bytes: &mut [u8]) -> Result<(), Fault> {
        if load_whole(&self.copy, &self.cipher, pages, bytes) {
            return Ok(());
        }
        self.gather(pages, bytes)?;
        let mut each = pages.iter().zip(bytes.chunks_mut(PAGE));
        each.try_for_each(|(page, bytes)| {
            self.cipher
                .open(page, bytes)
                .then_some(())
                .ok_or(Fault::Lost(page.id))
        })
    }

    pub fn load_node(&mut self, page: Page) -> Result<Box<Node>, Fault> {
        let mut node = empty_node();
        self.load(&[page], node.as_mut_bytes()).map(|()| node)
    }

    /// Writes to every copy. A failure comes with the number of pages that were written before it.
    pub fn store(&mut self, pages: &[Page], sealed: &[u8]) -> Result<(), (usize, Error)> {
        for (slot, run) in self.copy.runs(pages) {
            let written = self.copy.write_slots(slot, &sealed[bytes_of(run.clone())]);
            let end = written
                .as_ref()
                .map_or_else(|it| run.start + it.0, |()| run.end);
            self.on_links(|link| link.store(slot, &sealed[bytes_of(run.start..end)]));
            written.map_err(|it| (end, it.1))?;
        }
        Ok(())
    }

    /// Sends a backup those of the `sealed` pages that are at the `places`.
    pub fn send(
        &mut self,
        to: &Address,
        pages: &[Page],
        sealed: &[u8],
        places: impl Iterator<Item = usize>,
    ) {
        let mut chosen = vec![
            Page {
                entry: Default::default(),
                ..pages[0]
            };
            pages.len()
        ];
        places.for_each(|at| chosen[at] = pages[at]);
        let runs = self.copy.runs(&chosen);
        self.on_links(|link| {
            let runs = if link.address == *to { &runs[..] } else { &[] };
            runs.iter()
                .try_for_each(|(slot, run)| link.store(*slot, &sealed[bytes_of(run.clone())]))
        });
        self.board
            .repaired(Some(to), runs.iter().map(|it| it.1.len()).sum());
    }
}

/// The quick way, which needs no lock. Says whether this copy had them all.
pub fn load_whole(copy: &Copy, cipher: &Cipher, pages: &[Page], bytes: &mut [u8]) -> bool {
    copy.read(pages, bytes);
    (pages.iter().zip(bytes.chunks_mut(PAGE))).all(|(page, bytes)| cipher.open(page, bytes))
}
