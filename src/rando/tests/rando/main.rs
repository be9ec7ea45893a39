//! The library through its public interface, on small made-up kernels.

mod bad_input;
mod formats;
mod layouts;
mod loading;
mod preparing;

use std::io::Write;

use jumpjack_rando::{
    GuestRam, InputFile, Kernel, Layout, Mode, PhysAddr, PhysRange, Result, Slide,
};
use tempfile::NamedTempFile;

fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn open(elf: &[u8], table: Option<&[u8]>) -> Result<Kernel> {
    let table = table.map(|table| InputFile::open(file(table)).unwrap());
    Kernel::read(InputFile::open(file(elf))?, table.as_ref(), Mode::Fgkaslr)
}

/// Just the kernel's own bytes, wherever it goes.
#[derive(Default)]
struct Window(Vec<u8>);

impl GuestRam for Window {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        self.0 = vec![0; (range.end - range.start).try_into().unwrap()];
        Some(&mut self.0)
    }
}

fn load(kernel: &Kernel, slide: u32, threads: usize) -> Result<Vec<u8>> {
    let mut window = Window::default();
    kernel.load_on_threads(
        &Layout::unshuffled(kernel, Slide(slide), PhysAddr(64 << 20))?,
        &mut window,
        threads,
        None,
    )?;
    Ok(window.0)
}
