//! The init of the guests that `bench/run` boots. It says that it has started, and then does what its
//! root asks for: nothing, the operations of LEBench, or LEBench itself.
// Rust's own start-up would come before the marker, and wants a console.
#![no_main]

mod operations;
mod samples;

use std::fs;
use std::io;
use std::process::Command;

use jumpjack_bench::{END_MARK, MARK};
use jumpjack_init::marker::{self, INIT_STARTS};
use rustix::mount::{MountFlags, mount};

const SERIAL_PORT: u16 = 0x3f8;
/// Holds the percentage of the usual repetitions to make.
const OWN_OPERATIONS: &str = "/operations";
const LEBENCH: &str = "/lebench";

#[unsafe(no_mangle)]
extern "C" fn main() -> libc::c_int {
    if std::process::id() != 1 {
        eprintln!("error: this program only runs as the first process of a guest");
        return 1;
    }
    // When init ends, the kernel panics and the monitor ends.
    if marker::write(INIT_STARTS)
        .and_then(|()| print(&[MARK]))
        .is_err()
    {
        return 1;
    }
    // The stopwatch may share a processor with this guest.
    std::thread::sleep(std::time::Duration::from_millis(100));
    let text = measure().unwrap_or_else(|error| format!("error: {error}\n"));
    let _ = print(text.as_bytes()).and_then(|()| print(&[END_MARK]));
    loop {
        std::thread::park();
    }
}

/// The kernel has no driver for the port, which saves its boot the probing.
fn print(bytes: &[u8]) -> io::Result<()> {
    marker::write_to_port(SERIAL_PORT, bytes)
}

fn measure() -> io::Result<String> {
    mount("tmpfs", "/tmp", "tmpfs", MountFlags::empty(), None)?;
    std::env::set_current_dir("/tmp")?;
    if fs::exists(LEBENCH)? {
        return lebench();
    }
    match fs::read_to_string(OWN_OPERATIONS) {
        Ok(percent) => operations::time_all(percent.trim().parse().map_err(io::Error::other)?),
        Err(_) => Ok(String::new()),
    }
}

fn lebench() -> io::Result<String> {
    // It makes its sockets in this folder.
    fs::create_dir("TEST_DIR")?;
    let log = fs::File::create("log")?;
    let status = Command::new(LEBENCH)
        .args(["0", "guest"])
        .env("LEBENCH_DIR", "/tmp/")
        .stdin(fs::File::open("log")?)
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()?;
    fs::read_to_string("output.guest.csv")
        .map_err(|_| io::Error::other(format!("LEBench wrote no results ({status})")))
}
