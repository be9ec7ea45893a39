//! `jumpjack snapshot inspect`: what a file of a snapshot is. It shows nothing of the guest's secrets.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};

use super::chain::Scrutiny;
use super::load::{cannot_use, open_memory_file};
use super::marks::{MAGIC, Marks, Stamp};
use super::{MemorySource, Snapshot, snapshot_version};
use crate::arch::vm;

type Facts = Vec<(&'static str, String)>;

/// Subjects and what there is to say of them, for a state file or a memory file.
pub fn describe_snapshot_file(path: &Path) -> Result<Facts> {
    let file = File::from(InputFile::open(path)?);
    let is_ours =
        |marks: &Marks| !marks.is_format_1() || [MAGIC, Stamp::BLANK].contains(&marks.label.stamp);
    // The journal in a state file may have marks at any place.
    match (Snapshot::read(path), Marks::found_in(&file).filter(is_ours)) {
        (Ok(snapshot), _) => Ok(describe_state(&snapshot, snapshot_version(path)?)),
        (Err(_), Some(marks)) => describe_memory(&file, &marks),
        (Err(error), None) => Err(error),
    }
}

/// Fails as a load of these two files would, for all that is not the host's.
pub fn check_snapshot(state: &Path, memory: &Path) -> Result<()> {
    let snapshot = Snapshot::read(state)?.matching(&MemorySource::File(memory.into()));
    let setup = snapshot.setup();
    let sizes = [
        &setup["machine-config"]["mem_size_mib"],
        &setup["memory-hotplug"]["total_size_mib"],
    ];
    let mib = (sizes.iter().filter_map(|it| it.as_u64())).fold(0, u64::saturating_add);
    let check = || match snapshot.needs_memory_file() {
        true => {
            let lock = open_memory_file(memory, mib)?;
            snapshot.check_memory(lock.file(), Scrutiny::Every)
        }
        false => Ok::<_, Error>(()),
    };
    check().context(|| cannot_use(memory))
}

fn describe_state(snapshot: &Snapshot, format: u32) -> Facts {
    let kind = match &snapshot.state.chain {
        Some(chain) if chain.length > 0 => format!("diff {} since {}", chain.length, chain.origin),
        _ => "whole".into(),
    };
    let memory = &snapshot.state.setup["machine-config"]["mem_size_mib"];
    let mut facts = vec![
        ("file", format!("state, format {format}")),
        ("snapshot", format!("{}, {kind}", snapshot.state.stamp)),
        (
            "age",
            format!("{} s", vm::age(&snapshot.state.vm).as_secs()),
        ),
        ("vCPUs", snapshot.state.vcpus.len().to_string()),
        ("memory", format!("{memory} MiB")),
        ("randomization", snapshot.randomization().mode.to_string()),
    ];
    let drives = snapshot.state.setup["drives"]
        .as_array()
        .into_iter()
        .flatten();
    facts.extend(drives.map(|it| {
        (
            "drive",
            format!("{} at {}", it["drive_id"], it["path_on_host"]),
        )
    }));
    let pmem = snapshot.state.setup["pmem"]
        .as_array()
        .into_iter()
        .flatten();
    facts.extend(pmem.map(|it| ("pmem", format!("{} at {}", it["id"], it["path_on_host"]))));
    if let Some(journal) = &snapshot.journal {
        let kib = journal.length >> 10;
        let fact = format!("{kib} KiB of pages, which may not have reached the memory file");
        facts.push(("journal", fact));
    }
    facts
}

fn describe_memory(file: &File, marks: &Marks) -> Result<Facts> {
    let (status, stamp) = (file.metadata()?, marks.stamp());
    let kind = if marks.lacks_base() {
        "a diff that needs a base"
    } else if marks.is_lone_diff() {
        "a diff that needs no base"
    } else if marks.last_sound() == stamp {
        "whole"
    } else {
        "merged in part or by another program; give its state file too, to check it"
    };
    let format = if marks.is_format_1() { 1 } else { 2 };
    let (mib, kib) = (status.len() >> 20, status.blocks() / 2);
    let mut facts = vec![
        ("file", format!("memory, format {format}")),
        ("snapshot", format!("{stamp}, {kind}")),
        ("memory", format!("{mib} MiB, with {kib} KiB on the disk")),
    ];
    let parents = marks.label.parents().filter(|_| marks.is_lone_diff());
    facts.extend(parents.map(|parent| ("follows", parent.to_string())));
    Ok(facts)
}
