//! Ending a command that has run for too long.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Each signal, and how long it has to work. After the last, init flushes the drives.
const SIGNALS: [(u8, Duration); 2] = [(15, Duration::from_secs(3)), (9, Duration::from_secs(10))];

/// A time above zero: a number of seconds, or the likes of `90s`, `5m` and `1h 30m`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TimeLimit(pub Duration);

impl FromStr for TimeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // To the crate, a capital M is a month.
            Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
        };
        (time.filter(|it| !it.is_zero()).map(Self))
            .ok_or("write a time above zero, such as 30s, 5m or 1h")
    }
}

impl std::fmt::Display for TimeLimit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

/// The steps from a time limit to the end of the guest.
pub struct Countdown {
    /// When the next step is.
    pub due: Option<Instant>,
    steps: usize,
    lingered: u32,
}

impl Countdown {
    pub fn start(limit: Option<TimeLimit>) -> Self {
        let due = limit.and_then(|limit| Instant::now().checked_add(limit.0));
        Self {
            due,
            steps: 0,
            lingered: 0,
        }
    }

    pub fn has_expired(&self) -> bool {
        self.steps > 0
    }

    /// Gives the last output another second. Returns false once the guest has used up ten of those.
    pub fn linger(&mut self, is_waiting_for_reader: bool) -> bool {
        self.due = Some(Instant::now() + Duration::from_secs(1));
        self.lingered += u32::from(!is_waiting_for_reader);
        self.lingered <= 10
    }

    /// The signal to send now. `None` if it is time to end the guest.
    pub fn step(&mut self) -> Option<u8> {
        let &(signal, grace) = SIGNALS.get(self.steps)?;
        (self.due, self.steps) = (Some(Instant::now() + grace), self.steps + 1);
        Some(signal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_is_seconds_and_zero_is_no_limit_to_give() {
        for (text, milliseconds) in [
            ("2", 2000),
            ("0.5", 500),
            ("90s", 90_000),
            ("5M", 300_000),
            ("1h 1m", 3_660_000),
        ] {
            assert_eq!(
                text.parse(),
                Ok(TimeLimit(Duration::from_millis(milliseconds)))
            );
        }
        for text in ["", "0", "0s", "-1", "inf", "NaN", "5x"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }
}
