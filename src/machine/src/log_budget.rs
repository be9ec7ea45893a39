//! Keeping a guest from flooding the log.

/// Lets a kind of message that the guest can cause into the log only a few times.
#[derive(Debug, Default)]
pub(crate) struct LogBudget(u8);

impl LogBudget {
    const MESSAGES: u8 = 10;

    pub fn allows(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        if self.0 > Self::MESSAGES {
            jumpjack_telemetry::logger::SUPPRESSED.bump();
        }
        self.0 <= Self::MESSAGES
    }
}
