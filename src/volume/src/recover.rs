//! Getting at the newest authentic state of a volume whose freshness cannot be proved.

use std::cmp::Reverse;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use jumpjack_base::output::{PRIVATE, fill_atomically};
use jumpjack_error::{Context, Error, ErrorKind, Result};

use crate::ballots::Record;
use crate::cipher::{Cipher, random};
use crate::copy::{Access, bytes_of};
use crate::format::{Ballot, Nonce, PAGE, Page, Root};
use crate::link::Link;
use crate::pages::{Fault, Pages};
use crate::status::{Board, State, Status};
use crate::tls::Tls;
use crate::walk::Walk;
use crate::{Event, Log, Volume};

/// What was found.
pub struct Recovered {
    /// Such as "flush 7, of 2027-01-01T12:00:00Z".
    pub state: String,
    /// A later one that there has been, and that no copy has.
    pub lost_state: Option<String>,
    /// How much of the disk depends on pages that no copy has.
    pub damaged_bytes: u64,
}

/// The copies that can be reached, and the states that are known to have been.
struct Survey {
    pages: Pages,
    /// The newest first.
    roots: Vec<Root>,
    is_complete: bool,
}

impl Volume {
    /// Writes a raw image to the new file `output`, with zeros for what is damaged. It changes nothing else.
    pub fn export(&self, output: &Path, log: Log) -> Result<Recovered> {
        let export = || {
            if output.symlink_metadata().is_ok() {
                return Err(Error::new(format!("{output:?} exists"))
                    .with_kind(ErrorKind::Busy)
                    .help("name a new file"));
            }
            let folder = output.parent().filter(|it| !it.as_os_str().is_empty());
            let folder = folder
                .unwrap_or(".".as_ref())
                .canonicalize()
                .context(|| format!("cannot write {output:?}"))?;
            if self
                .data()
                .canonicalize()
                .is_ok_and(|it| folder.starts_with(it))
            {
                return Err(Error::new(
                    "the image is not encrypted, and the data folder is not trusted",
                )
                .help("write it elsewhere"));
            }
            let record = self
                .folder
                .exists()
                .then(|| self.registry()?.find())
                .transpose();
            let record = record.inspect_err(|it| log(Event::Warning(self.named(it.clone()))));
            let record = record.unwrap_or_default().flatten().unwrap_or_default();
            let mut survey = Survey::take(self, &record, Access::Read, None, log)?;
            let (root, recovered) = survey.choose()?;
            let written = fill_atomically(output, PRIVATE, |file| {
                file.set_len(self.size())?;
                let write = |page: &Page, bytes: &[u8]| file.write_all_at(bytes, page.id.offset());
                survey
                    .read_all(&root, write)
                    .map(drop)
                    .map_err(io::Error::other)
            });
            written
                .context(|| format!("cannot write {output:?}"))
                .help("name a file on a disk with room")?;
            Ok(recovered)
        };
        export().map_err(|it| self.named(it))
    }

    /// Makes it the latest state, so that the volume can be used again. It fences any primary.
    pub fn accept_rollback(&self, log: Log) -> Result<Recovered> {
        let accept = || {
            let registry = self.registry()?;
            let found = registry.find()?;
            if found.is_none() {
                let error = Error::new(
                    "its record is lost, and with it the list of any backups, which may have later states",
                );
                log(Event::Warning(self.named(error.help("add them with `jumpjack volume members`, and recover again before you attach it"))));
            }
            // The registry may have been lost, or be older than the members.
            let first = Survey::take(self, &found.unwrap_or_default(), Access::Create, None, drop)?;
            let promised = first
                .pages
                .links
                .iter()
                .map(|it| it.welcome.witness.promised);
            let highest = promised
                .chain(first.roots.iter().map(|it| it.ballot))
                .max()
                .unwrap_or(0);
            drop(first);
            let record = registry.replace(&mut |old| {
                let mut record = old.cloned().unwrap_or_default();
                record.ballot = record.ballot.max(highest);
                record.claim("a recovery");
                Ok(record)
            });
            let (record, ballot) = record.map(|it| (it.clone(), it.ballot))?;
            let mut survey = Survey::take(self, &record, Access::Create, Some(ballot), log)?;
            let (root, recovered) = survey.choose()?;
            let era = if survey.is_complete && recovered.lost_state.is_none() {
                root.era
            } else {
                ballot
            };
            // No guest that has seen a later state may go on with this one.
            let root = Root {
                ballot,
                era,
                version: random(),
                writer: Default::default(),
                ..root
            };
            survey.pages.copy.sync()?;
            registry.update(|record| {
                record.primary = None;
                Ok(record.commit(root, &[])?)
            })?;
            Ok(recovered)
        };
        accept().map_err(|it| self.named(it))
    }
}

impl Survey {
    fn take(
        volume: &Volume,
        record: &Record,
        access: Access,
        ballot: Option<Ballot>,
        log: Log,
    ) -> Result<Self> {
        let copy = volume
            .open_copy(access)
            .help("give the folder of any member's copy with --data")?;
        copy.lock()?;
        let mut roots: Vec<_> = copy.headers().iter().map(|it| it.root).collect();
        // A record that was made up for a lost one has no state.
        roots.extend(Some(record.base).filter(|it| *it != Root::default()));
        let board = Arc::new(Board::new(
            Status::new(volume, record, State::Stopped),
            drop,
        ));
        let mut pages = Pages {
            repairs: false,
            ..Pages::new(Cipher::new(&volume.key), copy, board)
        };
        let tls = Tls::new(&volume.key);
        for address in &record.backups {
            match Link::open(address, &tls, ballot) {
                Ok(link) => {
                    roots.extend(
                        link.welcome
                            .headers
                            .iter()
                            .map(|it| it.root)
                            .chain(link.welcome.witness.root),
                    );
                    pages.backups.push(address.clone());
                    pages.links.push(link);
                }
                Err(error) => {
                    let error =
                        error.context(format!("its backup {address} may have a newer state"));
                    log(Event::Warning(volume.named(error)));
                }
            }
        }
        roots.sort_by_key(|it| Reverse(it.stamp()));
        roots.dedup_by_key(|it| it.entry);
        Ok(Self {
            is_complete: pages.links.len() == record.backups.len(),
            pages,
            roots,
        })
    }

    fn choose(&mut self) -> Result<(Root, Recovered)> {
        let (mut best, top) = (None::<(Root, u64)>, self.pages.copy.geometry.top());
        for root in self.roots.clone() {
            // A power cut can leave a flush half done, and the one before it whole.
            if best.is_some_and(|(best, damaged)| damaged == 0 || root.flush + 1 != best.flush) {
                break;
            }
            let page = Page {
                id: top,
                entry: root.entry,
            };
            if self
                .pages
                .gather(&[page], &mut [0; PAGE])
                .map_err(Fault::into_error)?
                .is_empty()
            {
                let damaged = self.read_all(&root, |_, _| Ok(()))?;
                best = best.filter(|it| it.1 <= damaged).or(Some((root, damaged)));
            }
        }
        let (root, damaged_bytes) = best.ok_or_else(|| {
            Error::new(format!(
                "no authentic state of it is left in {:?}",
                self.pages.copy.path
            ))
            .with_kind(ErrorKind::Invalid)
            .help("give the folder of another member's copy, or of a saved one, with --data")
        })?;
        let lost_state = Some(self.roots[0])
            .filter(|it| it.entry != root.entry)
            .map(|it| it.describe());
        Ok((
            root,
            Recovered {
                state: root.describe(),
                lost_state,
                damaged_bytes,
            },
        ))
    }

    /// Gives `take` each block that is left, and returns how many bytes are not.
    fn read_all(
        &mut self,
        root: &Root,
        mut take: impl FnMut(&Page, &[u8]) -> io::Result<()>,
    ) -> Result<u64> {
        let (mut walk, mut damaged) = (Walk::new(&self.pages, Nonce::default()), 0);
        let mut visit = |pages: &mut Pages, batch: &[Page]| {
            let mut sealed = vec![0; batch.len() * PAGE];
            pages.gather(batch, &mut sealed)?;
            for (at, page) in batch.iter().enumerate() {
                let bytes = &mut sealed[bytes_of(at..at + 1)];
                match pages.cipher.open(page, bytes) {
                    true if page.id.level == 0 => take(page, bytes).map_err(Error::from)?,
                    true => {}
                    false => damaged += page.id.span(),
                }
            }
            Ok(())
        };
        while walk
            .step(&mut self.pages, root.entry, &mut visit)
            .map_err(Fault::into_error)?
        {}
        Ok(damaged)
    }
}
