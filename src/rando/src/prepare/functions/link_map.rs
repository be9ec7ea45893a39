//! The `.text` part of the map that GNU ld writes: which input section went where.

use super::refuse;
use crate::error::Result;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct InputSection<'a> {
    pub name: &'a str,
    pub object: &'a str,
    pub address: u64,
    pub size: u64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct TextMap<'a> {
    /// In address order; none is empty.
    pub sections: Vec<InputSection<'a>>,
    /// The symbols that the linker script defines, with their addresses.
    pub markers: Vec<(&'a str, u64)>,
}

pub(super) fn parse(map: &str) -> Result<TextMap<'_>> {
    let mut lines = map
        .lines()
        .zip(1..)
        .skip_while(|(line, _)| !line.starts_with(".text "));
    if lines.next().is_none() {
        return Err(refuse(
            "vmlinux.map has no .text section in the format of GNU ld",
        ));
    }
    let mut text = TextMap::default();
    // A long section name has a line to itself.
    let mut waiting_name = None;
    for (line, number) in lines {
        if line.starts_with(|first: char| !first.is_whitespace()) {
            return Ok(text);
        }
        let unknown = || refuse(format!("line {number} of vmlinux.map is not understood"));
        let hex = |field: &str| {
            field
                .strip_prefix("0x")
                .and_then(|digits| u64::from_str_radix(digits, 16).ok())
                .ok_or_else(unknown)
        };
        let fields: Vec<&str> = waiting_name
            .take()
            .into_iter()
            .chain(line.split_whitespace())
            .collect();
        match fields[..] {
            [] => {}
            [first, ..] if first.starts_with('*') || first == "[!provide]" => {}
            [name] if name.starts_with('.') => waiting_name = Some(name),
            [name, address, size, object] if name.starts_with('.') => {
                let section = InputSection {
                    name,
                    object,
                    address: hex(address)?,
                    size: hex(size)?,
                };
                if section.size > 0 {
                    text.sections.push(section);
                }
            }
            // A global symbol, or the script moving its own position.
            [address, _] | [address, ".", "=", ..] => drop(hex(address)?),
            [address, name, "=", "."] => text.markers.push((name, hex(address)?)),
            _ => return Err(unknown()),
        }
    }
    Err(refuse("vmlinux.map is cut short"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "\
 .text.dropped  0x0000000000000000       0x10 a.o
.text           0xffffffff81000000     0x1000 load address 0x0000000001000000
                0xffffffff81000000                _text = .
 *(.text .text.*)
 .text          0xffffffff81000000        0x0 a.o
 .text.f        0xffffffff81000000        0x9 a.o
                0xffffffff81000000                f
 *fill*         0xffffffff81000009        0x7 cccccccc
 .text.with_a_long_name
                0xffffffff81000010       0x20 lib/b.o
                0xffffffff81000030                . = ALIGN (0x10)
                0xffffffff81000030                . = .

.rodata         0xffffffff81001000       0x10
";

    #[test]
    fn sections_and_markers_are_found_whatever_the_line_ends() {
        for map in [MAP.to_owned(), MAP.replace('\n', "\r\n")] {
            let text = parse(&map).unwrap();
            let sections: Vec<_> = text
                .sections
                .iter()
                .map(|s| (s.name, s.object, s.address & 0xfff, s.size))
                .collect();
            assert_eq!(
                sections,
                [
                    (".text.f", "a.o", 0, 9),
                    (".text.with_a_long_name", "lib/b.o", 0x10, 0x20)
                ]
            );
            assert_eq!(text.markers, [("_text", 0xffff_ffff_8100_0000)]);
        }
    }

    #[test]
    fn an_unknown_line_or_a_cut_is_refused() {
        let message = |map: &str| parse(map).unwrap_err().to_string();
        assert!(message(&MAP.replace(". = ALIGN (0x10)", "x = (f + 0x4)")).contains("line 11"));
        assert!(message(&MAP[..MAP.find("\n\n").unwrap()]).contains("cut short"));
        assert!(message("VMA LMA Size Align Out In Symbol\n").contains("GNU ld"));
    }
}
