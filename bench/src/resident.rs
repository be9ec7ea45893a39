//! A monitor's resident memory, less its guest's RAM.
//!
//! The areas in `smaps` do not tell the two apart: advice splits the guest's RAM into several, and
//! Linux merges its ends with any like neighbour, such as a thread's heap. So the RAM is found by
//! its content, and where an area is only partly RAM, the rest is counted page by page.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PAGE: u64 = 4096;
/// Where in a guest's RAM Linux finds ACPI's root, and how that begins.
const LANDMARK: (u64, &[u8; 8]) = (0xe_0000, b"RSD PTR ");
/// In `pagemap`: present, and mapped once, which the shared page of zeros is not.
const OWN_PAGE: u64 = 1 << 63 | 1 << 56;

pub struct Resident {
    pub total_mib: f64,
    /// What monitors cannot share. The rest is pages of files, such as the program's.
    pub anonymous_mib: f64,
}

#[derive(Default)]
struct Area {
    addresses: Range<u64>,
    could_be_ram: bool,
    resident: u64,
    anonymous: u64,
}

/// `process` is a child of ours, whose guest has `ram_size` bytes in one piece.
pub fn beside_guest_ram(process: u32, ram_size: u64) -> io::Result<Resident> {
    let path = |name| format!("/proc/{process}/{name}");
    let areas = parse(&fs::read_to_string(path("smaps"))?).ok_or(io::ErrorKind::InvalidData)?;
    let ram = find_ram(&areas, &File::open(path("mem"))?, ram_size)?;
    let pagemap = File::open(path("pagemap"))?;
    let (mut total, mut anonymous) = (0, 0);
    for area in areas {
        let Range { start, end } = area.addresses;
        if end <= ram.start || ram.end <= start {
            total += area.resident;
            anonymous += area.anonymous;
        } else {
            let edges = own_bytes(&pagemap, start..ram.start)? + own_bytes(&pagemap, ram.end..end)?;
            total += edges;
            anonymous += edges;
        }
    }
    let mib = |bytes| bytes as f64 / f64::from(1 << 20);
    Ok(Resident {
        total_mib: mib(total),
        anonymous_mib: mib(anonymous),
    })
}

fn parse(smaps: &str) -> Option<Vec<Area>> {
    let mut areas: Vec<Area> = Vec::new();
    let address = |text| u64::from_str_radix(text, 16).ok();
    let bytes = |kib: &str| Some(kib.parse::<u64>().ok()? << 10);
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", kib, _] => areas.last_mut()?.resident = bytes(kib)?,
            ["Anonymous:", kib, _] => areas.last_mut()?.anonymous = bytes(kib)?,
            [range, rights, ..] if !range.ends_with(':') => {
                let (start, end) = range.split_once('-')?;
                areas.push(Area {
                    addresses: address(start)?..address(end)?,
                    could_be_ram: rights.starts_with("rw"),
                    ..Area::default()
                });
            }
            _ => {}
        }
    }
    Some(areas)
}

fn find_ram(areas: &[Area], memory: &File, size: u64) -> io::Result<Range<u64>> {
    let joins = |a: &Area, b: &Area| {
        a.could_be_ram && b.could_be_ram && a.addresses.end == b.addresses.start
    };
    let stretches = areas.chunk_by(joins).filter(|it| it[0].could_be_ram);
    let mut starts = stretches.flat_map(|stretch| {
        let last = stretch[stretch.len() - 1]
            .addresses
            .end
            .saturating_sub(size);
        (stretch[0].addresses.start / PAGE..=last / PAGE).map(|page| page * PAGE)
    });
    let start = starts.find(|start| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, start + LANDMARK.0).is_ok() && &bytes == LANDMARK.1
    });
    let start = start.ok_or_else(|| io::Error::other("no mapping looks like the guest's RAM"))?;
    Ok(start..start + size)
}

fn own_bytes(pagemap: &File, addresses: Range<u64>) -> io::Result<u64> {
    let mut bytes = 0;
    for page in addresses.start / PAGE..addresses.end / PAGE {
        let mut entry = [0; 8];
        pagemap.read_exact_at(&mut entry, page * 8)?;
        bytes += PAGE * u64::from(u64::from_le_bytes(entry) & OWN_PAGE == OWN_PAGE);
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use memmap2::{Advice, MmapMut};

    use super::*;
    use crate::stopwatch::size;

    #[test]
    fn ram_is_left_out_however_it_is_split_and_its_merged_neighbours_are_not() {
        const MIB: usize = 1 << 20;
        let mut mapping = MmapMut::map_anon(80 * MIB).unwrap();
        mapping
            .advise_range(Advice::DontDump, 20 * MIB, 8 * MIB)
            .unwrap();
        let ram = &mut mapping[8 * MIB..72 * MIB];
        ram.fill(1);
        ram[size(LANDMARK.0)..][..8].copy_from_slice(LANDMARK.1);
        let own = || {
            beside_guest_ram(std::process::id(), 64 << 20)
                .unwrap()
                .anonymous_mib
        };
        let before = own();
        mapping[..8 * MIB].fill(1);
        mapping[72 * MIB..].fill(1);
        std::hint::black_box(&mapping);
        let added = own() - before;
        assert!(
            before < 32.0 && (12.0..20.0).contains(&added),
            "{before} {added}"
        );
    }
}
