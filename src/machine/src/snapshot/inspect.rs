//! `jumpjack snapshot inspect`: what a file of a snapshot is. It shows nothing of the guest's secrets.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};
use serde::Serialize;
use serde_json::Value;

use super::chain::Scrutiny;
use super::load::{cannot_use, open_memory_file};
use super::marks::{MAGIC, Marks, Stamp};
use super::{MemorySource, Snapshot, snapshot_version};
use crate::arch::vm;

/// A field that this sort of file does not have is `None` or empty. docs/snapshots.md lists them.
#[derive(Default, Serialize)]
pub struct Facts {
    file: &'static str,
    format: u32,
    snapshot: String,
    kind: Kind,
    diff_number: Option<u64>,
    origin: Option<String>,
    follows: Vec<String>,
    age_seconds: Option<u64>,
    vcpus: Option<usize>,
    memory_mib: u64,
    disk_kib: Option<u64>,
    journal_kib: Option<u64>,
    randomization: Option<String>,
    drives: Vec<Device>,
    pmem: Vec<Device>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    Whole,
    Diff,
    DiffWithoutBase,
    Unverified,
}

#[derive(Serialize)]
struct Device {
    id: Value,
    path: Value,
}

/// For a state file or a memory file.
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
    let state = &snapshot.state;
    let chain = state.chain.as_ref().filter(|chain| chain.length > 0);
    let devices = |list: &str, id: &str| {
        let device = |body: &Value| Device {
            id: body[id].clone(),
            path: body["path_on_host"].clone(),
        };
        state.setup[list]
            .as_array()
            .into_iter()
            .flatten()
            .map(device)
            .collect()
    };
    Facts {
        file: "state",
        format,
        snapshot: state.stamp.to_string(),
        kind: chain.map_or(Kind::Whole, |_| Kind::Diff),
        diff_number: chain.map(|it| it.length.into()),
        origin: chain.map(|it| it.origin.to_string()),
        age_seconds: Some(vm::age(&state.vm).as_secs()),
        vcpus: Some(state.vcpus.len()),
        memory_mib: state.setup["machine-config"]["mem_size_mib"]
            .as_u64()
            .unwrap_or_default(),
        journal_kib: snapshot.journal.as_ref().map(|it| it.length >> 10),
        randomization: Some(snapshot.randomization().mode.to_string()),
        drives: devices("drives", "drive_id"),
        pmem: devices("pmem", "id"),
        ..Facts::default()
    }
}

fn describe_memory(file: &File, marks: &Marks) -> Result<Facts> {
    let (status, stamp) = (file.metadata()?, marks.stamp());
    let kind = if marks.lacks_base() {
        Kind::Diff
    } else if marks.is_lone_diff() {
        Kind::DiffWithoutBase
    } else if marks.last_sound() == stamp {
        Kind::Whole
    } else {
        Kind::Unverified
    };
    let parents = marks.label.parents().filter(|_| marks.is_lone_diff());
    Ok(Facts {
        file: "memory",
        format: if marks.is_format_1() { 1 } else { 2 },
        snapshot: stamp.to_string(),
        kind,
        follows: parents.map(|parent| parent.to_string()).collect(),
        memory_mib: status.len() >> 20,
        disk_kib: Some(status.blocks() / 2),
        ..Facts::default()
    })
}

impl Facts {
    /// Subjects, and what there is to say of them to a person.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let kind = match (&self.kind, self.diff_number.zip(self.origin.as_ref())) {
            (_, Some((number, origin))) => &format!("diff {number} since {origin}"),
            (Kind::Whole, _) => "whole",
            (Kind::Diff, _) => "a diff that needs a base",
            (Kind::DiffWithoutBase, _) => "a diff that needs no base",
            (Kind::Unverified, _) => {
                "merged in part or by another program; give its state file too, to check it"
            }
        };
        let on_disk = self
            .disk_kib
            .map(|kib| format!(", with {kib} KiB on the disk"));
        let mut lines = vec![
            ("file", format!("{}, format {}", self.file, self.format)),
            ("snapshot", format!("{}, {kind}", self.snapshot)),
        ];
        lines.extend(self.age_seconds.map(|it| ("age", format!("{it} s"))));
        lines.extend(self.vcpus.map(|it| ("vCPUs", it.to_string())));
        lines.push((
            "memory",
            format!("{} MiB{}", self.memory_mib, on_disk.unwrap_or_default()),
        ));
        lines.extend(self.randomization.clone().map(|it| ("randomization", it)));
        for (subject, devices) in [("drive", &self.drives), ("pmem", &self.pmem)] {
            lines.extend(
                devices
                    .iter()
                    .map(|it| (subject, format!("{} at {}", it.id, it.path))),
            );
        }
        let journal =
            |kib| format!("{kib} KiB of pages, which may not have reached the memory file");
        lines.extend(self.journal_kib.map(|it| ("journal", journal(it))));
        lines.extend(self.follows.iter().map(|it| ("follows", it.clone())));
        lines
    }
}
