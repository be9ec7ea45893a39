//! The connection to the server, and the runtime's output on its way there.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, PipeReader, PipeWriter, Read, Write};
use std::sync::Mutex;

use jumpjack_init::function::{HEAD, Kind, MAX_OUTPUT, USER};
use rustix::event::{PollFd, PollFlags, poll};

use super::lock;

pub struct Host {
    incoming: Mutex<BufReader<File>>,
    /// With room for output.
    outgoing: Mutex<(BufWriter<File>, Vec<u8>)>,
    printed: PipeReader,
    /// Kept, so that the pipe never ends.
    output: PipeWriter,
}

impl Host {
    pub fn new(connection: File) -> io::Result<Self> {
        let (printed, output) = io::pipe()?;
        rustix::io::ioctl_fionbio(&printed, true)?;
        // Else the runtime could not open /dev/stdout.
        std::os::unix::fs::fchown(&output, Some(USER.0), Some(USER.1))?;
        Ok(Self {
            incoming: BufReader::new(connection.try_clone()?).into(),
            outgoing: (BufWriter::new(connection), vec![0; MAX_OUTPUT]).into(),
            printed,
            output,
        })
    }

    /// For the runtime's standard output and error.
    pub fn output(&self) -> io::Result<PipeWriter> {
        self.output.try_clone()
    }

    pub fn receive(&self, expected: Kind) -> io::Result<Vec<u8>> {
        let (mut incoming, mut head) = (lock(&self.incoming), [0; HEAD]);
        incoming.read_exact(&mut head)?;
        let frame = Kind::parse(head).filter(|frame| frame.0 == expected);
        let mut bytes = vec![0; frame.ok_or(io::ErrorKind::InvalidData)?.1];
        incoming.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// What has been printed goes first, so that a call's log is whole when its answer arrives.
    pub fn send(&self, kind: Kind, parts: &[&[u8]]) -> io::Result<()> {
        let (outgoing, room) = &mut *lock(&self.outgoing);
        if let Ok(length) = (&self.printed).read(room) {
            outgoing.write_all(&Kind::Output.head(length))?;
            outgoing.write_all(&room[..length])?;
        }
        if kind != Kind::Output {
            outgoing.write_all(&kind.head(parts.iter().map(|part| part.len()).sum()))?;
            parts.iter().try_for_each(|part| outgoing.write_all(part))?;
        }
        outgoing.flush()
    }

    pub fn pass_output(&self) -> io::Result<()> {
        loop {
            rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&self.printed, PollFlags::IN)], None)
            })?;
            self.send(Kind::Output, &[])?;
        }
    }
}
