//! A microVM after its boot, running or paused.

use std::collections::BTreeMap;
use std::sync::Arc;

use jumpjack_error::{Error, Result};
use jumpjack_machine::{Machine, Metrics};
use jumpjack_mmds::Service;
use serde_json::{Value, json};

use crate::bodies::{DrivePatch, InterfacePatch, LimiterBody, RandomizationBody};
use crate::description::Description;
use crate::request::Command;

const PAGES_PER_MIB: u32 = 256;

pub(crate) struct Running {
    pub machine: Machine,
    pub description: Description,
    mmds: Option<Arc<Service>>,
    is_clone: bool,
    has_snapshot: bool,
    /// By drive, since the last report. A file that cannot be opened never reaches the device, which counts all else.
    failed_updates: BTreeMap<String, u64>,
}

impl Running {
    pub fn new(
        machine: Machine,
        description: Description,
        mmds: Option<Arc<Service>>,
        is_clone: bool,
    ) -> Self {
        Self {
            machine,
            description,
            mmds,
            is_clone,
            has_snapshot: false,
            failed_updates: BTreeMap::new(),
        }
    }

    pub fn has_mmds(&self) -> bool {
        self.mmds.is_some()
    }

    pub fn report(&mut self, metrics: &mut Metrics) {
        self.machine.report(metrics);
        for (id, count) in std::mem::take(&mut self.failed_updates) {
            metrics.add_failed_updates(&id, count);
        }
        if let Some(mmds) = &self.mmds {
            metrics.add("mmds", mmds.take_counts());
        }
    }

    pub fn obey(&mut self, command: Command) -> Result<Option<Value>> {
        match command {
            Command::Randomization => return Ok(Some(self.randomization())),
            Command::BalloonStatistics => return self.balloon_statistics().map(Some),
            Command::PluggedMemory => return self.plugged_memory().map(Some),
            Command::HintingStatus => {
                let status = self.machine.hinting_status()?;
                return Ok(Some(
                    json!({"host_cmd": status.host_cmd, "guest_cmd": status.guest_cmd}),
                ));
            }
            Command::StartHinting(body) => self
                .machine
                .start_hinting(body.acknowledge_on_stop != Some(false))?,
            Command::StopHinting => self.machine.stop_hinting()?,
            Command::RequestMemory(patch) => {
                self.description.memory_hotplug()?;
                self.machine.request_memory(patch.requested_size_mib)?;
            }
            Command::Unplug(kind, id) => self.unplug(kind, &id)?,
            Command::Pmem(patch) => {
                let pmem = self.description.pmem(&patch.id)?;
                self.machine
                    .limit_pmem(&patch.id, LimiterBody::limit(patch.rate_limiter))?;
                pmem.rate_limiter = LimiterBody::patched(pmem.rate_limiter, patch.rate_limiter);
            }
            Command::Pause => self.machine.pause()?,
            Command::Resume => self.machine.resume()?,
            Command::CtrlAltDel => self.machine.press_ctrl_alt_del()?,
            Command::Drive(patch) => self.patch_drive(patch)?,
            Command::Interface(patch) => self.patch_interface(&patch)?,
            Command::Balloon(patch) => {
                let balloon = self.description.balloon()?;
                self.machine.set_balloon_target(patch.amount_mib)?;
                balloon.amount_mib = patch.amount_mib;
            }
            Command::StatisticsInterval(patch) => {
                let balloon = self.description.balloon()?;
                self.machine
                    .set_balloon_statistics_interval(patch.stats_polling_interval_s)?;
                balloon.stats_polling_interval_s = patch.stats_polling_interval_s;
            }
            Command::Snapshot(kind, body) => {
                self.machine.save(
                    kind,
                    json!(self.description),
                    &body.snapshot_path,
                    &body.mem_file_path,
                )?;
                self.has_snapshot = true;
            }
        }
        Ok(None)
    }

    fn patch_drive(&mut self, patch: DrivePatch) -> Result<()> {
        let drive = self.description.drive(&patch.drive_id)?;
        let is_empty = patch.path_on_host.is_none() && patch.rate_limiter.is_none();
        match (drive.socket.is_some(), is_empty) {
            (true, true) => return self.machine.refresh_drive(&patch.drive_id),
            (true, false) => {
                return Err(
                    Error::new("a vhost-user drive has no path_on_host or rate_limiter")
                        .help("change them in the back end, and send drive_id alone"),
                );
            }
            (false, true) => {
                return Err(Error::new("the request changes nothing")
                    .help("give path_on_host, rate_limiter or both"));
            }
            (false, false) => {}
        }
        if let Some(path) = patch.path_on_host {
            (drive.open_replacement(&path))
                .and_then(|storage| self.machine.replace_drive(&drive.drive_id, storage))
                .inspect_err(|_| *self.failed_updates.entry(patch.drive_id).or_default() += 1)?;
            drive.path_on_host = Some(path);
        }
        drive.rate_limiter = LimiterBody::patched(drive.rate_limiter, patch.rate_limiter);
        self.machine
            .limit_drive(&drive.drive_id, LimiterBody::limit(patch.rate_limiter))
    }

    fn patch_interface(&mut self, patch: &InterfacePatch) -> Result<()> {
        let interface = self.description.interface(&patch.iface_id)?;
        interface.rx_rate_limiter =
            LimiterBody::patched(interface.rx_rate_limiter, patch.rx_rate_limiter);
        interface.tx_rate_limiter =
            LimiterBody::patched(interface.tx_rate_limiter, patch.tx_rate_limiter);
        let [receive, transmit] =
            [patch.rx_rate_limiter, patch.tx_rate_limiter].map(LimiterBody::limit);
        self.machine
            .limit_interface(&patch.iface_id, receive, transmit)
    }

    fn plugged_memory(&self) -> Result<Value> {
        let mut answer = json!(self.description.memory_hotplug()?);
        let [plugged, requested] = self.machine.plugged_memory()?;
        (answer["plugged_size_mib"], answer["requested_size_mib"]) =
            (plugged.into(), requested.into());
        Ok(answer)
    }

    fn randomization(&self) -> Value {
        let report = self.machine.randomization();
        let applied_by = report.entropy_bits.map_or("guest", |_| "monitor");
        json!(RandomizationBody {
            mode: report.mode.to_string(),
            applied_by: applied_by.into(),
            entropy_bits: report.entropy_bits,
            load_time_us: crate::metrics::microseconds(report.load_time),
            fingerprint: report.fingerprint.map(hex::encode),
            from_snapshot: self.is_clone,
            shared_with_clones: self.is_clone || self.has_snapshot,
        })
    }

    fn balloon_statistics(&mut self) -> Result<Value> {
        self.description.balloon()?;
        let statistics = self.machine.balloon_statistics()?;
        let mut answer = json!(statistics.guest);
        for (name, pages) in [
            ("target", statistics.target_pages),
            ("actual", statistics.actual_pages),
        ] {
            answer[format!("{name}_pages")] = pages.into();
            answer[format!("{name}_mib")] = (pages / PAGES_PER_MIB).into();
        }
        Ok(answer)
    }
}
