//! Cutting the text into units that can move by themselves.
//!
//! Every input section is a span, and so is every range that the kernel tests addresses against,
//! such as `__sched_text_start..__sched_text_end`. Spans that overlap become one unit. A span whose
//! end has a name also takes the byte there, so that each name lies inside exactly one unit.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::Path;

use super::link_map::{InputSection, TextMap};
use super::objects::{TextSection, text_sections};
use super::{Linked, refuse};
use crate::address::SLOT_SIZE;
use crate::bytes::{index, word};
use crate::error::Result;
use crate::prepare::Census;
use crate::shuffle::{MAX_ALIGNMENT, Site, TRAP, Unit};

const BOOT_CODE: &str = ".head.text";
const ENTRY_CODE: &str = ".entry.text";
/// Two thunks whose addresses must differ in just the bits that make a branch predictor confuse them.
const PINNED_THUNKS: &str = "__x86.rethunk_";
/// These ranges only group code for profilers. As blocks, they would keep all cold code in one order.
const GROUPINGS: [&str; 6] = [
    "__split_text_start",
    "__split_text_end",
    "__unlikely_text_start",
    "__unlikely_text_end",
    "__hot_text_start",
    "__hot_text_end",
];

pub(super) struct Text {
    /// Where units can go, spare room included.
    pub offsets: Range<usize>,
    pub units: Vec<Unit>,
    pub census: Census,
}

impl Text {
    /// The number of the unit that holds `offset`, from 1, or 0 for what stays in place.
    pub fn owner(&self, offset: usize) -> Option<usize> {
        if !self.offsets.contains(&offset) {
            return Some(0);
        }
        let number = self
            .units
            .partition_point(|unit| unit.start as usize <= offset);
        self.units[..number]
            .last()
            .filter(|unit| unit.offsets().contains(&offset))
            .map(|_| number)
    }
}

struct Span {
    offsets: Range<usize>,
    alignment: u64,
    functions: usize,
    code: usize,
}

pub(super) fn cut(linked: &Linked, map: &TextMap, folder: &Path) -> Result<Text> {
    let offsets = |section: &InputSection| {
        let start = linked.offset(section.address);
        start..start.saturating_add(index(section.size))
    };
    check_map(linked, map, offsets)?;
    let movable = movable(linked, map, offsets)?;
    if movable.is_empty()
        || movable.end > linked.kernel.loaded.len()
        || movable.contains(&linked.kernel.image.entry)
    {
        return Err(refuse(
            "its boot code and entry code are not where they are expected",
        ));
    }

    let mut census = Census::default();
    let mut spans = marked_ranges(linked, map, &movable)?;
    let mut objects = Objects {
        folder,
        read: HashMap::new(),
    };
    for section in &map.sections {
        let Range { start, end } = offsets(section);
        census.code += word(end - start);
        if !movable.contains(&start) {
            *fixed_count(&mut census, section.name) += word(end - start);
            continue;
        }
        let found = objects.find(section)?;
        let offsets = start..end + usize::from(found.end_is_named);
        spans.push(Span {
            offsets,
            alignment: found.alignment,
            functions: found.functions,
            code: end - start,
        });
    }

    let spans = join_overlapping(spans);
    census.in_blocks = word(
        spans
            .iter()
            .filter(|span| span.functions > 1)
            .map(|span| span.code)
            .sum(),
    );
    let units = to_units(linked, &spans, &movable)?;
    Ok(Text {
        offsets: movable,
        units,
        census,
    })
}

/// The text but for the boot code, the entry code and the thunks beside that. Page table isolation
/// shows every process the whole 2 MiB page of the entry code, so no function moves into it.
fn movable(
    linked: &Linked,
    map: &TextMap,
    offsets: impl Fn(&InputSection) -> Range<usize>,
) -> Result<Range<usize>> {
    let symbol = |name| (linked.symbol(name)).ok_or_else(|| refuse(format!("it has no {name}")));
    let end_of = |is_pinned: fn(&str) -> bool| {
        let pinned = map.sections.iter().filter(|it| is_pinned(it.name));
        pinned.map(|it| offsets(it).end).max().unwrap_or(0)
    };
    let entry = symbol("__entry_text_start")?;
    let entry_page = entry - entry % index(SLOT_SIZE);
    if entry_page > 0 {
        return Ok(end_of(|name| name == BOOT_CODE)..entry_page);
    }
    // The entry code comes first. A section that touches its end stays too, since that end has a name.
    let pinned_end = end_of(|name| name == ENTRY_CODE || name.contains(PINNED_THUNKS));
    let mut starts = map.sections.iter().map(|it| offsets(it).start);
    let end = symbol("_etext")?;
    Ok(starts.find(|&start| start > pinned_end).unwrap_or(end)..end)
}

fn check_map(
    linked: &Linked,
    map: &TextMap,
    offsets: impl Fn(&InputSection) -> Range<usize>,
) -> Result<()> {
    let in_order = map
        .sections
        .windows(2)
        .all(|pair| offsets(&pair[0]).end <= offsets(&pair[1]).start);
    let inside = map
        .sections
        .iter()
        .all(|section| offsets(section).end <= linked.kernel.loaded.len());
    let agrees = map
        .markers
        .iter()
        .all(|(name, address)| linked.addresses.get(name) == Some(address));
    if !in_order || !inside || !agrees {
        return Err(refuse("vmlinux.map is from another build"));
    }
    // Without -ffunction-sections, a C file's functions share its plain .text.
    let plain = map
        .sections
        .iter()
        .filter(|section| section.name == ".text")
        .map(|section| section.size)
        .sum::<u64>();
    if plain * 2 >= map.sections.iter().map(|section| section.size).sum() {
        return Err(refuse("it was not built with function sections"));
    }
    Ok(())
}

fn fixed_count<'a>(census: &'a mut Census, section: &str) -> &'a mut u32 {
    match section {
        BOOT_CODE => &mut census.boot,
        ENTRY_CODE => &mut census.entry,
        _ if section.contains(PINNED_THUNKS) => &mut census.pinned_thunks,
        _ => &mut census.behind_entry,
    }
}

fn marked_ranges(linked: &Linked, map: &TextMap, movable: &Range<usize>) -> Result<Vec<Span>> {
    let inside: HashMap<&str, usize> = map
        .markers
        .iter()
        .map(|&(name, address)| (name, linked.offset(address)))
        .filter(|(_, offset)| movable.contains(offset))
        .collect();
    let partner = |name: &str, own: &str, other: &str| {
        inside.get(format!("{}{other}", name.strip_suffix(own)?).as_str())
    };
    let span = |start, end: usize| Span {
        offsets: start..end + 1,
        alignment: 1,
        functions: 0,
        code: 0,
    };
    if let Some(name) = linked.used(&GROUPINGS).first() {
        return Err(refuse(format!(
            "its use of the linker script's symbol {name} is not understood"
        )));
    }
    let mut spans = Vec::new();
    for (name, &start) in &inside {
        match partner(name, "_start", "_end") {
            _ if GROUPINGS.contains(name) => spans.push(span(start, start)),
            Some(&end) if start <= end => spans.push(span(start, end)),
            None if partner(name, "_end", "_start").is_some() => {}
            _ => {
                return Err(refuse(format!(
                    "the linker script's symbol {name} is not understood"
                )));
            }
        }
    }
    Ok(spans)
}

struct Objects<'a> {
    folder: &'a Path,
    read: HashMap<&'a str, HashMap<(String, u64), TextSection>>,
}

impl<'a> Objects<'a> {
    fn find(&mut self, section: &InputSection<'a>) -> Result<TextSection> {
        let sections = match self.read.entry(section.object) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(text_sections(self.folder, section.object)?),
        };
        let found = sections.get(&(section.name.to_owned(), section.size));
        let found = found.filter(|found| section.address.is_multiple_of(found.alignment));
        found.copied().ok_or_else(|| {
            refuse(format!(
                "{} has changed since vmlinux.map was written",
                section.object
            ))
        })
    }
}

fn join_overlapping(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by_key(|span| span.offsets.start);
    spans.dedup_by(|next, joined| {
        let overlaps = next.offsets.start < joined.offsets.end;
        if overlaps {
            joined.offsets.end = joined.offsets.end.max(next.offsets.end);
            joined.alignment = joined.alignment.max(next.alignment);
            joined.functions += next.functions;
            joined.code += next.code;
        }
        overlaps
    });
    spans
}

fn to_units(linked: &Linked, spans: &[Span], movable: &Range<usize>) -> Result<Vec<Unit>> {
    if spans.len() >> Site::UNIT_BITS != 0 {
        return Err(refuse(format!(
            "it has more than the limit of {} functions",
            1 << Site::UNIT_BITS
        )));
    }
    let check_padding = |gap: Range<usize>| match linked.kernel.loaded.get(gap) {
        Some(padding) if padding.iter().all(|&byte| byte == TRAP) => Ok(()),
        _ => Err(refuse(
            "its text holds bytes that vmlinux.map does not account for",
        )),
    };
    let mut units = Vec::new();
    let mut end = movable.start;
    for span in spans {
        check_padding(end..span.offsets.start)?;
        // The linker script aligns some ranges by itself, which shows only in the gap before them.
        let alignment =
            index(span.alignment).max((span.offsets.start - end + 1).next_power_of_two());
        if alignment > MAX_ALIGNMENT as usize {
            return Err(refuse(format!(
                "some of its code is aligned to more than {MAX_ALIGNMENT} bytes"
            )));
        }
        units.push(Unit {
            start: word(span.offsets.start),
            size: word(span.offsets.len()),
            alignment: word(alignment),
        });
        end = span.offsets.end;
    }
    check_padding(end..movable.end)?;
    Ok(units)
}
