//! The serial console.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use jumpjack_error::{Context, Result};
use rustix::event::PollFlags;
use vm_superio::Serial;
use vm_superio::serial::NoEvents;

use super::interrupt::Line;
use super::wakeup::{Wakeup, wait};
use crate::exit::Ending;
use crate::lock;

pub(crate) const FIRST_PORT: u16 = 0x3f8;
pub(crate) const LAST_PORT: u16 = 0x3ff;
pub(crate) const IRQ: u8 = 4;

const INTERRUPT_ENABLE: u8 = 1;
const LINE_STATUS: u8 = 5;
const RECEIVE_INTERRUPT: u8 = 1;
/// Linux writes this only to see whether the register exists.
const EVERY_INTERRUPT: u8 = 0x0f;
/// So many reads of the line status in a row are a guest that waits for input.
const POLLS: u8 = 16;

/// The host's ends of the serial port.
#[derive(Debug)]
pub struct Console {
    /// What the guest reads, if anything.
    pub input: Option<File>,
    /// Where the guest writes. When this is full the guest waits, so nothing is lost.
    pub output: File,
}

impl Console {
    /// This process's standard input and output.
    pub fn standard_streams() -> Result<Self> {
        let duplicate = |stream: &dyn AsFd| {
            stream
                .as_fd()
                .try_clone_to_owned()
                .map(File::from)
                .context(|| "cannot use the standard streams")
        };
        Ok(Self {
            input: Some(duplicate(&io::stdin())?),
            output: duplicate(&io::stdout())?,
        })
    }
}

/// What the UART's own state leaves out.
#[derive(Debug, Default, Clone)]
struct State {
    /// A driver empties the UART as it starts, so input is held back until the guest listens.
    is_listening: bool,
    polls: u8,
    held_input: VecDeque<u8>,
}

struct Uart {
    chip: Serial<Line, NoEvents, Output>,
    state: State,
}

pub(crate) struct SerialPort {
    uart: Mutex<Uart>,
    input_taken: Wakeup,
}

impl SerialPort {
    pub fn new(line: Line, file: File, ending: Arc<Ending>) -> Result<Self> {
        let chip = Serial::new(
            line,
            Output {
                file: Some(file),
                ending,
            },
        );
        Ok(Self {
            uart: Mutex::new(Uart {
                chip,
                state: State::default(),
            }),
            input_taken: Wakeup::new()?,
        })
    }

    pub fn read(&self, port: u16) -> u8 {
        let (mut uart, register) = (lock(&self.uart), register(port));
        uart.state.polls = if register == LINE_STATUS {
            uart.state.polls.saturating_add(1)
        } else {
            0
        };
        uart.state.is_listening |= uart.state.polls >= POLLS;
        let value = uart.chip.read(register);
        self.pass_input(&mut uart);
        value
    }

    pub fn write(&self, port: u16, value: u8) {
        let (mut uart, register) = (lock(&self.uart), register(port));
        // Neither the line nor the output reports errors.
        let _ = uart.chip.write(register, value);
        uart.state.polls = 0;
        if register == INTERRUPT_ENABLE && !uart.state.is_listening {
            let enabled = uart.chip.state().interrupt_enable;
            uart.state.is_listening =
                enabled & RECEIVE_INTERRUPT != 0 && enabled != EVERY_INTERRUPT;
        }
        self.pass_input(&mut uart);
    }

    /// Takes one step in moving `input` to the guest, or returns because the machine is ending.
    pub fn feed(&self, input: &mut Option<File>, ending: &Ending) -> Result<()> {
        self.input_taken.clear();
        let wants_more = input.is_some() && lock(&self.uart).state.held_input.is_empty();
        let Some(file) = input.as_mut().filter(|_| wants_more) else {
            return wait(
                [
                    (ending.as_fd(), PollFlags::IN),
                    (self.input_taken.as_fd(), PollFlags::IN),
                ],
                None,
            )
            .map(drop);
        };
        if wait(
            [
                (ending.as_fd(), PollFlags::IN),
                (file.as_fd(), PollFlags::IN),
            ],
            None,
        )? != [false, true]
        {
            return Ok(());
        }
        let mut bytes = [0; 256];
        match file.read(&mut bytes) {
            Err(error) if is_passing(&error) => {}
            Ok(0) | Err(_) => *input = None,
            Ok(length) => {
                let mut uart = lock(&self.uart);
                uart.state.held_input.extend(&bytes[..length]);
                self.pass_input(&mut uart);
            }
        }
        Ok(())
    }

    fn pass_input(&self, Uart { chip, state }: &mut Uart) {
        if state.is_listening && !state.held_input.is_empty() {
            let taken = chip
                .enqueue_raw_bytes(state.held_input.make_contiguous())
                .unwrap_or(0);
            state.held_input.drain(..taken);
            if state.held_input.is_empty() {
                self.input_taken.wake();
            }
        }
    }
}

fn register(port: u16) -> u8 {
    (port - FIRST_PORT).to_le_bytes()[0]
}

fn is_passing(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
    )
}

/// Waits for room until the machine ends, and drops everything once the reader is gone.
struct Output {
    file: Option<File>,
    ending: Arc<Ending>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while let Some(file) = &mut self.file {
            match file.write(bytes) {
                Err(_) if self.ending.is_stopping() => break,
                Err(error) if is_passing(&error) => {
                    wait(
                        [
                            (self.ending.as_fd(), PollFlags::IN),
                            (file.as_fd(), PollFlags::OUT),
                        ],
                        None,
                    )
                    .map_err(io::Error::other)?;
                }
                Err(error) => {
                    log::warn!("the guest's console output is dropped from here on: {error}");
                    self.file = None;
                }
                written => return written,
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
