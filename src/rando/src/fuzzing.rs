//! Entry points for the fuzz targets, and seeds for them. Any input may fail, and none may panic.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::{FromBytes, IntoBytes};

use crate::buffer::Buffer;
use crate::bytes::{index, word};
use crate::index::{Entry, checksum};
pub use crate::prepare::functions::fuzzing::{link_map, link_map_seeds};
use crate::prepare::{Census, Facts, Options, Symbols, Vmlinux, elf_writer, prepare};
use crate::sample::{self, Sample};
use crate::shuffle::{Places, Site, Unit};
use crate::{
    FreeRam, GIB, GuestRam, InputFile, Kernel, Layout, MIB, Mode, PhysAddr, PhysRange, Result,
    Seed, section,
};

/// A larger kernel only makes each run slower.
const LARGEST_KERNEL: u64 = 16 * MIB;

/// Bytes that have a path, and are on no disk.
pub struct MemoryFile(File);

impl MemoryFile {
    /// A file with these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).expect("a memfd"));
        file.write_all(bytes).expect("it is in memory");
        Self(file)
    }

    /// Good for as long as the file lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Just the kernel's own bytes, wherever it goes.
struct Window(Option<Buffer>);

impl GuestRam for Window {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        Some(
            self.0
                .insert(Buffer::new(index(range.end - range.start)).ok()?),
        )
    }
}

fn load(kernel: &[u8], table: Option<&[u8]>) -> Result<Mode> {
    let open = |bytes| InputFile::open(MemoryFile::new(bytes).path());
    let kernel = Kernel::read(
        open(kernel)?,
        table.map(open).transpose()?.as_ref(),
        Mode::Fgkaslr,
    )?;
    if kernel.footprint() <= LARGEST_KERNEL {
        let ram = FreeRam::new([PhysAddr(MIB)..PhysAddr(2 * GIB)]);
        let layout = Layout::choose(&kernel, &ram, &Seed::from([7; 32]))?;
        let entry = kernel.load_on_threads(&layout, &mut Window(None), 1, None)?;
        assert!(layout.range().contains(&entry));
        let _ = (
            layout.fingerprint(),
            Census::of(&kernel).map(|it| it.fixed()),
        );
        let _ = Symbols::new(&kernel, &layout, None).map(|it| (it.list(), it.elf()));
    }
    Ok(kernel.mode())
}

/// Whatever `prepare` writes must open again.
fn prepare_and_open(input: &[u8], table: Option<&[u8]>) -> Result<()> {
    let (file, table) = (MemoryFile::new(input), table.map(MemoryFile::new));
    let options = Options {
        table: table.as_ref().map(MemoryFile::path),
        kaslr_only: true,
    };
    let prepared = MemoryFile::new(&prepare(&file.path(), &options)?);
    let kernel = Kernel::open(prepared.path()).expect("a prepared kernel opens");
    assert_eq!(kernel.mode(), Mode::Kaslr);
    Facts::read(&file.path()).map(drop)
}

/// A vmlinux, prepared or not. Says whether it was taken.
pub fn elf(bytes: &[u8]) -> bool {
    let is_small = |image: crate::image::Image| image.size as u64 <= LARGEST_KERNEL;
    if crate::image::Image::read(bytes).is_ok_and(is_small) {
        let _ = prepare_and_open(bytes, None);
    }
    load(bytes, None).is_ok()
}

/// Sound inputs for [`elf`].
pub fn elf_seeds() -> Vec<Vec<u8>> {
    let noted = Sample {
        notes: 0x1800..0x1840,
        inverse: None,
        ..Sample::new()
    };
    vec![
        Sample::new().payload(),
        Sample::new().prepared(),
        noted.prepared(),
        with_parts(&section_seeds()[0]),
        with_parts(&section_seeds()[1]),
    ]
}

/// A bzImage, which is unpacked. Says whether it was taken.
pub fn bzimage(bytes: &[u8]) -> bool {
    prepare_and_open(bytes, None).is_ok()
}

/// Sound inputs for [`bzimage`]. LZ4's and LZO's containers are read by code of our own.
pub fn bzimage_seeds() -> Vec<Vec<u8>> {
    let payload = Sample::new().payload();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    gzip.write_all(&payload).expect("it is in memory");
    let zstd = ruzstd::encoding::compress_to_vec(
        &payload[..],
        ruzstd::encoding::CompressionLevel::Fastest,
    );
    let (block, size) = (lz4_flex::block::compress(&payload), word(payload.len()));
    let lz4 = [
        b"\x02\x21\x4c\x18",
        word(block.len()).as_bytes(),
        &block,
        size.as_bytes(),
    ]
    .concat();
    let sizes = [size.to_be_bytes(); 2];
    let lzo = [
        b"\x89LZO\0\r\n\x1a\n",
        &[0; 22][..],
        sizes.as_flattened(),
        &payload,
        &[0; 4],
    ]
    .concat();
    [
        gzip.finish().expect("it is in memory"),
        zstd,
        lz4,
        lzo,
        payload,
    ]
    .map(|packed| sample::bzimage(&packed))
    .into()
}

/// A `vmlinux.relocs` for a sound kernel. Says whether it was taken.
pub fn table(bytes: &[u8]) -> bool {
    let without_inverse = Sample {
        inverse: None,
        ..Sample::new()
    };
    let take = |sample: Sample| {
        let _ = prepare_and_open(&sample.elf(), Some(bytes));
        load(&sample.elf(), Some(bytes)).is_ok()
    };
    take(Sample::new()) | take(without_inverse)
}

/// Sound inputs for [`table`].
pub fn table_seeds() -> Vec<Vec<u8>> {
    vec![
        Sample::new().table(),
        Sample {
            inverse: None,
            ..Sample::new()
        }
        .table(),
    ]
}

/// A prepared section's version, and then its arrays as words with their lengths before them. With an
/// index, the first array is the sites. The checksums are put right, since they would stop nearly every
/// input. Says whether functions were shuffled.
pub fn prepared_section(bytes: &[u8]) -> bool {
    load(&with_parts(bytes), None).is_ok_and(|mode| mode == Mode::Fgkaslr)
}

fn with_parts(bytes: &[u8]) -> Vec<u8> {
    let words: Vec<u32> = (bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)).collect();
    let (mut rest, mut arrays) = (&words[..], Vec::new());
    let version = rest
        .split_off_first()
        .map_or(0, |version| version % (section::VERSION + 1));
    while let Some(&count) = rest.split_off_first() {
        arrays.extend(rest.split_off(..rest.len().min(count as usize)));
    }
    let section = match &arrays[..] {
        [body, traits, entries, functions @ ..] if version == section::VERSION => {
            let entries = with_checksums(entries.to_vec(), body.as_bytes());
            section::encode(version, [&[traits, &entries], functions], body.as_bytes())
        }
        _ => section::encode(version, arrays.split_at(arrays.len().min(4)).into(), &[]),
    };
    let sample = Sample {
        bss: 0,
        ..Sample::new()
    };
    let kernel = Vmlinux::parse(sample.elf()).expect("a sample is sound");
    elf_writer::with_section(&kernel, &section).expect("it has few sections")
}

fn with_checksums(mut entries: Vec<u32>, mut body: &[u8]) -> Vec<u32> {
    let records =
        <[Entry]>::mut_from_prefix(entries.as_mut_bytes()).expect("they are made of words");
    for entry in records.0 {
        let sites = body.split_off(..entry.size(true)).unwrap_or_default();
        let slid = sites.get(..entry.size(false)).unwrap_or_default();
        entry.checksums = [slid, sites].map(checksum);
    }
    entries
}

/// Sound inputs for [`prepared_section`], without an index and with one: three functions, with a row in
/// each table.
pub fn section_seeds() -> Vec<Vec<u8>> {
    let places = Places {
        text_start: 0x100,
        text_end: 0x400,
        exceptions: 0x1100,
        orc_addresses: 0x1200,
        orc_rules: 0x1300,
        mcount: 0x1400,
        symbol_addresses: 0x1500,
        symbol_names: 0x1600,
        symbol_encoding: 1,
        first_symbol: 0,
        symbol_count: 3,
        kallsyms_names: 0x1600,
        kallsyms_markers: 0x1700,
        kallsyms_order: 0x1800,
    };
    let units = [0x100, 0x120, 0x140].map(|start| Unit {
        start,
        size: 0x18,
        alignment: 16,
    });
    let sites = [Site::new(0x104, 2, 1), Site::new(0x1022, 3, 0)];
    let (census, rows) = (Census::default(), [0_u32, 1, 2, 3]);
    let bases =
        [&[0x1000_u32][..], &[0x1011], &[0x1022], &[0x1a00, 0x1b00]].map(IntoBytes::as_bytes);
    let plan = [
        places.as_bytes(),
        census.as_bytes(),
        units.as_bytes(),
        sites.as_bytes(),
    ];
    let arrays = bases.into_iter().chain(plan).chain([rows.as_bytes(); 5]);
    let counted = |array: &[u8]| [word(array.len() / 4).as_bytes(), array].concat();
    let listed: Vec<u8> = (1_u32.to_le_bytes().into_iter())
        .chain(arrays.flat_map(counted))
        .collect();

    let old = MemoryFile::new(&with_parts(&listed));
    let new = prepare(&old.path(), &Options::default()).expect("the seed is sound");
    let image = crate::image::Image::read(new.as_slice()).expect("it has just been written");
    let header = image
        .section(section::NAME)
        .expect("it has just been written");
    let section = section::Section::find(new.as_slice(), &image)
        .ok()
        .flatten();
    let body = section.expect("it has just been written").body();
    let parts = &new[index(header.sh_offset) + section::HEADER_SIZE..index(body.start)];
    let body = counted(&new[index(body.start)..index(body.end)]);
    vec![listed, [section::VERSION.as_bytes(), &body, parts].concat()]
}
