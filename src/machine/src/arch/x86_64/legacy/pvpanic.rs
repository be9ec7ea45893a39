//! The pvpanic port, on which a guest's kernel reports its own panic.

use std::sync::Arc;

use crate::arch::diagnosis::BootNeeds;
use crate::log_budget::LogBudget;
use crate::memory::Memory;

pub(crate) const PORT: u16 = 0x505;
const PANICKED: u8 = 1;
const CRASH_KERNEL_LOADED: u8 = 2;
/// What a read gives: the events that the guest may report.
pub(crate) const EVENTS: u8 = PANICKED | CRASH_KERNEL_LOADED;

#[derive(Default)]
pub(crate) struct PanicNotifier {
    log: LogBudget,
    /// Taken at the first panic, so that a guest cannot have its RAM searched again and again.
    pub boot: Option<(Arc<Memory>, BootNeeds)>,
}

impl PanicNotifier {
    /// What happens next is the guest's choice, by its `panic=` setting.
    pub fn write(&mut self, events: u8) {
        if events & EVENTS != 0 && self.log.allows() {
            let next = if events & PANICKED == 0 {
                ", and starts its crash kernel"
            } else {
                ""
            };
            let cause = (self.boot.take())
                .and_then(|(memory, needs)| needs.diagnose(&memory))
                .map(|cause| format!(": {}", cause.in_one_line()));
            log::error!(
                "the guest kernel panicked{next}{}",
                cause.unwrap_or_default()
            );
        }
    }
}
