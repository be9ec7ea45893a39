//! The virtio memory balloon, with statistics, free page hinting and free page reporting.

mod hinting;
mod statistics;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hinting::Hinting;
pub use hinting::HintingStatus;
use jumpjack_error::{Error, Result};
pub use statistics::BalloonStatistics;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use zerocopy::IntoBytes;

use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::arch::memory_map::{HIGH_MEMORY, PAGE};
use crate::log_budget::LogBudget;
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{Balloon, HugePages, MemoryMap, to_usize};

pub(crate) const GROUP: &str = "balloon";
const STATISTICS: u64 = 1 << 1;
const DEFLATE_ON_OOM: u64 = 1 << 2;
const HINTING: u64 = 1 << 3;
const REPORTING: u64 = 1 << 5;
/// Where the driver writes how many pages it has given up.
const ACTUAL_PAGES: u32 = 4;
const PAGES_PER_MIB: u32 = 256;
/// Linux sends 256 at a time.
const MAX_PAGES_AT_ONCE: usize = 1024;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        inflate_count, deflate_count, stats_updates_count, stats_update_fails,
        free_page_hint_count, free_page_hint_freed, free_page_hint_fails,
        free_page_report_count, free_page_report_freed, free_page_report_fails,
    }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::Stops, "event_fails"),
];

#[derive(Default)]
struct State {
    actual_pages: u32,
    figures: statistics::Figures,
}

pub(crate) struct BalloonDevice {
    config: Balloon,
    memory_map: MemoryMap,
    huge_pages: HugePages,
    state: State,
    hinting: Hinting,
    has_new_command: bool,
    /// Since when the driver's buffer of statistics has been in the queue. Answering it asks for new ones.
    statistics_read: Option<Instant>,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl BalloonDevice {
    pub fn new(config: Balloon, memory_map: MemoryMap, huge_pages: HugePages) -> Result<Self> {
        Balloon::check(config.target_mib, memory_map, huge_pages)?;
        if (config.free_page_reporting || config.free_page_hinting)
            && huge_pages == HugePages::Reserved
        {
            log::warn!(
                "free page reporting or hinting frees no huge page of 2 MiB: each stays reserved for this guest"
            );
        }
        Ok(Self {
            config,
            memory_map,
            huge_pages,
            state: State::default(),
            hinting: Hinting::default(),
            has_new_command: false,
            statistics_read: None,
            counters: Arc::default(),
            log: LogBudget::default(),
        })
    }

    pub fn set_target(&mut self, mib: u32) -> Result<()> {
        Balloon::check(mib, self.memory_map, self.huge_pages)?;
        self.config.target_mib = mib;
        Ok(())
    }

    pub fn set_statistics_interval(&mut self, seconds: u16) -> Result<()> {
        if (seconds == 0) != (self.config.statistics_interval_s == 0) {
            return Err(Error::new(
                "the balloon's statistics cannot be turned on or off after the boot",
            )
            .help("set stats_polling_interval_s before the boot"));
        }
        self.config.statistics_interval_s = seconds;
        Ok(())
    }

    pub fn statistics(&self) -> Result<BalloonStatistics> {
        if self.config.statistics_interval_s == 0 {
            return Err(Error::new("the balloon has no statistics")
                .help("set stats_polling_interval_s before the boot"));
        }
        Ok(BalloonStatistics {
            target_pages: self.target_pages(),
            actual_pages: self.state.actual_pages,
            guest: statistics::by_name(&self.state.figures),
        })
    }

    /// With `acknowledges_stop`, the guest gets its pages back as soon as it has hinted at them all.
    pub fn start_hinting(&mut self, acknowledges_stop: bool) -> Result<()> {
        self.hinting_status()?;
        self.hinting.start(acknowledges_stop);
        Ok(())
    }

    pub fn stop_hinting(&mut self) -> Result<()> {
        self.hinting_status()?;
        self.hinting.stop();
        Ok(())
    }

    pub fn hinting_status(&self) -> Result<HintingStatus> {
        if !self.config.free_page_hinting {
            return Err(Error::new("the balloon has no free page hinting")
                .help("set free_page_hinting before the boot"));
        }
        Ok(self.hinting.status)
    }

    fn target_pages(&self) -> u32 {
        self.config.target_mib.saturating_mul(PAGES_PER_MIB)
    }

    fn inflate(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(mut request) = ring.next()? {
            let count = request.from_driver.len() / size_of::<u32>();
            if count > MAX_PAGES_AT_ONCE {
                return Err(Violation("a request has too many pages"));
            }
            let mut pages = vec![0_u32; count];
            request.from_driver.copy_to(pages.as_mut_bytes());
            pages.sort_unstable();
            for run in pages.chunk_by(|page, next| next - page == 1) {
                let length = run.len() * to_usize(PAGE);
                self.release(ring.memory(), u64::from(run[0]) * PAGE, length);
            }
            self.counters.inflate_count.bump();
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    /// A page that the guest takes back is faulted in like any other.
    fn deflate(&self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(request) = ring.next()? {
            self.counters.deflate_count.bump();
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    fn take_hints(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(mut request) = ring.next()? {
            let mut command = 0_u32;
            if request
                .from_driver
                .copy_to(command.as_mut_bytes())
                .is_some()
            {
                self.has_new_command |= self.hinting.hear(command);
            }
            let is_running = self.hinting.is_running();
            for (start, length) in request
                .to_driver
                .guest_ranges(ring.memory())
                .filter(|_| is_running)
            {
                match self.release(ring.memory(), start, length) {
                    Some(freed) => self.counters.free_page_hint_freed.add(freed),
                    None => self.counters.free_page_hint_fails.bump(),
                }
                self.counters.free_page_hint_count.bump();
            }
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    fn take_free_pages(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(request) = ring.next()? {
            for (start, length) in request.to_driver.guest_ranges(ring.memory()) {
                match self.release(ring.memory(), start, length) {
                    Some(freed) => self.counters.free_page_report_freed.add(freed),
                    None => self.counters.free_page_report_fails.bump(),
                }
            }
            self.counters.free_page_report_count.bump();
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    fn release(&mut self, memory: &Memory, start: u64, length: usize) -> Option<usize> {
        // The first MiB holds the monitor's own structures.
        let kept = to_usize(HIGH_MEMORY.0.saturating_sub(start)).min(length);
        let released = memory.release(start + kept as u64, length - kept);
        if let Err(error) = &released
            && self.log.allows()
        {
            log::warn!("the balloon cannot take a range that the guest gave up: {error}");
        }
        released.ok()
    }

    fn poll_statistics(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        let is_due = self
            .statistics_due()
            .is_some_and(|due| due <= Instant::now());
        if is_due && let Some(request) = ring.next()? {
            ring.answer(request.head, 0)?;
        }
        if is_due || self.statistics_read.is_none() {
            self.statistics_read = None;
            if let Some(mut request) = ring.next()? {
                statistics::read(&mut request.from_driver, &mut self.state.figures);
                self.counters.stats_updates_count.bump();
                // The rest is a part of an entry, or more entries than any driver has.
                if !request.from_driver.is_empty() {
                    self.counters.stats_update_fails.bump();
                }
                self.statistics_read = Some(Instant::now());
                ring.put_back();
            }
        }
        Ok(())
    }

    fn statistics_due(&self) -> Option<Instant> {
        Some(self.statistics_read? + Duration::from_secs(self.config.statistics_interval_s.into()))
    }
}

impl Device for BalloonDevice {
    fn description(&self) -> Description {
        let (config, counters) = (self.config, self.counters.clone());
        let features = (STATISTICS * u64::from(config.statistics_interval_s > 0))
            | (HINTING * u64::from(config.free_page_hinting))
            | (REPORTING * u64::from(config.free_page_reporting));
        Description {
            group: GROUP,
            name: None,
            kind: VIRTIO_ID_BALLOON,
            features: features | (DEFLATE_ON_OOM * u64::from(config.deflate_on_oom)),
            queues: 2 + features.count_ones() as usize,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn is_kicked_in_line(&self) -> bool {
        self.config.free_page_hinting
    }

    fn config(&self) -> Vec<u8> {
        [
            self.target_pages(),
            self.state.actual_pages,
            self.hinting.status.host_cmd,
        ]
        .as_bytes()
        .to_vec()
    }

    fn write_config(&mut self, offset: u32, value: u32) -> bool {
        if offset == ACTUAL_PAGES {
            self.state.actual_pages = value;
        }
        offset == ACTUAL_PAGES
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        let [inflate, deflate, others @ ..] = rings else {
            self.statistics_read = None;
            return Ok(());
        };
        self.inflate(inflate)?;
        self.deflate(deflate)?;
        // Linux numbers the queues of the features that it accepted one after another.
        let mut others = others.iter_mut();
        let mut ring_of = |feature: u64| (features & feature != 0).then(|| others.next()).flatten();
        ring_of(STATISTICS).map_or(Ok(()), |ring| self.poll_statistics(ring))?;
        ring_of(HINTING).map_or(Ok(()), |ring| self.take_hints(ring))?;
        ring_of(REPORTING).map_or(Ok(()), |ring| self.take_free_pages(ring))
    }

    fn take_config_change(&mut self) -> bool {
        std::mem::take(&mut self.has_new_command)
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(self.statistics_due())
    }

    fn reset(&mut self) {
        (self.state, self.statistics_read) = (State::default(), None);
        self.hinting.status = HintingStatus::default();
    }

    fn save(&self) -> schema::Device {
        let State {
            actual_pages,
            figures,
        } = self.state;
        schema::Device::Balloon(Box::new(schema::Balloon {
            actual_pages,
            figures,
            last_hinting_run: self.hinting.last_run,
        }))
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Balloon(saved) = saved else {
            return None;
        };
        (self.state.actual_pages, self.state.figures) = (saved.actual_pages, saved.figures);
        if self.config.free_page_hinting {
            (self.hinting, self.has_new_command) =
                (Hinting::after_snapshot(saved.last_hinting_run), true);
        }
        Some(())
    }
}
