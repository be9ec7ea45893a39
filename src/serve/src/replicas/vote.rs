//! What replicas are given, what they say, and where that differs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest as _, Sha256};

use super::state::{self, Entry, shown};
use crate::call::Fault;

pub type Digest = [u8; 32];

/// How much of what all replicas agree on is quoted before a difference.
const CONTEXT: usize = 40;

/// A call, as every replica gets it, at first and in a replay.
#[derive(Debug, PartialEq)]
pub struct Input {
    pub id: String,
    /// Since 1970.
    pub time: Duration,
    /// Each ends in CRLF.
    pub headers: String,
    pub event: Bytes,
}

impl Input {
    pub fn size(&self) -> usize {
        self.id.len() + self.headers.len() + self.event.len()
    }
}

#[derive(Debug, Clone)]
pub enum Operation {
    Call(Arc<Input>),
    /// Report the changes to the state since the last of these.
    Compare,
}

#[derive(Clone)]
pub enum Said {
    Answer {
        is_error: bool,
        payload: Bytes,
    },
    /// Records, as yet unchecked.
    Changes(Bytes),
    /// It has ended in place of an answer.
    Fault(Fault),
}

#[derive(Clone)]
pub struct Vote {
    /// The host's, of all that was said.
    pub digest: Digest,
    pub said: Said,
}

impl Vote {
    pub fn new(said: Said) -> Self {
        let (kind, bytes) = match &said {
            Said::Answer { is_error, payload } => (u8::from(*is_error), payload.clone()),
            Said::Changes(records) => (2, records.clone()),
            Said::Fault(Fault::Reported(payload)) => (3, payload.clone()),
            Said::Fault(fault) => (
                4,
                format!("{} {}", fault.outcome().name(), fault.cause()).into(),
            ),
        };
        Self {
            digest: Sha256::new()
                .chain_update([kind])
                .chain_update(bytes)
                .finalize()
                .into(),
            said,
        }
    }
}

/// Why `votes` have no quorum of `needed`. Of their answers it quotes only what so many have in common,
/// since the rest may be an intruder's, or give a layout away. Of their states it gives one path.
pub fn first_difference(votes: &[Vote], needed: usize) -> String {
    let (mut answers, mut changes) = (Vec::new(), Vec::new());
    for vote in votes {
        match &vote.said {
            Said::Answer { is_error, payload } => answers.push((*is_error, &payload[..])),
            Said::Changes(records) => changes.push(state::parse(records).unwrap_or_default()),
            Said::Fault(_) => {}
        }
    }
    if answers.len() + changes.len() < needed {
        return format!(
            "{} of them ended or stalled",
            votes.len() - answers.len() - changes.len()
        );
    }
    if answers.iter().any(|it| it.0 != answers[0].0) {
        return "some gave an error, and some a response".into();
    }
    if !answers.is_empty() {
        return format!(
            "they first differ at {} of the response",
            place(answers.iter().map(|it| it.1), true)
        );
    }
    let differs = |path: &&Arc<[u8]>| {
        changes
            .iter()
            .any(|it| it.get(*path) != changes[0].get(*path))
    };
    let Some(path) = changes.iter().flat_map(|it| it.keys().find(differs)).min() else {
        return "some sent malformed records".into();
    };
    let versions: Option<Vec<&Entry>> = changes.iter().map(|it| it.get(path)).collect();
    match versions.filter(|all| {
        all.iter()
            .all(|it| (it.kind, it.mode) == (all[0].kind, all[0].mode))
    }) {
        // A file is not the caller's to see.
        Some(all) => format!(
            "they first differ at {} of {}",
            place(all.iter().map(|it| &it.bytes[..]), false),
            shown(path)
        ),
        None => format!(
            "they first differ at {}, which not all have changed in the same way",
            shown(path)
        ),
    }
}

fn place<'a>(texts: impl Iterator<Item = &'a [u8]>, quotes: bool) -> String {
    let shared = |one: &'a [u8], other: &[u8]| {
        &one[..one.iter().zip(other).take_while(|it| it.0 == it.1).count()]
    };
    let common = texts.reduce(shared).unwrap_or_default();
    match String::from_utf8_lossy(&common[common.len().saturating_sub(CONTEXT)..]) {
        before if quotes && !before.is_empty() => {
            format!("byte {}, after `{before}`,", common.len())
        }
        _ => format!("byte {}", common.len()),
    }
}
