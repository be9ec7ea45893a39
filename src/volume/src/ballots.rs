//! Who may write, and which state is the latest. These rules do no I/O, so a model checker runs them too.
//!
//! A flush is done once the registry has its root, or every witness has. A new primary first takes a
//! higher ballot, which closes the registry to the old one. It then has a witness promise that ballot,
//! which closes the other way, and only then asks what the latest root is.

use jumpjack_nbd::Token;
use serde::{Deserialize, Serialize};

use crate::format::{Ballot, Root};
use crate::link::Address;

/// A later primary has taken over.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fenced;

/// What the registry holds of a volume.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    /// The highest that has been given out.
    pub ballot: Ballot,
    /// With no witnesses, this is the latest root.
    pub base: Root,
    /// The backups, by the names that last only as long as their memory, that are given each later root.
    pub witnesses: Vec<Token>,
    /// Where the user wants backups.
    pub backups: Vec<Address>,
    /// The host and the copy of the ballot's holder, until that stops.
    pub primary: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Latest {
    Proved(Root),
    /// A backup that has not answered may know.
    Unknown,
    /// All who knew have lost their memory.
    Unprovable,
}

impl Record {
    pub fn claim(&mut self, primary: &str) -> Ballot {
        self.ballot = self.ballot.checked_add(1).expect("each takes a sync");
        self.primary = Some(primary.into());
        self.ballot
    }

    /// `answers` are from backups, as they were once they had promised `ballot`.
    pub fn latest(&self, ballot: Ballot, answers: &[&Witness]) -> Result<Latest, Fenced> {
        self.check(ballot)?;
        let witnesses = || answers.iter().filter(|it| self.witnesses.contains(&it.id));
        if !self.witnesses.is_empty() && witnesses().next().is_none() {
            return Ok(match answers.len() < self.backups.len() {
                true => Latest::Unknown,
                false => Latest::Unprovable,
            });
        }
        let roots = witnesses().filter_map(|it| it.root).chain([self.base]);
        let root = roots.max_by_key(Root::stamp).expect("there is the base");
        // Under the new ballot, it outranks any later root that a silent backup has been left with.
        Ok(Latest::Proved(Root { ballot, ..root }))
    }

    pub fn check(&self, ballot: Ballot) -> Result<(), Fenced> {
        (self.ballot == ballot).then_some(()).ok_or(Fenced)
    }

    /// Records the latest root, and who is given the next ones. With no witnesses, the registry is.
    pub fn commit(&mut self, root: Root, witnesses: &[Token]) -> Result<(), Fenced> {
        self.check(root.ballot)?;
        (self.base, self.witnesses) = (root, witnesses.into());
        Ok(())
    }

    /// For a primary that has been fenced: it may be the last to know the latest root.
    pub fn hand_over(&mut self, root: Root) {
        if self.base.ballot == root.ballot && !self.witnesses.is_empty() {
            (self.base, self.witnesses) = (root, Vec::new());
        }
    }
}

/// A backup's memory.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Witness {
    pub id: Token,
    pub promised: Ballot,
    pub root: Option<Root>,
}

impl Witness {
    pub fn new(id: Token) -> Self {
        Self {
            id,
            promised: 0,
            root: None,
        }
    }

    pub fn promise(&mut self, ballot: Ballot) -> Result<(), Fenced> {
        self.promised = (ballot >= self.promised).then_some(ballot).ok_or(Fenced)?;
        Ok(())
    }

    pub fn accept(&mut self, root: Root) -> Result<(), Fenced> {
        self.promise(root.ballot)?;
        self.root = self.root.into_iter().chain([root]).max_by_key(Root::stamp);
        Ok(())
    }
}
