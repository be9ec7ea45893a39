//! Carries out the benchmarks' orders in a guest. Its argument is the host's IP address, or `answer`.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use jumpjack_bench::{END_MARK, Flow, Order, PORT, Pump, write_number};
use memmap2::MmapMut;
use socket2::{Domain, SockAddr, Socket, Type};

/// The size of each read or write of the drive.
const BLOCK: usize = 1 << 20;

fn main() -> io::Result<()> {
    let host = std::env::args().nth(1).ok_or(io::ErrorKind::InvalidInput)?;
    if host == "answer" {
        return answer();
    }
    let tcp = TcpStream::connect((host, PORT))?;
    tcp.set_nodelay(true)?;
    let vsock = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    vsock.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, PORT.into()))?;
    let (mut drive, mut pump) = (Drive::open()?, Pump::default());
    println!("connected=yes");
    loop {
        let Order { flow, duration } = Order::read(&vsock)?;
        let count = match flow {
            Flow::BlockRead => drive.sweep(duration, File::read_exact_at),
            Flow::BlockWrite => drive.sweep(duration, |file, it, at| file.write_all_at(it, at)),
            Flow::NetReceive => pump.receive(&tcp),
            Flow::NetSend => pump.send(&tcp, duration),
            Flow::VsockReceive => pump.receive(&vsock),
            Flow::VsockSend => pump.send(&vsock, duration),
        };
        write_number(&vsock, count?)?;
    }
}

/// Sends one byte to each caller on vsock.
fn answer() -> io::Result<()> {
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, PORT.into()))?;
    listener.listen(8)?;
    println!("listening=yes");
    loop {
        // A caller may have been dropped with the connections from before the snapshot.
        let _ = listener
            .accept()
            .and_then(|(caller, _)| caller.send(&[END_MARK]));
    }
}

/// The first drive, past the guest's page cache.
struct Drive {
    file: File,
    size: u64,
    /// Mapped, since direct transfers must be aligned.
    buffer: MmapMut,
}

impl Drive {
    fn open() -> io::Result<Self> {
        let mut file = (File::options().read(true).write(true))
            .custom_flags(libc::O_DIRECT)
            .open("/dev/vda")?;
        let mut buffer = MmapMut::map_anon(BLOCK)?;
        buffer.fill(1);
        Ok(Self {
            size: file.seek(SeekFrom::End(0))?,
            file,
            buffer,
        })
    }

    /// Goes through the drive again and again, and returns the count of bytes.
    fn sweep(
        &mut self,
        duration: Duration,
        transfer: impl Fn(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<u64> {
        let (started, mut count) = (Instant::now(), 0);
        while count == 0 || started.elapsed() < duration {
            transfer(&self.file, &mut self.buffer, count % self.size)?;
            count += BLOCK as u64;
        }
        Ok(count)
    }
}
