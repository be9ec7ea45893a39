//! The keyboard controller: the guest's way to reset, with a keyboard that has only Ctrl-Alt-Del.
//!
//! `vm-superio` has only the reset, and Linux waits half a second for each answer that is missing.

use std::collections::VecDeque;

use jumpjack_error::{Error, Result};

use crate::Exit;
use crate::irq::Line;
use crate::snapshot::schema::x86_64 as schema;

pub(crate) const DATA_PORT: u16 = 0x60;
pub(crate) const COMMAND_PORT: u16 = 0x64;
pub(crate) const IRQ: u8 = 1;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const SELF_TEST: u8 = 0xaa;
const READ_OUTPUT_PORT: u8 = 0xd0;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
pub(crate) const RESET: u8 = 0xfe;

const IDENTIFY_KEYBOARD: u8 = 0xf2;
const RESET_KEYBOARD: u8 = 0xff;
const ACKNOWLEDGED: u8 = 0xfa;

const DATA_WAITING: u8 = 1;
const PARAMETER_EXPECTED: u8 = 1 << 3;
const UNLOCKED: u8 = 1 << 4;
const INTERRUPTS_ON: u8 = 1;
const SELF_TEST_PASSED: u8 = 1 << 2;
const BUFFER_SIZE: usize = 16;
/// The three keys going down, in scan code set 2.
const CTRL_ALT_DEL: [u8; 4] = [0x14, 0x11, 0xe0, 0x71];

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        read_count, write_count, reset_count, missed_read_count, missed_write_count,
    }
    zeros { error_count }
}

pub(crate) struct KeyboardController {
    control: u8,
    output_port: u8,
    /// The command that the next data byte belongs to.
    awaiting: Option<u8>,
    buffer: VecDeque<u8>,
    pub counters: Counters,
    line: Line,
}

impl KeyboardController {
    pub fn new(line: Line) -> Self {
        Self {
            control: INTERRUPTS_ON | SELF_TEST_PASSED,
            output_port: 0,
            awaiting: None,
            buffer: VecDeque::new(),
            counters: Counters::default(),
            line,
        }
    }

    pub fn save(&self) -> schema::Keyboard {
        schema::Keyboard {
            control: self.control,
            output_port: self.output_port,
            awaiting: self.awaiting,
            buffer: self.buffer.clone().into(),
        }
    }

    pub fn restore(&mut self, saved: &schema::Keyboard) {
        (self.control, self.output_port) = (saved.control, saved.output_port);
        (self.awaiting, self.buffer) = (saved.awaiting, saved.buffer.clone().into());
    }

    pub fn press_ctrl_alt_del(&mut self) -> Result<()> {
        if self.buffer.len() + CTRL_ALT_DEL.len() > BUFFER_SIZE {
            return Err(Error::new("the guest has not read the keys that were sent before")
                .help("resume it if it is paused; its kernel needs CONFIG_SERIO_I8042, CONFIG_KEYBOARD_ATKBD and CONFIG_VT"));
        }
        self.answer(&CTRL_ALT_DEL);
        Ok(())
    }

    pub fn read(&mut self, port: u16) -> u8 {
        self.counters.read_count.bump();
        if port == COMMAND_PORT {
            let waiting = if self.buffer.is_empty() {
                0
            } else {
                DATA_WAITING
            };
            return UNLOCKED | waiting | self.awaiting.map_or(0, |_| PARAMETER_EXPECTED);
        }
        if self.buffer.is_empty() {
            self.counters.missed_read_count.bump();
        }
        let byte = self.buffer.pop_front().unwrap_or(0);
        self.interrupt();
        byte
    }

    pub fn write(&mut self, port: u16, byte: u8) -> Option<Exit> {
        self.counters.write_count.bump();
        match (port, byte, self.awaiting.take()) {
            (COMMAND_PORT, RESET, _) => {
                self.counters.reset_count.bump();
                return Some(Exit::Reboot);
            }
            (COMMAND_PORT, READ_CONTROL, _) => self.buffer = [self.control].into(),
            (COMMAND_PORT, READ_OUTPUT_PORT, _) => self.buffer = [self.output_port].into(),
            (COMMAND_PORT, SELF_TEST, _) => self.buffer = [0x55].into(),
            (COMMAND_PORT, WRITE_CONTROL | WRITE_OUTPUT_PORT, _) => self.awaiting = Some(byte),
            (COMMAND_PORT, ..) => self.counters.missed_write_count.bump(),
            (_, _, Some(WRITE_CONTROL)) => self.control = byte,
            (_, _, Some(_)) => self.output_port = byte,
            (_, IDENTIFY_KEYBOARD, None) => self.answer(&[ACKNOWLEDGED, 0xab, 0x83]),
            (_, RESET_KEYBOARD, None) => self.answer(&[ACKNOWLEDGED, 0xaa]),
            (_, _, None) => self.answer(&[ACKNOWLEDGED]),
        }
        None
    }

    fn answer(&mut self, bytes: &[u8]) {
        self.buffer.extend(bytes);
        self.buffer.truncate(BUFFER_SIZE);
        self.interrupt();
    }

    fn interrupt(&self) {
        if !self.buffer.is_empty() && self.control & INTERRUPTS_ON != 0 {
            self.line.pulse();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_not_taken_for_a_reset() {
        let mut controller = KeyboardController::new(Line::Counted(Default::default()));
        assert_eq!(controller.write(COMMAND_PORT, WRITE_CONTROL), None);
        assert_eq!(controller.write(DATA_PORT, RESET), None);
        controller.write(COMMAND_PORT, READ_CONTROL);
        assert_eq!(
            [COMMAND_PORT, DATA_PORT, COMMAND_PORT].map(|port| controller.read(port)),
            [0x11, RESET, 0x10]
        );
        assert_eq!(controller.write(COMMAND_PORT, RESET), Some(Exit::Reboot));
    }

    #[test]
    fn ctrl_alt_del_is_sent_whole_or_refused() {
        let mut controller = KeyboardController::new(Line::Counted(Default::default()));
        controller.write(DATA_PORT, 0xf4);
        let sent = (0..5)
            .filter(|_| controller.press_ctrl_alt_del().is_ok())
            .count();
        assert_eq!(sent, 3);
        assert_eq!(
            [0; 5].map(|_| controller.read(DATA_PORT)),
            [ACKNOWLEDGED, 0x14, 0x11, 0xe0, 0x71]
        );
    }

    #[test]
    fn an_unknown_command_and_a_read_of_no_data_are_counted_as_missed() {
        let mut controller = KeyboardController::new(Line::Counted(Default::default()));
        controller.write(COMMAND_PORT, 0xa7);
        controller.write(COMMAND_PORT, SELF_TEST);
        assert_eq!([0; 3].map(|_| controller.read(DATA_PORT)), [0x55, 0, 0]);
        let counts = controller.counters.take();
        assert_eq!(
            [counts["missed_write_count"], counts["missed_read_count"]],
            [1, 2]
        );
    }

    #[test]
    fn unread_answers_do_not_pile_up() {
        let mut controller = KeyboardController::new(Line::Counted(Default::default()));
        for _ in 0..1000 {
            controller.write(DATA_PORT, IDENTIFY_KEYBOARD);
        }
        assert_eq!(controller.buffer.len(), BUFFER_SIZE);
    }
}
