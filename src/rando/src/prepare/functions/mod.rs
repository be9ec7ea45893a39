//! Planning the shuffle of a kernel's functions from its build folder. Whatever is not understood
//! is refused by name; nothing is guessed.

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod link_map;
mod objects;
mod sites;
mod tables;
mod units;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

use goblin::elf::Elf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Vmlinux;
use super::contents::plan_of;
use crate::InputFile;
use crate::Seed;
use crate::bytes::index;
use crate::error::{Error, ErrorKind, Result, damaged};
use crate::file::KernelFile;
use crate::file::Source;
use crate::shuffle::{Order, Plan, Site};

const MAX_BUILD_FILE_MIB: u64 = 4096;
/// If this many orders in a row fit, a boot will find one at once.
const TRIAL_ORDERS: u8 = 16;

/// A linked kernel with its symbols and relocations.
struct Linked<'a> {
    kernel: &'a Vmlinux,
    elf: Elf<'a>,
    addresses: HashMap<&'a str, u64>,
}

impl Linked<'_> {
    /// The offset of a virtual address. One outside the image gives an offset outside it.
    fn offset(&self, address: u64) -> usize {
        index(address.wrapping_sub(self.kernel.image.virtual_base()))
    }

    fn symbol(&self, name: &str) -> Option<usize> {
        self.addresses
            .get(name)
            .map(|&address| self.offset(address))
    }

    /// Those of the symbols `names` that the kernel's code or data refers to.
    fn used<'a>(&self, names: &[&'a str]) -> Vec<&'a str> {
        let symbols = self.elf.syms.iter().enumerate();
        let numbers: Vec<(usize, &str)> = symbols
            .filter_map(|(number, symbol)| {
                let name = self.elf.strtab.get_at(symbol.st_name)?;
                Some((number, *names.iter().find(|&&wanted| wanted == name)?))
            })
            .collect();
        let relocations = self.elf.shdr_relocs.iter().flat_map(|(_, list)| list);
        relocations
            .filter_map(|it| numbers.iter().find(|(number, _)| *number == it.r_sym))
            .map(|&(_, name)| name)
            .collect()
    }
}

pub(super) fn plan(folder: &Path, kernel: &Vmlinux) -> Result<Plan> {
    if kernel.loaded.len() >> Site::OFFSET_BITS != 0 {
        return Err(refuse(format!(
            "it is larger than the limit of {} MiB",
            1 << (Site::OFFSET_BITS - 20)
        )));
    }
    let elf = Elf::parse(&kernel.file).map_err(damaged)?;
    let named = elf
        .syms
        .iter()
        .filter_map(|symbol| Some((elf.strtab.get_at(symbol.st_name)?, symbol.st_value)));
    let linked = Linked {
        kernel,
        addresses: named.collect(),
        elf,
    };

    let map_path = folder.join("vmlinux.map");
    if !map_path.exists() {
        return Err(refuse("its build made no vmlinux.map (CONFIG_VMLINUX_MAP)"));
    }
    let map = String::from_utf8_lossy(&read_file(&map_path)?).into_owned();
    let text = units::cut(&linked, &link_map::parse(&map)?, folder)?;
    let tables = tables::find(&linked, &text)?;
    let mut sites = sites::find(&linked, &text, &tables.rewritten)?;
    sites.extend(tables.sites);
    sites.sort_by_key(Site::offset);

    let mut arrays = vec![
        words(&tables.places),
        words(&text.census),
        words(text.units.as_slice()),
        words(sites.as_slice()),
    ];
    arrays.extend(tables.bounds.iter().map(Vec::as_slice));
    let plan = plan_of(kernel, &arrays).map_err(|_| refuse("its relocations or tables overlap"))?;
    try_out(&plan).map(|()| plan)
}

/// Draws some orders, as a boot would.
fn try_out(plan: &Plan) -> Result<()> {
    if Order::identity(plan)?
        .moves
        .iter()
        .any(|&distance| distance != 0)
    {
        return Err(refuse("its text has gaps that no alignment explains"));
    }
    (0..TRIAL_ORDERS)
        .try_for_each(|trial| Order::draw_at_most(plan, &Seed::from([trial; 32]), 1).map(drop))
}

pub(super) fn words(value: &(impl IntoBytes + Immutable + ?Sized)) -> &[u32] {
    <[u32]>::ref_from_bytes(value.as_bytes()).expect("records are made of words")
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file = InputFile::open(path)?;
    file.check_size(MAX_BUILD_FILE_MIB)?;
    file.read(0, file.size())
}

fn refuse(why: impl Display) -> Error {
    ErrorKind::NotShuffleable(why.to_string()).into()
}
