//! A whole kernel in memory, unpacked if need be.

use std::path::Path;

use super::unpack::{MAX_UNPACKED_MIB, unpack};
use crate::InputFile;
use crate::bytes::{index, zeroed};
use crate::bzimage::BzImage;
use crate::error::{Result, damaged};
use crate::file::KernelFile;
use crate::file::{Format, Source};
use crate::image::{Image, SECTION_HEADER_SIZE, copy_extents};

/// A vmlinux with debug information is many times the size of the kernel in it.
const MAX_VMLINUX_MIB: u64 = 4096;

pub(crate) struct Vmlinux {
    /// The ELF file.
    pub file: Vec<u8>,
    pub image: Image,
    /// Its segments, each at its offset.
    pub loaded: Vec<u8>,
    pub was_packed: bool,
}

impl Vmlinux {
    pub fn open(path: &Path) -> Result<Self> {
        let file = InputFile::open(path)?;
        let kernel = match Format::read(&file)? {
            Format::Elf => {
                file.check_size(MAX_VMLINUX_MIB)?;
                // The headers first: the wrong file is refused before it is read.
                Image::read(&file).and_then(|_| Self::parse(file.read(0, file.size())?))
            }
            Format::BzImage => {
                file.check_size(MAX_UNPACKED_MIB)?;
                let payload = BzImage::read(&file)?.payload();
                unpack(&file.read(payload.start, payload.end - payload.start)?)
                    .and_then(Self::parse)
                    .map(|kernel| Self {
                        was_packed: true,
                        ..kernel
                    })
            }
        };
        kernel.map_err(|error| file.blame(error))
    }

    pub fn parse(file: Vec<u8>) -> Result<Self> {
        if !file.starts_with(b"\x7fELF") {
            return Err(damaged("what it unpacks to is not a vmlinux"));
        }
        let image = Image::read(file.as_slice())?;
        let mut loaded = zeroed(image.size as u64)?;
        copy_extents(file.as_slice(), &image.segments, &mut loaded, 0)?;
        Ok(Self {
            file,
            image,
            loaded,
            was_packed: false,
        })
    }

    /// The end of the last byte that a loader needs.
    pub fn end_of_segments(&self) -> usize {
        let header = &self.image.header;
        let program_table =
            header.e_phoff + u64::from(header.e_phnum) * u64::from(header.e_phentsize);
        let segments = self
            .image
            .segments
            .iter()
            .map(|segment| segment.file_position + segment.offsets.len() as u64);
        index(segments.fold(program_table, u64::max))
    }

    /// What follows the ELF data. In a bzImage's payload, that is the relocation table.
    pub fn appended(&self) -> &[u8] {
        let header = &self.image.header;
        let section_table = header
            .e_shoff
            .saturating_add(u64::from(header.e_shnum) * SECTION_HEADER_SIZE);
        let sections = self
            .image
            .sections
            .iter()
            .filter_map(goblin::elf::SectionHeader::file_range);
        let end = sections
            .map(|bytes| bytes.end)
            .fold(index(section_table).max(self.end_of_segments()), usize::max);
        self.file.get(end..).unwrap_or_default()
    }

    /// The release in the kernel's banner, as `uname -r` gives it.
    pub fn release(&self) -> Option<String> {
        const BANNER: &[u8] = b"Linux version ";
        memchr::memmem::find_iter(&self.loaded, BANNER).find_map(|at| {
            let release = self.loaded[at + BANNER.len()..]
                .split(|&byte| byte == b' ')
                .next()?;
            // It becomes part of a path and of messages, so only a plain word will do.
            let is_plain = release
                .iter()
                .all(|&byte| byte.is_ascii_graphic() && byte != b'/');
            (release.first()?.is_ascii_digit() && is_plain && release.len() <= 64)
                .then(|| String::from_utf8_lossy(release).into_owned())
        })
    }
}
