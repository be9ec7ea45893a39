//! Becoming the primary. It reads one page of the disk, however large that is.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Error, ErrorKind, Result};

use super::{Shared, State};
use crate::ballots::{Latest, Record};
use crate::cipher::Cipher;
use crate::copy::{Access, Copy};
use crate::format::{Ballot, Header, PAGE, Page, Root};
use crate::link::Link;
use crate::pages::Pages;
use crate::registry::Registry;
use crate::status::{self, Board, Status};
use crate::tls::Tls;
use crate::tree::Tree;
use crate::{Log, Volume};

/// For a fenced primary to notice, even if a backup holds it up.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(20);
const MAX_DESCRIPTION: usize = 1024;
const RECOVER: &str =
    "put the right copy back; or `jumpjack volume recover` gets at the newest state that is left";

pub(super) fn take_over(volume: &Volume, log: Log) -> Result<Shared> {
    let (registry, cipher) = (volume.registry()?, Cipher::new(&volume.key));
    // What can be refused without a ballot is, since taking one fences a primary that may be well.
    let record = registry.read()?;
    let is_alone = record.backups.is_empty() && record.witnesses.is_empty();
    let copy = volume.open_copy(if is_alone {
        Access::Write
    } else {
        Access::Create
    });
    let copy = copy.map_err(|it| it.help("check the data folder, or give another with --data"))?;
    let description = describe(&copy);
    let locked = copy.lock();
    if record.primary.as_ref() != Some(&description) {
        locked.clone()?;
    }
    let is_recent = copy
        .headers()
        .first()
        .is_some_and(|it| it.root.flush >= record.base.flush);
    if is_alone && !is_recent && !has_top(&copy, &cipher, &record.base) {
        return Err(rolled_back(&copy, &record.base, &[]));
    }

    let record = registry.update(|it| {
        it.claim(&description);
        Ok(())
    })?;
    let began = Instant::now();
    while let Err(error) = copy.lock() {
        if began.elapsed() > HAND_OVER_PATIENCE {
            return Err(error.context("the primary that it has fenced does not let go"));
        }
        thread::sleep(PAUSE);
    }
    let board = Arc::new(Board::new(
        Status::new(volume, &record, status::State::Serving),
        log,
    ));
    let (mut pages, tls) = (
        Pages::new(cipher, copy, board.clone()),
        Tls::new(&volume.key),
    );
    let root = find_latest(&registry, &mut pages, &tls, record.ballot);
    let root = root.inspect_err(|_| {
        // It is only for the status.
        let _ = registry.update(|it| Ok(it.check(record.ballot).map(|()| it.primary = None)?));
    })?;
    // Before it is read from, so that no later primary can choose an earlier state.
    registry.update(|it| Ok(it.commit(root, &[])?))?;

    let holds = Header::holds_of(pages.copy.headers().first(), &root);
    board.flushed(root.flush);
    let mut state = State {
        tree: Tree::new(pages.copy.geometry.top(), root.entry, root.ballot),
        pages,
        confirmed: root,
        is_dirty: false,
        version: root.version,
        writer: root.writer,
        lacks_since: None,
        losses: 0,
    };
    state.set_lack((holds < root.entry.nonce).then_some(holds));
    Ok(Shared {
        volume: volume.clone(),
        registry,
        tls,
        ballot: root.ballot,
        board,
        turn: ().into(),
        membership: ().into(),
        state: state.into(),
        changed: Default::default(),
        requests: 0.into(),
        is_stopping: false.into(),
    })
}

fn describe(copy: &Copy) -> String {
    let folder = copy.path.parent().expect("it is in one");
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let mut text = format!(
        "{}:{}",
        rustix::system::uname().nodename().to_string_lossy(),
        folder.display()
    );
    text.truncate(text.floor_char_boundary(MAX_DESCRIPTION));
    text
}

fn has_top(copy: &Copy, cipher: &Cipher, root: &Root) -> bool {
    let page = Page {
        id: copy.geometry.top(),
        entry: root.entry,
    };
    crate::pages::load_whole(copy, cipher, &[page], &mut [0; PAGE])
}

/// Waits until it is proved, and some copy has its top node.
fn find_latest(registry: &Registry, pages: &mut Pages, tls: &Tls, ballot: Ballot) -> Result<Root> {
    let mut pause = PAUSE;
    loop {
        pages.set_backups(&registry.read()?.backups);
        for address in pages.absent() {
            match Link::open(&address, tls, Some(ballot)) {
                Ok(link) => pages.add(link),
                Err(error) if error.kind() == ErrorKind::Busy => {
                    return Err(outranked(&registry.read()?, ballot));
                }
                Err(error) => pages.board.backup_failed(&address, error),
            }
        }
        // The old primary may have handed its root over meanwhile.
        let record = registry.read()?;
        pages.set_backups(&record.backups);
        let answers: Vec<_> = pages.links.iter().map(|it| &it.welcome.witness).collect();
        match record.latest(ballot, &answers)? {
            Latest::Proved(root) => {
                // A copy is never more than one flush ahead of the state that can be proved.
                let is_ahead = |it: &Root| it.stamp() > (record.base.ballot, root.flush + 1);
                if claimed(&pages.copy, &pages.links).any(|it| is_ahead(&it)) {
                    return Err(outranked(&record, ballot));
                }

                let top = Page {
                    id: pages.copy.geometry.top(),
                    entry: root.entry,
                };
                match pages.gather(&[top], &mut [0; PAGE]) {
                    Ok(lost) if lost.is_empty() => return Ok(root),
                    Ok(_) => return Err(rolled_back(&pages.copy, &root, &pages.links)),
                    Err(_) => {}
                }
            }
            Latest::Unprovable => {
                return Err(Error::new(format!(
                    "all members that knew its latest state have crashed at once or been removed, so a rollback to {} or later would not show",
                    record.base.describe()
                ))
                .with_kind(ErrorKind::Invalid)
                .help("add back a backup that still runs; or, after a power cut, go on with `jumpjack volume recover NAME --accept-rollback`"));
            }
            Latest::Unknown => {}
        }
        thread::sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(500));
    }
}

fn outranked(record: &Record, ballot: Ballot) -> Error {
    match record.check(ballot) {
        Err(fenced) => fenced.into(),
        Ok(()) => Error::new("its registry has gone back in time: a member has seen later states")
            .with_kind(ErrorKind::Invalid)
            .help("if it was restored from a backup, go on with `jumpjack volume recover NAME --accept-rollback`"),
    }
}

/// The roots in the copies' headers.
fn claimed(copy: &Copy, links: &[Link]) -> impl Iterator<Item = Root> {
    let theirs = links.iter().flat_map(|it| it.welcome.headers.clone());
    copy.headers().into_iter().chain(theirs).map(|it| it.root)
}

fn rolled_back(copy: &Copy, latest: &Root, links: &[Link]) -> Error {
    let place = if links.is_empty() {
        format!("{:?}", copy.path)
    } else {
        "every copy".into()
    };
    let cause = match claimed(copy, links).max_by_key(Root::stamp) {
        Some(newest) if newest.flush < latest.flush => {
            format!("{place} has been rolled back to {}", newest.describe())
        }
        _ => format!("{place} has been changed or damaged"),
    };
    Error::new(format!("{cause}; the latest is {}", latest.describe()))
        .with_kind(ErrorKind::Invalid)
        .help(RECOVER)
}
