//! The agreed state of a function, and changes to it as replicas report them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_init::state::{FOLDER, Head, Kind, MAX_ENTRIES, MAX_PIECE};

/// A file, a folder or a link.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    pub mode: u16,
    pub bytes: Bytes,
}

/// Entries by their paths. Those of a state are never `Removed`.
pub type Entries = BTreeMap<Arc<[u8]>, Entry>;

/// It is a tree that a guest's folder can hold.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct State(Entries);

impl Entry {
    pub fn head(&self, path: &[u8]) -> Head {
        let size = self.bytes.len().try_into().unwrap_or(u32::MAX);
        Head {
            path: path.into(),
            kind: self.kind,
            mode: self.mode,
            size,
        }
    }
}

/// As a guest would name it, and safe to show.
pub fn shown(path: &[u8]) -> String {
    format!("{FOLDER}/{}", String::from_utf8_lossy(path).escape_debug())
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(cause).with_kind(ErrorKind::Invalid)
}

/// From the records that a guest has sent.
pub fn parse(mut records: &[u8]) -> Result<Entries> {
    let (malformed, mut entries) = (|| invalid("its records are malformed"), Entries::new());
    while let Some(head) = Head::read(&mut records).map_err(|_| malformed())? {
        let is_next = entries
            .last_key_value()
            .is_none_or(|(last, _)| **last < *head.path);
        let bytes = records
            .get(..head.size as usize)
            .filter(|_| is_next && entries.len() < 2 * MAX_ENTRIES);
        // A copy, since a slice would keep all the others in memory.
        let bytes = Bytes::copy_from_slice(bytes.ok_or_else(malformed)?);
        records.advance(bytes.len());
        entries.insert(
            head.path.into(),
            Entry {
                kind: head.kind,
                mode: head.mode,
                bytes,
            },
        );
    }
    Ok(entries)
}

/// The records of `entries`, in pieces that fit a message. Large files are not copied.
pub fn pieces(entries: &Entries) -> Vec<Bytes> {
    let (mut pieces, mut small) = (Vec::<Bytes>::new(), Vec::new());
    for (path, entry) in entries {
        entry.head(path).write(&mut small).expect("it is valid");
        let is_small = entry.bytes.len() < MAX_PIECE / 4;
        small.extend_from_slice(if is_small { &entry.bytes } else { &[] });
        if !is_small || small.len() > MAX_PIECE / 2 {
            pieces.push(std::mem::take(&mut small).into());
        }
        let starts = (0..entry.bytes.len())
            .step_by(MAX_PIECE)
            .filter(|_| !is_small);
        pieces
            .extend(starts.map(|it| entry.bytes.slice(it..entry.bytes.len().min(it + MAX_PIECE))));
    }
    pieces.extend((!small.is_empty()).then(|| small.into()));
    pieces
}

impl State {
    /// Fails unless the result is a tree that fits `limit`.
    pub fn with(&self, changes: &Entries, limit: u32) -> Result<Self> {
        let mut entries = self.0.clone();
        for (path, entry) in changes {
            match entry.kind {
                Kind::Removed => entries.remove(path),
                _ => entries.insert(path.clone(), entry.clone()),
            };
        }
        for (path, entry) in &entries {
            let parent = path
                .iter()
                .rposition(|&it| it == b'/')
                .map(|it| &path[..it]);
            if parent.is_some_and(|it| entries.get(it).is_none_or(|it| it.kind != Kind::Folder)) {
                return Err(invalid(format!("{} is in no folder", shown(path))));
            }
            if !entry.head(path).is_valid() || entry.kind == Kind::Link && entry.bytes.contains(&0)
            {
                return Err(invalid(format!(
                    "{} has a name or a target that the state cannot keep",
                    shown(path)
                )));
            }
        }
        let state = Self(entries);
        state.check_size(limit).map(|()| state)
    }

    pub fn check_size(&self, limit: u32) -> Result<()> {
        match (self.0.len(), self.size()) {
            (count, _) if count > MAX_ENTRIES => Err(invalid(format!(
                "the state has more than {MAX_ENTRIES} entries"
            ))),
            (_, size) if size > limit.into() => {
                let cause = format!(
                    "the state takes {} KiB, and its limit is {}",
                    size >> 10,
                    limit >> 10
                );
                Err(invalid(cause).help("raise the function's state"))
            }
            _ => Ok(()),
        }
    }

    /// As the guest's tmpfs counts it.
    pub fn size(&self) -> u64 {
        self.0
            .values()
            .map(|it| it.kind.room(it.bytes.len() as u64))
            .sum()
    }

    pub fn entries(&self) -> &Entries {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(all: &[(&str, Kind, usize)]) -> Entries {
        let entry = |&(path, kind, size): &(&str, _, _)| {
            (
                path.as_bytes().into(),
                Entry {
                    kind,
                    mode: 0o644,
                    bytes: vec![b'x'; size].into(),
                },
            )
        };
        all.iter().map(entry).collect()
    }

    #[test]
    fn records_of_any_size_come_back_as_they_were_sent() {
        let names: Vec<_> = (0..40).map(|it| format!("d/{it}")).collect();
        let files = (0..)
            .zip(&names)
            .map(|(number, name)| (&**name, Kind::File, number * number * 500));
        let all = entries(
            &[("d", Kind::Folder, 0), ("d.link", Kind::Link, 3)]
                .into_iter()
                .chain(files)
                .collect::<Vec<_>>(),
        );
        let sent = pieces(&all);
        assert!(sent.iter().all(|it| (1..=MAX_PIECE).contains(&it.len())));
        assert_eq!(
            State::default()
                .with(&parse(&sent.concat()).unwrap(), 32 << 20)
                .unwrap()
                .0,
            all
        );
    }

    #[test]
    fn changes_that_no_folder_could_have_had_are_refused() {
        let state = State::default()
            .with(
                &entries(&[("d", Kind::Folder, 0), ("d/f", Kind::File, 1)]),
                8192,
            )
            .unwrap();
        for change in [
            ("../f", Kind::File, 0),
            ("/f", Kind::File, 0),
            ("d//f", Kind::File, 0),
            ("d/.", Kind::Folder, 0),
            ("d", Kind::Link, 4),
            ("d", Kind::Removed, 0),
            ("d/f/g", Kind::File, 0),
            ("e", Kind::Folder, 1),
            ("g", Kind::File, 4097),
        ] {
            let records = pieces(&entries(&[change])).concat();
            assert!(
                parse(&records)
                    .and_then(|it| state.with(&it, 8192))
                    .is_err(),
                "{change:?}"
            );
        }
        let record = pieces(&entries(&[("f", Kind::File, 9)])).concat();
        assert!(parse(&record[..record.len() - 1]).is_err() && parse(&record.repeat(2)).is_err());
    }
}
