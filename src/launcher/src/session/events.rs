//! What the main thread waits for, and the threads that watch the signals and the guest.

use std::io::{self, BufReader};
use std::os::unix::net::UnixListener;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Instant;

use jumpjack_error::{Context, Result};
use jumpjack_init::wire::{Link, MAX_PAYLOAD, Message};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

pub enum Event {
    /// The guest's init has connected.
    Connected(Link),
    Message(Message),
    /// The connection has ended, or the guest has broken the protocol.
    Disconnected(io::Error),
    /// The hypervisor's process has ended.
    MachineEnded,
    /// The launcher got a signal that would have ended it.
    Signal(u8),
    /// Ctrl-C was typed on the raw terminal, and is on its way to the guest.
    InterruptKey,
    Resized,
    /// One of the command's two output streams is written to its end, or cannot be.
    OutputDone(io::Result<()>),
    /// One of them is written up to where the connection ended.
    OutputCut,
}

pub type Sender = SyncSender<Event>;

pub struct Events {
    sender: Sender,
    receiver: Receiver<Event>,
}

impl Events {
    pub fn new() -> Self {
        // Bounded, so that a guest's flood of messages waits in the guest.
        let (sender, receiver) = mpsc::sync_channel(16);
        Self { sender, receiver }
    }

    pub fn sender(&self) -> Sender {
        self.sender.clone()
    }

    /// The next event, or none once `deadline` has passed, however many are waiting.
    pub fn next(&self, deadline: Option<Instant>) -> Option<Event> {
        match deadline {
            Some(time) => self
                .receiver
                .recv_timeout(time.checked_duration_since(Instant::now())?)
                .ok(),
            None => self.receiver.recv().ok(),
        }
    }

    pub fn watch_signals(&self) -> Result<()> {
        let mut numbers = vec![
            SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
        ];
        if !is_under_nohup() {
            numbers.push(SIGHUP);
        }
        let mut signals = Signals::new(numbers).context(|| "cannot catch signals")?;
        let sender = self.sender();
        thread::spawn(move || {
            signals.forever().try_for_each(|number| match number {
                SIGWINCH => sender.send(Event::Resized),
                _ => sender.send(Event::Signal(number.to_le_bytes()[0])),
            })
        });
        Ok(())
    }

    /// Takes the first connection and no other: init makes it before the command exists.
    pub fn watch_guest(&self, listener: UnixListener) {
        let sender = self.sender();
        thread::spawn(move || {
            if let Err(error) = pass_messages(listener, &sender) {
                let _ = sender.send(Event::Disconnected(error));
            }
        });
    }
}

fn pass_messages(listener: UnixListener, sender: &Sender) -> io::Result<()> {
    let (socket, _) = listener.accept()?;
    drop(listener);
    let link = Link::new(socket.try_clone()?);
    let mut reader = BufReader::with_capacity(2 * MAX_PAYLOAD, socket);
    let mut event = Event::Connected(link.clone());
    while sender.send(event).is_ok() {
        event = Event::Message(link.receive(&mut reader)?);
    }
    Ok(())
}

fn is_under_nohup() -> bool {
    // SAFETY: all zeros is a valid sigaction, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
