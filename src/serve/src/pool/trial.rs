//! Judging a function by its first sandboxes.

use jumpjack_error::Error;

use crate::call::Fault;

pub enum Trial {
    Works,
    /// Its entry point runs, and never asks for an event.
    CodeFails(Error),
    CannotRun(Error),
}

/// It counts starts, and not the sandboxes that are ready at one time, which calls may be using up.
pub struct Tally {
    awaited: usize,
    has_worked: bool,
}

impl Tally {
    pub fn of(starts: usize) -> Self {
        Self {
            awaited: starts,
            has_worked: false,
        }
    }

    /// Takes how one start ended, and gives the verdict once there is one.
    pub fn count(&mut self, function: &str, fault: Option<Fault>) -> Option<Trial> {
        self.awaited = self.awaited.saturating_sub(1);
        self.has_worked |= fault.is_none();
        let doing = format!("cannot start the function \"{function}\"");
        let help =
            "its entry point must be a Lambda runtime that asks for events; the log has its output";
        match fault.filter(|_| !self.has_worked) {
            Some(Fault::Setup(error)) => Some(Trial::CannotRun(error.context(doing))),
            _ if self.awaited > 0 => None,
            Some(fault) => Some(Trial::CodeFails(
                Error::new(fault.cause()).context(doing).help(help),
            )),
            None => Some(Trial::Works),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sandbox_that_works_outweighs_those_that_fail() {
        let (crash, setup) = (
            || Some(Fault::OutOfMemory),
            || Some(Fault::Setup(Error::new("no room"))),
        );
        let verdict = |starts: [Option<Fault>; 2]| {
            let mut tally = Tally::of(2);
            starts
                .into_iter()
                .enumerate()
                .find_map(|(at, it)| Some((at, tally.count("f", it)?)))
        };
        for starts in [
            [None, None],
            [crash(), None],
            [None, crash()],
            [None, setup()],
        ] {
            assert!(matches!(verdict(starts), Some((1, Trial::Works))));
        }
        assert!(matches!(
            verdict([crash(), crash()]),
            Some((1, Trial::CodeFails(_)))
        ));
        assert!(matches!(
            verdict([setup(), None]),
            Some((0, Trial::CannotRun(_)))
        ));
    }
}
