//! The tables that the build sorts after linking. Their relocations are stale or absent, so their
//! bytes are decoded, and each row is given to the unit whose address it holds.

use std::collections::HashSet;
use std::ops::Range;

use super::units::Text;
use super::{Linked, refuse};
use crate::bytes::{index, u32_at, word};
use crate::error::Result;
use crate::shuffle::{
    Places, SYMBOL_ORDER_ROW, SYMBOLS_PER_MARKER, Site, Sorted, SymbolEncoding, name_record_size,
};

#[derive(Default)]
pub(super) struct Tables {
    pub places: Places,
    /// In the order of `Rows`.
    pub bounds: Vec<Vec<u32>>,
    /// The exception table's pointers to fix-up code.
    pub sites: Vec<Site>,
    pub rewritten: Vec<Range<usize>>,
}

pub(super) fn find(linked: &Linked, text: &Text) -> Result<Tables> {
    let mut finder = Finder {
        linked,
        text,
        bytes: &linked.kernel.loaded,
        tables: Tables::default(),
    };
    finder.tables.places.text_start = word(text.offsets.start);
    finder.tables.places.text_end = word(text.offsets.end);
    finder.exceptions()?;
    finder.orc()?;
    finder.mcount()?;
    finder.kallsyms()?;
    Ok(finder.tables)
}

struct Finder<'a> {
    linked: &'a Linked<'a>,
    text: &'a Text,
    bytes: &'a [u8],
    tables: Tables,
}

fn unknown(table: &str, how: &str) -> crate::Error {
    refuse(format!("its table {table} is not understood: {how}"))
}

fn lists_each_once(rows: &[u8]) -> bool {
    let rows = rows.as_chunks::<SYMBOL_ORDER_ROW>().0.iter();
    let mut numbers: Vec<u32> = rows
        .map(|&[high, middle, low]| u32::from_be_bytes([0, high, middle, low]))
        .collect();
    numbers.sort_unstable();
    numbers.iter().copied().eq(0..word(numbers.len()))
}

impl Finder<'_> {
    /// The offsets of the rows between two symbols; none if the kernel lacks the table.
    fn rows(&self, table: &str, start: &str, stop: &str, kind: Sorted) -> Result<Vec<usize>> {
        let (Some(start), Some(stop)) = (self.linked.symbol(start), self.linked.symbol(stop))
        else {
            return Ok(Vec::new());
        };
        match self.bytes.get(start..stop) {
            Some(bytes) if bytes.len().is_multiple_of(kind.row_size()) => {
                Ok((start..stop).step_by(kind.row_size()).collect())
            }
            _ => Err(unknown(table, "its rows have another size")),
        }
    }

    fn self_relative(&self, at: usize) -> usize {
        at.wrapping_add_signed(u32_at(self.bytes, at).unwrap_or_default().cast_signed() as isize)
    }

    fn owner(&self, table: &str, offset: usize) -> Result<usize> {
        self.text
            .owner(offset)
            .ok_or_else(|| unknown(table, "a row points between functions"))
    }

    /// Records the rows of each unit, given each row's owner. Returns the first such row's number.
    fn divide(&mut self, table: &str, owners: &[usize]) -> Result<usize> {
        let first = owners.iter().position(|&owner| owner != 0).unwrap_or(0);
        let end = owners
            .iter()
            .rposition(|&owner| owner != 0)
            .map_or(0, |last| last + 1);
        let owned = &owners[first..end];
        if !owned.is_sorted() {
            return Err(unknown(table, "it is not in address order"));
        }
        let bounds = (0..=self.text.units.len())
            .map(|before| word(owned.partition_point(|&owner| owner <= before)));
        self.tables.bounds.push(bounds.collect());
        Ok(first)
    }

    /// As [`Self::divide`] for a table at `rows`. Returns the offset of the first row that moves.
    fn divide_rewritten(
        &mut self,
        table: &str,
        rows: &[usize],
        owners: &[usize],
        kind: Sorted,
    ) -> Result<u32> {
        let first = self.divide(table, owners)?;
        let start = rows.first().copied().unwrap_or(0);
        self.tables
            .rewritten
            .push(start..start + rows.len() * kind.row_size());
        Ok(word(start + first * kind.row_size()))
    }

    fn exceptions(&mut self) -> Result<()> {
        const NAME: &str = "__ex_table";
        let rows = self.rows(
            NAME,
            "__start___ex_table",
            "__stop___ex_table",
            Sorted::Exceptions,
        )?;
        let owners = rows
            .iter()
            .map(|&row| self.owner(NAME, self.self_relative(row)))
            .collect::<Result<Vec<_>>>()?;
        for fix_up in rows.iter().map(|row| row + 4) {
            match self.owner(NAME, self.self_relative(fix_up))? {
                0 => {}
                unit => self.tables.sites.push(Site::new(fix_up, unit, 0)),
            }
        }
        self.tables.places.exceptions =
            self.divide_rewritten(NAME, &rows, &owners, Sorted::Exceptions)?;
        Ok(())
    }

    /// A rule holds from its address up to the next row's. An all-zero rule ends each section, at
    /// the address just past it, where the next section's first rule may also be.
    fn orc(&mut self) -> Result<()> {
        const NAME: &str = ".orc_unwind";
        const RULE: usize = Sorted::OrcRules.row_size();
        let rows = self.rows(
            NAME,
            "__start_orc_unwind_ip",
            "__stop_orc_unwind_ip",
            Sorted::OrcAddresses,
        )?;
        let rules = self.rows(
            NAME,
            "__start_orc_unwind",
            "__stop_orc_unwind",
            Sorted::OrcRules,
        )?;
        if rules.len() != rows.len() {
            return Err(unknown(NAME, "its rules have another size"));
        }
        let is_end = |row: usize| self.bytes[rules[row]..][..RULE] == [0; RULE];
        let mut owners: Vec<usize> = Vec::new();
        for (number, &row) in rows.iter().enumerate() {
            let address = self.self_relative(row);
            let previous = owners.last().copied();
            let owner = match self.text.owner(address.wrapping_sub(1)) {
                Some(before) if is_end(number) && previous == Some(before) => before,
                _ => self.owner(NAME, address)?,
            };
            // Otherwise the last rule would reach into whichever function comes next.
            if previous.is_some_and(|previous| previous != owner) && !is_end(number - 1) {
                return Err(unknown(NAME, "the rules of a function have no end"));
            }
            owners.push(owner);
        }
        let start = self.divide_rewritten(NAME, &rows, &owners, Sorted::OrcAddresses)?;
        let first = rows.partition_point(|&row| row < start as usize);
        self.tables.places.orc_addresses = start;
        self.tables.places.orc_rules = word(rules.get(first).copied().unwrap_or(0));
        Ok(())
    }

    fn mcount(&mut self) -> Result<()> {
        const NAME: &str = "__mcount_loc";
        let rows = self.rows(
            NAME,
            "__start_mcount_loc",
            "__stop_mcount_loc",
            Sorted::Mcount,
        )?;
        let owners = rows
            .iter()
            .map(|&row| self.owner(NAME, self.linked.offset(self.u64_at(row))))
            .collect::<Result<Vec<_>>>()?;
        self.tables.places.mcount = self.divide_rewritten(NAME, &rows, &owners, Sorted::Mcount)?;
        Ok(())
    }

    fn u64_at(&self, at: usize) -> u64 {
        let half = |at: usize| u64::from(u32_at(self.bytes, at).unwrap_or_default());
        half(at) | half(at.saturating_add(4)) << 32
    }

    fn kallsyms(&mut self) -> Result<()> {
        const NAME: &str = "kallsyms";
        let Some(count) = self.linked.symbol("kallsyms_num_syms") else {
            self.tables
                .bounds
                .extend([(); 2].map(|()| vec![0; self.text.units.len() + 1]));
            return Ok(());
        };
        let count = u32_at(self.bytes, count).unwrap_or_default() as usize;
        let array = |name: &str, size: usize| {
            let start = self
                .linked
                .symbol(name)
                .filter(|&start| self.bytes.len().saturating_sub(start) >= size.max(1));
            start.ok_or_else(|| unknown(NAME, &format!("it has no {name}")))
        };
        let addresses = array("kallsyms_offsets", count * 4)?;
        let names = array("kallsyms_names", count)?;
        let markers = array("kallsyms_markers", count.div_ceil(SYMBOLS_PER_MARKER) * 4)?;
        let order = match self.linked.symbol("kallsyms_seqs_of_names") {
            Some(_) => array("kallsyms_seqs_of_names", count * SYMBOL_ORDER_ROW)?,
            None => 0,
        };
        // Some 6.1 releases have rows of another size here.
        if order != 0 && !lists_each_once(&self.bytes[order..][..count * SYMBOL_ORDER_ROW]) {
            return Err(unknown(NAME, "kallsyms_seqs_of_names has another format"));
        }

        let rows: Vec<usize> = (0..count).map(|row| addresses + row * 4).collect();
        let (encoding, owners) = self.symbol_owners(&rows)?;
        let positions = self
            .name_positions(names, markers, count)
            .ok_or_else(|| unknown(NAME, "its markers do not match its names"))?;

        let first = self.divide(NAME, &owners)?;
        let symbols = self.tables.bounds.last().expect("just added");
        let name_bytes = symbols
            .iter()
            .map(|&row| word(positions[first + row as usize] - positions[first]))
            .collect();
        self.tables.bounds.push(name_bytes);
        self.tables.places = Places {
            symbol_addresses: word(addresses + first * 4),
            symbol_names: word(names + positions[first]),
            symbol_encoding: encoding as u32,
            first_symbol: word(first),
            symbol_count: word(count),
            kallsyms_names: word(names),
            kallsyms_markers: word(markers),
            kallsyms_order: word(order),
            ..self.tables.places
        };
        Ok(())
    }

    /// How the `rows` of `kallsyms_offsets` give an address, and the owner of each.
    fn symbol_owners(&self, rows: &[usize]) -> Result<(SymbolEncoding, Vec<usize>)> {
        const NAME: &str = "kallsyms";
        let value = |row: usize| u32_at(self.bytes, row).unwrap_or_default().cast_signed();
        let base = (self.linked.symbol("kallsyms_relative_base"))
            .map(|place| self.linked.offset(self.u64_at(place)));
        let encoding = match base {
            None => SymbolEncoding::FromRow,
            Some(base) if self.text.offsets.contains(&base) => {
                return Err(unknown(NAME, "its base is a function"));
            }
            Some(_) if rows.iter().any(|&row| value(row) < 0) => SymbolEncoding::DownFromBase,
            Some(_) => SymbolEncoding::UpFromBase,
        };
        let past_base = |by: i32| (base.unwrap_or(0)).wrapping_add(by.cast_unsigned() as usize);
        let offset = |&row: &usize| match (encoding, value(row)) {
            (SymbolEncoding::FromRow, _) => Some(self.self_relative(row)),
            (SymbolEncoding::UpFromBase, value) => Some(past_base(value)),
            (SymbolEncoding::DownFromBase, 0..) => None,
            (SymbolEncoding::DownFromBase, value) => Some(past_base(!value)),
        };
        // An encoding that is read wrongly gives addresses at which the linker has no symbol.
        let symbols = self.linked.elf.syms.iter();
        let named: HashSet<usize> = symbols.map(|it| self.linked.offset(it.st_value)).collect();
        let owners = rows.iter().map(offset).map(|offset| match offset {
            None => Ok(0),
            Some(offset) if named.contains(&offset) => self.owner(NAME, offset),
            Some(_) => Err(unknown(NAME, "its addresses are not those of the symbols")),
        });
        Ok((encoding, owners.collect::<Result<_>>()?))
    }

    /// Where each name begins, and the last one ends, if the markers agree.
    fn name_positions(&self, names: usize, markers: usize, count: usize) -> Option<Vec<usize>> {
        let mut positions = vec![0];
        for symbol in 0..count {
            let position = positions[symbol];
            let marker = markers + symbol / SYMBOLS_PER_MARKER * 4;
            if symbol % SYMBOLS_PER_MARKER == 0
                && index(u32_at(self.bytes, marker)?.into()) != position
            {
                return None;
            }
            positions.push(position + name_record_size(self.bytes, names + position)?);
        }
        Some(positions)
    }
}
