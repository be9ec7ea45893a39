//! The launcher's side of the conversation, from the command's start to the last of its output.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::Error;
use jumpjack_init::wire::{Link, Message, Status};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::events::{Event, Events};
use super::forward::{self, Forward};
use super::heartbeat::Heartbeat;
use super::{Interruption, MORE_MEMORY, stdio};
use crate::terminal::{self, READER_PATIENCE, RawMode, say};

/// How long a guest may take to show that it is alive, once the user wants the command stopped.
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
/// How long output waits for a reader, once the user has killed the command or the guest is gone.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(2);
/// A command may catch a signal to stop, as a local one may. At this many, the machine is ended.
const STOP_SIGNAL_LIMIT: u32 = 3;

pub struct Conversation {
    /// Messages for the guest. Another thread sends them, since the guest may have stopped reading.
    outbox: SyncSender<Message>,
    status: Option<Status>,
    /// Outputs that are not written to their end, and those of them that never will be.
    open_outputs: u32,
    cut_outputs: u32,
    stop_signals: u32,
    has_run_out_of_memory: bool,
    /// When to give up, and the signal that this is then put down to.
    deadline: Option<(Instant, u8)>,
    heartbeat: Option<Heartbeat>,
}

impl Conversation {
    pub fn hold(
        link: &Link,
        events: &Events,
        forwards: Vec<Forward>,
        heartbeat: Option<Heartbeat>,
    ) -> Result<Status, Interruption> {
        let streams = stdio::describe();
        let raw_mode = streams.terminal.map(|_| RawMode::enter()).transpose();
        let _raw_mode = raw_mode.map_err(Interruption::Failed)?;
        stdio::relay_output(link, &events.sender());
        // Nothing has been sent yet, so this cannot block. A failure arrives as an event.
        let _ = link.send(Message::Start(streams));
        stdio::relay_input(link, events.sender(), streams.terminal.is_some());
        let connections = forward::start(link, forwards);

        let conversation = Self {
            outbox: spawn_outbox(link.clone()),
            status: None,
            open_outputs: 2,
            cut_outputs: 0,
            stop_signals: 0,
            has_run_out_of_memory: false,
            deadline: None,
            heartbeat,
        };
        let status = conversation.follow(events)?;
        connections.await_delivery();
        Ok(status)
    }

    fn follow(mut self, events: &Events) -> Result<Status, Interruption> {
        loop {
            if let (Some(status), 0) = (self.status, self.open_outputs) {
                return Ok(status);
            }
            let deadline = self.deadline.map(|(time, _)| time);
            let ping = self.heartbeat.as_ref().map(|it| it.due);
            let next = deadline.into_iter().chain(ping).min();
            match events.next(next) {
                Some(Event::Disconnected(error)) => {
                    self.await_last_output(events);
                    return Err(disconnection(&error));
                }
                Some(event) => self.handle(event)?,
                None if next == deadline => return self.status.ok_or_else(|| self.give_up()),
                None => self.ping()?,
            }
        }
    }

    fn ping(&mut self) -> Result<(), Interruption> {
        (self.heartbeat.iter_mut().try_for_each(Heartbeat::ping)).map_err(Interruption::Lost)?;
        self.tell(Message::Ping);
        Ok(())
    }

    /// What a command printed just before its guest crashed is often the best clue.
    fn await_last_output(&mut self, events: &Events) {
        let deadline = Instant::now() + OUTPUT_PATIENCE;
        while self.open_outputs > self.cut_outputs {
            match events.next(Some(deadline)) {
                Some(Event::OutputDone(_) | Event::OutputCut) => self.open_outputs -= 1,
                Some(_) => {}
                None => return,
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), Interruption> {
        match event {
            Event::Message(message) => self.hear(message)?,
            Event::Signal(number) => self.pass_signal(number)?,
            Event::InterruptKey => self.check_alive(SIGINT.to_le_bytes()[0]),
            Event::Resized => self.tell(Message::Resize(terminal::size())),
            Event::OutputDone(Ok(())) => self.open_outputs -= 1,
            Event::OutputDone(Err(error)) => {
                let error = Error::new(error).context("cannot pass the command's output on");
                return Err(Interruption::Failed(error));
            }
            Event::OutputCut => self.cut_outputs += 1,
            // When the machine ends, so does the connection, but only after all that was sent.
            Event::MachineEnded | Event::Connected(_) | Event::Disconnected(_) => {}
        }
        Ok(())
    }

    fn hear(&mut self, message: Message) -> Result<(), Interruption> {
        match (message, self.status) {
            (Message::Pong, status) => {
                self.heartbeat.iter_mut().for_each(Heartbeat::pong);
                if status.is_none() {
                    self.deadline = None;
                }
            }
            (Message::Ended(status), None) => {
                self.status = Some(status);
                self.deadline = match status {
                    Status::Killed(signal) if self.stop_signals > 0 => {
                        Some((Instant::now() + OUTPUT_PATIENCE, signal))
                    }
                    _ if terminal::is_impatient() => Some((Instant::now() + READER_PATIENCE, 0)),
                    _ => None,
                };
            }
            (Message::OutOfMemory, None) => {
                if !std::mem::replace(&mut self.has_run_out_of_memory, true) {
                    let machine = match self.heartbeat {
                        Some(_) => "emulated host",
                        None => "guest",
                    };
                    say(format_args!(
                        "jumpjack: the {machine} ran out of memory; {MORE_MEMORY}"
                    ));
                }
            }
            (Message::Failed(why), _) => return Err(Interruption::Lost(Error::new(why))),
            _ => return Err(Interruption::Lost(Error::new("its init spoke out of turn"))),
        }
        Ok(())
    }

    fn pass_signal(&mut self, number: u8) -> Result<(), Interruption> {
        let asks_to_stop = matches!(number.into(), SIGINT | SIGQUIT | SIGTERM | SIGHUP);
        if asks_to_stop {
            self.stop_signals += 1;
            if self.status.is_some() || self.stop_signals == STOP_SIGNAL_LIMIT {
                return Err(Interruption::Signal(number));
            }
            self.check_alive(number);
        }
        self.tell(Message::Signal(number));
        Ok(())
    }

    fn check_alive(&mut self, signal: u8) {
        if self.deadline.is_none() {
            self.deadline = Some((Instant::now() + ANSWER_PATIENCE, signal));
            self.tell(Message::Ping);
        }
    }

    fn give_up(&self) -> Interruption {
        say("jumpjack: the guest does not answer, so it was stopped");
        Interruption::Signal(self.deadline.map_or(0, |(_, signal)| signal))
    }

    /// The outbox fills only when the guest has stopped reading, and then nothing would reach it.
    fn tell(&self, message: Message) {
        let _ = self.outbox.try_send(message);
    }
}

fn spawn_outbox(link: Link) -> SyncSender<Message> {
    let (sender, receiver) = mpsc::sync_channel(256);
    thread::spawn(move || receiver.iter().try_for_each(|message| link.send(message)));
    sender
}

fn disconnection(error: &io::Error) -> Interruption {
    Interruption::Lost(match error.kind() {
        ErrorKind::InvalidData => Error::new(error).context("it broke the protocol"),
        _ => Error::new("it ended before the command did"),
    })
}
