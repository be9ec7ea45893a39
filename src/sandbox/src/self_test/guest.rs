//! A guest of the self-test, and the monitor that runs it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::self_test::{DATA_BYTES, ECHO};
use tokio::runtime::Runtime;

use crate::kernel::Randomization;
use crate::{Cell, Console, Vm, VmConfig, initramfs};

pub const KERNEL: &str = "kernel";
pub const DRIVE: &str = "drive";
/// The last monitor's log and its guest's console.
pub const OUTPUT: &str = "output";
const STATE: &str = "state";
const MEMORY: &str = "memory";
/// Far beyond any healthy step, even an emulated one on a busy host.
const TIMEOUT: Duration = Duration::from_secs(120);
/// While the guest answers, the registers of the thread that it interrupted lie in memory. They must be
/// back in the vCPU for a snapshot to test them.
const SETTLING_TIME: Duration = Duration::from_millis(100);
const MAX_LINE: u64 = 4096;

/// Where the guests run.
pub struct Place<'a> {
    pub monitor: &'a Path,
    /// Holds the kernel, the initramfs and the drive.
    pub folder: &'a Path,
    pub runtime: Runtime,
}

impl Place<'_> {
    fn cell(&self) -> Cell {
        Cell::in_folder(self.monitor, self.folder)
    }

    fn wait_for<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let too_slow = |_| Error::new(format!("{} s have passed", TIMEOUT.as_secs()));
        (self.runtime).block_on(async {
            tokio::time::timeout(TIMEOUT, step)
                .await
                .map_err(too_slow)?
        })
    }
}

/// Dropping it ends the monitor, and leaves its output in the folder.
struct Monitor<'a> {
    place: &'a Place<'a>,
    vm: Vm,
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        let exit = self.place.runtime.block_on(self.vm.end(Duration::ZERO));
        let error = exit.error.iter().map(Error::report).collect();
        let lines = [exit.console, exit.log, error].concat();
        let _ = fs::write(self.place.folder.join(OUTPUT), lines.join("\n"));
    }
}

pub struct Guest<'a> {
    monitor: Monitor<'a>,
    link: BufReader<UnixStream>,
}

impl<'a> Guest<'a> {
    pub fn boot(place: &'a Place, vcpus: u8) -> Result<Self> {
        let mut config = VmConfig::new(KERNEL.into(), initramfs::FILE.into(), Console::Kept);
        config.set_size(vcpus, 128);
        config.set_randomization(Randomization::Fgkaslr);
        config.add_drive(DRIVE.into(), false);
        config.description.boot_source.expose_symbols = Some(true);
        config.has_api = true;
        let vm = place.wait_for(async { Vm::boot(place.cell(), config, |_| ()) })?;
        Self::connect(Monitor { place, vm })
    }

    /// Takes a snapshot, ends the monitor, and restores the guest in a new one. After a `gap`, its
    /// clocks are to catch up.
    pub fn moved(self, gap: Duration) -> Result<Self> {
        let (place, api) = (self.monitor.place, self.monitor.vm.api());
        thread::sleep(SETTLING_TIME);
        api.pause()?;
        api.create_snapshot(STATE, MEMORY)?;
        drop(self);
        thread::sleep(gap);
        let vm = place.wait_for(async { Vm::without_guest(place.cell()) })?;
        let mut monitor = Monitor { place, vm };
        let api = place.wait_for(monitor.vm.await_api())?;
        api.resume_snapshot(STATE, MEMORY, !gap.is_zero())?;
        Self::connect(monitor)
    }

    fn connect(mut monitor: Monitor<'a>) -> Result<Self> {
        let link = monitor.place.wait_for(monitor.vm.accept());
        let link = link.context(|| "the guest did not connect")?.into_std()?;
        link.set_nonblocking(false)?;
        link.set_read_timeout(Some(TIMEOUT))?;
        link.set_write_timeout(Some(TIMEOUT))?;
        let link = BufReader::new(link);
        Ok(Self { monitor, link })
    }

    /// Returns the words of the answer to one of the requests in [`jumpjack_init::self_test`].
    pub fn ask(&mut self, request: u8) -> Result<String> {
        self.link.get_mut().write_all(&[request])?;
        self.answer()
    }

    /// Returns what comes back for `data`.
    pub fn echo(&mut self, data: &[u8]) -> Result<Vec<u8>> {
        self.link.get_mut().write_all(&[&[ECHO], data].concat())?;
        let mut returned = vec![0; DATA_BYTES];
        self.link.read_exact(&mut returned)?;
        self.answer().map(|_| returned)
    }

    fn answer(&mut self) -> Result<String> {
        let line = line_of(&mut self.link).context(|| "the guest did not answer")?;
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("ok", words) => Ok(words.to_owned()),
            (_, why) => Err(Error::new(why)),
        }
    }
}

fn line_of(link: &mut impl BufRead) -> io::Result<String> {
    let line = link.take(MAX_LINE).lines().next();
    line.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}
