//! What the host can do to a machine that has started.

use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};

use super::{Machine, Parts};
use crate::devices::virtio::balloon::{self, BalloonDevice};
use crate::devices::virtio::block::{self, Block};
use crate::devices::virtio::mmio::Transport;
use crate::devices::virtio::net::{self, Net};
use crate::{BalloonStatistics, BlockBackend, RateLimit, cpu};

impl Machine {
    /// Returns once the vCPUs and the devices have all stopped. The guest's clock goes on.
    pub fn pause(&mut self) {
        self.parts().gate.close(|| cpu::kick(&self.threads.vcpus));
    }

    /// Lets a paused machine go on, unless another has used its drives since a snapshot.
    pub fn resume(&mut self) -> Result<()> {
        (self.drive_locks.take_back()).context(|| "the guest cannot resume")?;
        self.parts().gate.open();
        Ok(())
    }

    /// Whether it is paused.
    pub fn is_paused(&self) -> bool {
        self.parts().gate.is_closed()
    }

    /// Presses Ctrl-Alt-Del on the guest's keyboard.
    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        self.parts().bus.press_ctrl_alt_del()
    }

    /// Gives a drive other storage, and tells the guest if its size has changed.
    pub fn replace_drive(&mut self, id: &str, backend: impl BlockBackend + 'static) -> Result<()> {
        let backend = Arc::new(backend);
        let device = self.threads.parts.device(block::GROUP, Some(id))?;
        self.drive_locks.replace(id, &*backend, || {
            device.with_device(|drive: &mut Block| drive.replace_backend(backend.clone()))
        })
    }

    /// Changes the buckets that `limit` has.
    pub fn limit_drive(&self, id: &str, limit: RateLimit) -> Result<()> {
        let device = self.parts().device(block::GROUP, Some(id));
        device.map(|device| device.with_device(|drive: &mut Block| drive.update_limit(limit)))
    }

    /// Changes the buckets that the two limits have.
    pub fn limit_interface(&self, id: &str, receive: RateLimit, transmit: RateLimit) -> Result<()> {
        let device = self.parts().device(net::GROUP, Some(id));
        device
            .map(|device| device.with_device(|net: &mut Net| net.update_limits(receive, transmit)))
    }

    /// Asks the guest to bring its balloon to this size.
    pub fn set_balloon_target(&self, mib: u32) -> Result<()> {
        let device = self.parts().device(balloon::GROUP, None)?;
        if !device.is_live() {
            return Err(Error::new("the guest has not started its balloon")
                .help("wait until it has booted; its kernel needs CONFIG_VIRTIO_BALLOON"));
        }
        device.with_device(|balloon: &mut BalloonDevice| balloon.set_target(mib))
    }

    /// Changes how often the guest is asked for statistics, but not whether it is.
    pub fn set_balloon_statistics_interval(&self, seconds: u16) -> Result<()> {
        self.parts()
            .device(balloon::GROUP, None)?
            .with_device(|balloon: &mut BalloonDevice| balloon.set_statistics_interval(seconds))
    }

    /// The latest statistics.
    pub fn balloon_statistics(&self) -> Result<BalloonStatistics> {
        self.parts()
            .device(balloon::GROUP, None)?
            .with_device(|balloon: &mut BalloonDevice| balloon.statistics())
    }
}

impl Parts {
    fn device(&self, group: &str, id: Option<&str>) -> Result<&Transport> {
        let found = self.bus.virtio().iter().find(|device| device.is(group, id));
        found.ok_or_else(|| {
            let name = id.map(|id| format!(" \"{id}\"")).unwrap_or_default();
            Error::new(format!("the guest has no {group} device{name}"))
                .help("devices are added before the boot")
        })
    }
}
