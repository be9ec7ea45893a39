//! The serial port.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use jumpjack_error::{Error, Result};
use jumpjack_telemetry::Counts;
use rustix::event::PollFlags;
use vm_superio::Serial;
use vm_superio::serial::{NoEvents, SerialState};

use crate::console::{Console, Counters, Output, is_transient};
use crate::exit::Ending;
use crate::gate::Gate;
use crate::irq::Line;
use crate::lock;
use crate::snapshot::schema::x86_64 as schema;
use crate::wakeup::{Wakeup, wait};

pub(crate) const FIRST_PORT: u16 = 0x3f8;
pub(crate) const LAST_PORT: u16 = 0x3ff;
pub(crate) const IRQ: u8 = 4;

const INTERRUPT_ENABLE: u8 = 1;
const LINE_STATUS: u8 = 5;
const RECEIVE_INTERRUPT: u8 = 1;
const RECEIVE_CAUSE: u8 = 4;
/// Linux writes this only to see whether the register exists.
const EVERY_INTERRUPT: u8 = 0x0f;
/// So many reads of the line status in a row are a guest that waits for input.
const POLLS: u8 = 16;

/// A driver empties the UART as it starts, so input is held back until the guest listens.
#[derive(Debug, Default)]
struct Input {
    is_listening: bool,
    polls: u8,
    held: VecDeque<u8>,
}

struct Uart {
    chip: Serial<Line, NoEvents, Output>,
    input: Input,
}

pub(crate) struct SerialPort {
    uart: Mutex<Uart>,
    input_taken: Wakeup,
    counters: Arc<Counters>,
}

impl SerialPort {
    pub fn new(line: Line, console: &Console, saved: Option<&schema::Serial>) -> Result<Self> {
        let (mut chip, mut input) = (SerialState::default(), Input::default());
        if let Some(saved) = saved {
            for (register, value) in registers(&mut chip).into_iter().zip(saved.registers) {
                *register = value;
            }
            input.is_listening = saved.is_listening;
        }
        let counters = Arc::<Counters>::default();
        let output = Output::new(console, counters.clone());
        let chip = Serial::from_state(&chip, line, NoEvents, output).map_err(Error::new)?;
        Ok(Self {
            uart: Mutex::new(Uart { chip, input }),
            input_taken: Wakeup::new()?,
            counters,
        })
    }

    pub fn save(&self) -> schema::Serial {
        let uart = lock(&self.uart);
        let mut chip = uart.chip.state();
        chip.interrupt_identification &= !RECEIVE_CAUSE;
        schema::Serial {
            registers: registers(&mut chip).map(|register| *register),
            is_listening: uart.input.is_listening,
        }
    }

    pub fn take_counts(&self) -> Counts {
        self.counters.take()
    }

    pub fn read(&self, port: u16) -> u8 {
        let (mut uart, register) = (lock(&self.uart), register(port));
        uart.input.polls = if register == LINE_STATUS {
            uart.input.polls.saturating_add(1)
        } else {
            0
        };
        uart.input.is_listening |= uart.input.polls >= POLLS;
        let value = uart.chip.read(register);
        self.pass_input(&mut uart);
        value
    }

    pub fn write(&self, port: u16, value: u8) {
        let (mut uart, register) = (lock(&self.uart), register(port));
        // Neither the line nor the output reports errors.
        let _ = uart.chip.write(register, value);
        uart.input.polls = 0;
        if register == INTERRUPT_ENABLE && !uart.input.is_listening {
            let enabled = uart.chip.state().interrupt_enable;
            uart.input.is_listening =
                enabled & RECEIVE_INTERRUPT != 0 && enabled != EVERY_INTERRUPT;
        }
        self.pass_input(&mut uart);
    }

    /// Moves `file` to the guest, until it or the machine ends.
    pub fn feed(&self, mut file: &File, gate: &Gate, ending: &Ending) -> Result<()> {
        let mut bytes = [0; 256];
        while !ending.is_stopping() {
            self.input_taken.clear();
            let wants_more = lock(&self.uart).input.held.is_empty();
            let source = if wants_more {
                file.as_fd()
            } else {
                self.input_taken.as_fd()
            };
            let ready = wait(
                [ending.as_fd(), source].map(|source| (source, PollFlags::IN)),
                None,
            )?;
            if !wants_more || ready != [false, true] {
                continue;
            }
            match file.read(&mut bytes) {
                Err(error) if is_transient(&error) => {}
                Ok(0) | Err(_) => break,
                Ok(length) => {
                    let Some(_pass) = gate.enter() else { break };
                    let mut uart = lock(&self.uart);
                    uart.input.held.extend(&bytes[..length]);
                    self.pass_input(&mut uart);
                }
            }
        }
        Ok(())
    }

    fn pass_input(&self, Uart { chip, input }: &mut Uart) {
        if input.is_listening && !input.held.is_empty() {
            let taken = chip
                .enqueue_raw_bytes(input.held.make_contiguous())
                .unwrap_or(0);
            self.counters.read_count.add(taken);
            input.held.drain(..taken);
            if input.held.is_empty() {
                self.input_taken.wake();
            }
        }
    }
}

fn registers(chip: &mut SerialState) -> [&mut u8; 8] {
    [
        &mut chip.baud_divisor_low,
        &mut chip.baud_divisor_high,
        &mut chip.interrupt_enable,
        &mut chip.interrupt_identification,
        &mut chip.line_control,
        &mut chip.modem_control,
        &mut chip.modem_status,
        &mut chip.scratch,
    ]
}

fn register(port: u16) -> u8 {
    (port - FIRST_PORT).to_le_bytes()[0]
}
