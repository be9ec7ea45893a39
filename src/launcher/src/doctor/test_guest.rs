//! A guest of the self-test, and the monitor that runs it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::job::VSOCK_PORT;
use jumpjack_init::self_test::{DATA_BYTES, ECHO};
use serde_json::{Value, json};

use crate::child::tie_to_launcher;
use crate::emulate::emulator;
use crate::scratch::{self, Scratch};
use crate::{initramfs, places};

pub const KERNEL: &str = "kernel";
pub const DRIVE: &str = "drive";
/// The monitor's log and the guest's console.
pub const OUTPUT: &str = "output";
const API_SOCKET: &str = "api";
const VSOCK_SOCKET: &str = "vsock";
/// Far beyond any healthy step, even an emulated one on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);
/// While the guest answers, the registers of the thread that it interrupted lie in memory. They must be
/// back in the vCPU for a snapshot to test them.
const SETTLING_TIME: Duration = Duration::from_millis(100);
const MAX_LINE: u64 = 4096;

pub struct Guest<'a> {
    monitor: Monitor<'a>,
    link: BufReader<UnixStream>,
}

impl<'a> Guest<'a> {
    /// `folder` holds the kernel, the initramfs and the drive.
    pub fn boot(folder: &'a Scratch, vcpus: u8) -> Result<Self> {
        let mut monitor = Monitor::start(folder.path())?;
        let workarounds = emulator::guest_args(false)?;
        for (route, body) in [
            (
                "PUT /machine-config",
                json!({"vcpu_count": vcpus, "mem_size_mib": 128}),
            ),
            (
                "PUT /boot-source",
                json!({
                    "kernel_image_path": KERNEL,
                    "initrd_path": initramfs::FILE,
                    "boot_args": format!("console=ttyS0 quiet reboot=k panic=-1 i8042.nokbd i8042.noaux{workarounds}"),
                    "randomization": "fgkaslr",
                    "expose_symbols": true,
                }),
            ),
            (
                "PUT /drives/data",
                json!({"drive_id": "data", "path_on_host": DRIVE, "is_root_device": false}),
            ),
            (
                "PUT /vsock",
                json!({"guest_cid": 3, "uds_path": VSOCK_SOCKET}),
            ),
            ("PUT /actions", json!({"action_type": "InstanceStart"})),
        ] {
            monitor.request(route, &body)?;
        }
        Self::meet(monitor)
    }

    /// Takes a snapshot, ends the monitor, and restores the guest in a new one. After a `gap`, its
    /// clocks are to catch up.
    pub fn moved(mut self, gap: Duration) -> Result<Self> {
        let mut files = json!({"snapshot_path": "state", "mem_file_path": "memory"});
        thread::sleep(SETTLING_TIME);
        self.monitor
            .request("PATCH /vm", &json!({"state": "Paused"}))?;
        self.monitor.request("PUT /snapshot/create", &files)?;
        let folder = self.monitor.folder;
        drop(self);
        thread::sleep(gap);
        let mut monitor = Monitor::start(folder)?;
        files["resume_vm"] = true.into();
        files["clock_realtime"] = (!gap.is_zero()).into();
        monitor.request("PUT /snapshot/load", &files)?;
        Self::meet(monitor)
    }

    fn meet(mut monitor: Monitor<'a>) -> Result<Self> {
        let (link, _) = (monitor.wait_for(|it| it.listener.accept()))
            .context(|| "the guest did not connect")?;
        Ok(Self {
            monitor,
            link: patient(link)?,
        })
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

/// It is killed when it is dropped.
struct Monitor<'a> {
    folder: &'a Path,
    process: Child,
    /// Where the guest connects.
    listener: UnixListener,
}

impl<'a> Monitor<'a> {
    fn start(folder: &'a Path) -> Result<Self> {
        let guest_socket = format!("{VSOCK_SOCKET}_{VSOCK_PORT}");
        for socket in [API_SOCKET, VSOCK_SOCKET, &guest_socket] {
            // If one is still there, making it anew fails and says why.
            let _ = fs::remove_file(folder.join(socket));
        }
        let listener = scratch::listen_in(folder, &guest_socket)?;
        listener.set_nonblocking(true)?;
        let output = File::create(folder.join(OUTPUT))?;
        let process = tie_to_launcher(&mut Command::new(places::monitor()?))
            .args(["--api-sock", API_SOCKET, "--level", "Warn"])
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .context(|| "cannot start the monitor")?;
        Ok(Self {
            folder,
            process,
            listener,
        })
    }

    fn wait_for<T>(&mut self, attempt: impl Fn(&Self) -> io::Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            if let Ok(done) = attempt(self) {
                return Ok(done);
            } else if let Some(status) = self.process.try_wait()? {
                return Err(Error::new(format!("the monitor ended ({status})")));
            } else if started.elapsed() > PATIENCE {
                return Err(Error::new(format!("{} s have passed", PATIENCE.as_secs())));
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn request(&mut self, route: &str, body: &Value) -> Result<()> {
        let mut exchange = || {
            let mut api = patient(self.wait_for(|it| scratch::connect_in(it.folder, API_SOCKET))?)?;
            let (body, head) = (
                body.to_string(),
                "HTTP/1.1\r\nConnection: close\r\nContent-Length",
            );
            write!(
                api.get_mut(),
                "{route} {head}: {}\r\n\r\n{body}",
                body.len()
            )?;
            let answer = io::read_to_string(api.take(MAX_LINE))?;
            match answer.split(' ').nth(1) {
                Some("204") => Ok(()),
                _ => Err(Error::new(
                    answer.lines().last().unwrap_or("no answer came"),
                )),
            }
        };
        exchange().context(|| format!("{route} failed"))
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn patient(socket: UnixStream) -> io::Result<BufReader<UnixStream>> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(BufReader::new(socket))
}

fn line_of(link: &mut impl BufRead) -> io::Result<String> {
    let line = link.take(MAX_LINE).lines().next();
    line.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}
