//! Another process's memory.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub struct ProcessMemory {
    pid: u32,
    pub file: File,
}

impl ProcessMemory {
    pub fn of(pid: u32) -> Self {
        let path = format!("/proc/{pid}/mem");
        let file = File::options().read(true).write(true).open(path).unwrap();
        Self { pid, file }
    }

    fn writable_areas(&self) -> Vec<Range<u64>> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid)).unwrap();
        let address = |text| u64::from_str_radix(text, 16).unwrap();
        let area = |line| {
            let (start, end) = str::split_once(line, " rw-")?.0.split_once('-')?;
            Some(address(start)..address(end))
        };
        maps.lines().filter_map(area).collect()
    }

    /// Where its guest's RAM begins. That is told by ACPI's root, which has a fixed place in it.
    pub fn guest_ram(&self) -> u64 {
        let mut pages = (self.writable_areas().into_iter()).flat_map(|area| area.step_by(4096));
        let root = pages.find(|&page| {
            self.page(page)
                .is_some_and(|it| it.starts_with(b"RSD PTR "))
        });
        root.expect("a guest is loaded") - 0xe_0000
    }

    /// Every page that it can write to, has written to, and that lies outside `except`.
    pub fn dump(&self, except: Range<u64>) -> Vec<u8> {
        let pages = (self.writable_areas().into_iter()).flat_map(|area| area.step_by(4096));
        let pages = pages.filter(|page| !except.contains(page));
        let contents = pages.filter_map(|page| self.page(page));
        contents
            .filter(|bytes| *bytes != [0; 4096])
            .flatten()
            .collect()
    }

    /// Nothing if the process, which runs on, has unmapped it since its areas were listed.
    fn page(&self, address: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; 4096];
        match self.file.read_exact_at(&mut bytes, address) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => None,
            result => Some(result.map(|()| bytes).unwrap()),
        }
    }

    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }
}
