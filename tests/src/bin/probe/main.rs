//! Does in a guest what a shell cannot.
//!
//!     probe bad-pointer       prints the errors of system calls given an unmapped buffer
//!     probe echo PORT COUNT   serves so many vsock connections, sending back what it gets
//!     probe udp-echo PORT     says that it listens, and sends one datagram back
//!     probe call PORT         copies standard input to the host's PORT, and the answer to standard output
//!     probe shell             runs the commands that the host sends over vsock
//!     probe http ADDRESS      sends standard input to port 80, and prints the answer's status and body
//!     probe call-chain        prints the kernel's return addresses in a sleeping process
//!     probe send WAY          sends the payload
//!     probe receive WAY       prints the checksum of what it receives
//!
//! A WAY is `tcp`, `vsock` or the path of a drive; to receive, also `-` for standard input.

mod call_chain;
mod transfer;

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;

use jumpjack_tests::{Answer, SHELL_PORT};
use rustix::event::{PollFd, PollFlags};
use socket2::{Domain, SockAddr, Socket, Type};

fn main() -> io::Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let number = |word: &str| word.parse::<u32>().map_err(io::Error::other);
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bad-pointer"] => bad_pointer(),
        ["echo", port, count] => echo(number(port)?, number(count)?),
        ["udp-echo", port] => udp_echo(port),
        ["call", port] => call(number(port)?),
        ["shell"] => shell(),
        ["http", address] => http(address),
        ["vmclock", ready] => vmclock(ready),
        ["call-chain"] => call_chain::print(),
        ["send", way] => transfer::send(way),
        ["receive", way] => transfer::receive(way),
        _ => Err(io::Error::other("unknown command")),
    }
}

fn udp_echo(port: &str) -> io::Result<()> {
    let (socket, mut bytes) = (UdpSocket::bind(format!("0.0.0.0:{port}"))?, [0; 1 << 16]);
    println!("listening");
    let (length, client) = socket.recv_from(&mut bytes)?;
    socket.send_to(&bytes[..length], client).map(drop)
}

/// Each call faults in another of the kernel's functions, so each needs its own exception entry.
fn bad_pointer() -> io::Result<()> {
    const UNMAPPED: usize = 0x10;
    let calls = [
        (libc::SYS_uname, [UNMAPPED, 0, 0]),
        (libc::SYS_chdir, [UNMAPPED, 0, 0]),
        (libc::SYS_time, [UNMAPPED, 0, 0]),
        (libc::SYS_nanosleep, [UNMAPPED, 0, 0]),
        (libc::SYS_getrandom, [UNMAPPED, 8, 0]),
        (libc::SYS_poll, [UNMAPPED, 1, 0]),
    ];
    for (call, [first, second, third]) in calls {
        // SAFETY: the only pointer is to nothing, so the kernel can change no memory of ours.
        let result = unsafe { libc::syscall(call, first, second, third) };
        let is_fault =
            result == -1 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
        writeln!(
            io::stdout(),
            "fault={}",
            if is_fault { "EFAULT" } else { "other" }
        )?;
    }
    Ok(())
}

/// Prints the disruption marker and the generation counter, makes the file `ready`, and prints them
/// again once the kernel says that they have changed.
fn vmclock(ready: &str) -> io::Result<()> {
    let clock = std::fs::File::open("/dev/vmclock0")?;
    let print = || {
        let mut page = [0; 112];
        clock.read_exact_at(&mut page, 0)?;
        let [marker, generation] = [2, 13].map(|word| u64::from_le_bytes(page.as_chunks().0[word]));
        writeln!(io::stdout(), "{marker} {generation}")
    };
    print()?;
    std::fs::write(ready, "")?;
    rustix::event::poll(&mut [PollFd::new(&clock, PollFlags::IN)], None)?;
    print()
}

fn listen(port: u32) -> io::Result<Socket> {
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port))?;
    listener.listen(16)?;
    Ok(listener)
}

fn echo(port: u32, count: u32) -> io::Result<()> {
    let listener = listen(port)?;
    println!("listening=yes");
    thread::scope(|scope| {
        for _ in 0..count {
            let (stream, _) = listener.accept()?;
            scope.spawn(move || io::copy(&mut &stream, &mut &stream).expect("the echo works"));
        }
        Ok(())
    })
}

fn call(port: u32) -> io::Result<()> {
    let stream = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    stream.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
    io::copy(&mut io::stdin(), &mut &stream)?;
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut &stream, &mut io::stdout()).map(drop)
}

/// A connection brings a command that ends with a NUL, and takes back its status and output.
fn shell() -> io::Result<()> {
    let serve = |stream: Socket| {
        let mut command = Vec::new();
        BufReader::new(&stream).read_until(0, &mut command)?;
        command.pop();
        let script = format!("exec 2>&1; {}", String::from_utf8_lossy(&command));
        let output = Command::new("/bin/sh").args(["-ec", &script]).output()?;
        let status = format!("{}\n", output.status.code().unwrap_or(-1));
        (&stream).write_all(&[status.into_bytes(), output.stdout].concat())
    };
    let listener = listen(SHELL_PORT)?;
    loop {
        let (stream, _) = listener.accept()?;
        thread::spawn(move || serve(stream));
    }
}

fn http(address: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect((address, 80))?;
    stream.write_all(io::read_to_string(io::stdin())?.as_bytes())?;
    let answer = Answer::read(&mut BufReader::new(stream));
    writeln!(io::stdout(), "{} {}", answer.status, answer.text)
}
