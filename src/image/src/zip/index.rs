//! The list of entries at a zip's end, which is checked as a whole before anything is unpacked.

use jumpjack_error::{Context, Error, Result};
use libc::{S_IFDIR, S_IFLNK, S_IFMT};
use rawzip::{MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ReaderAt, ZipLocator};

use super::entry::Entry;
use super::source::{Source, is_host_fault};
use super::{FIRST_ENTRY, MAX_FILES, damaged, refused, too_large, too_many_files};
use crate::quoted;

/// Lambda's limit. An entry that unpacks to more than it declares is stopped there, and refused.
const MAX_UNZIPPED: u64 = 262_144_000;
/// For paths and the targets of links, which are held in memory.
const MAX_NAMES_MIB: u64 = 32;
const CUT: &str = "it is not a zip, or its end is cut off";

pub fn read(source: Source) -> Result<Vec<Entry>> {
    let mut buffer = vec![0; MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = (ZipLocator::new().locate_in_reader(source, &mut buffer, source.length))
        .map_err(|(_, error)| unreadable(error, CUT))?;
    let (mut records, mut entries) = (archive.entries(&mut buffer), Vec::new());
    let mut totals = Totals::default();
    while let Some(record) = (records.next_entry())
        .map_err(|error| unreadable(error, "the zip's list of entries is damaged"))?
    {
        let entry = (archive.get_entry(record.wayfinder()))
            .map_err(|error| unreadable(error, "it is not where the zip's list says"))
            .and_then(|local| Entry::new(&record, local.compressed_data_range()))
            .context(|| quoted(record.file_path().as_bytes()))?;
        totals.add(&entry)?;
        entries.push(entry);
    }
    // Old writers let a count of 16 bits wrap around, or stop at its top.
    let (declared, found) = (archive.entries_hint(), entries.len() as u64);
    if ![found, found & 0xffff, found.min(0xffff)].contains(&declared) {
        return Err(damaged(format!(
            "the zip declares {declared} entries, and lists {found}"
        )));
    }
    check_start(source, &entries)?;
    check_apart(&entries, archive.directory_offset())?;
    if entries.iter().all(|entry| entry.mode & S_IFMT == S_IFDIR) {
        return Err(refused(
            "the zip is empty: it holds no file",
            "zip the function's files, as with `zip -r function.zip .`",
        ));
    }
    Ok(entries)
}

#[derive(Default)]
struct Totals {
    entries: usize,
    unzipped: u64,
    names: u64,
}

impl Totals {
    fn add(&mut self, entry: &Entry) -> Result<()> {
        self.entries += 1;
        self.unzipped = self.unzipped.saturating_add(entry.length);
        self.names += entry.path.len() as u64;
        if entry.mode & S_IFMT == S_IFLNK {
            self.names += entry.length;
        }
        if self.entries > MAX_FILES {
            Err(too_many_files())
        } else if self.unzipped > MAX_UNZIPPED {
            Err(too_large(format!(
                "the zip's unzipped size is more than the limit of {MAX_UNZIPPED} bytes"
            )))
        } else if self.names > MAX_NAMES_MIB << 20 {
            Err(too_large(format!(
                "the zip's paths and links take more than the limit of {MAX_NAMES_MIB} MiB"
            )))
        } else {
            Ok(())
        }
    }
}

/// In a zip that is cut, the last end mark may be that of a jar or a wheel inside it.
fn check_start(source: Source, entries: &[Entry]) -> Result<()> {
    let mut start = [0; FIRST_ENTRY.len()];
    source.read_exact_at(&mut start, 0)?;
    if start == FIRST_ENTRY && entries.iter().all(|entry| entry.header != 0) {
        return Err(damaged(
            "the zip's list lacks its first entry: its end is cut off, or another zip follows it",
        ));
    }
    Ok(())
}

/// Entries that share bytes would have them unpacked again and again.
fn check_apart(entries: &[Entry], list: u64) -> Result<()> {
    let mut in_order: Vec<_> = entries.iter().collect();
    in_order.sort_by_key(|entry| entry.header);
    let next_starts = in_order.iter().skip(1).map(|next| next.header);
    let mut pairs = in_order.iter().zip(next_starts.chain([list]));
    match pairs.find(|(entry, next)| entry.packed.end > *next) {
        Some((entry, _)) => Err(damaged(format!(
            "{} overlaps another entry, or the zip's list of entries",
            quoted(&entry.path)
        ))),
        None => Ok(()),
    }
}

fn unreadable(error: rawzip::Error, how: &str) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) if is_host_fault(&error) => error.into(),
        _ => damaged(how),
    }
}
