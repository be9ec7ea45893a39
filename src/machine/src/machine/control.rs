//! What the host can do to a machine that has started. Nothing here waits without a deadline.

use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::{Machine, Parts};
use crate::deadline::PATIENCE;
use crate::kick::kick;
use crate::virtio::balloon::{self, BalloonDevice};
use crate::virtio::block::{self, Block};
use crate::virtio::core::VirtioDevice;
use crate::virtio::device_id;
use crate::virtio::net::{self, Net};
use crate::{BalloonStatistics, RateLimit, Storage};

impl Machine {
    /// Returns once the vCPUs have stopped and the devices are drained. The guest's clock goes on.
    /// If that takes too long, it fails and the guest keeps running.
    pub fn pause(&mut self) -> Result<()> {
        let busy = (self.parts().gate).close(PATIENCE, || kick(&self.threads.vcpus));
        if busy.is_empty() {
            return Ok(());
        }
        self.parts().proceed();
        let cause = |thread: &std::thread::Thread| match thread.name().unwrap_or_default() {
            drive if drive.starts_with(block::GROUP) => {
                format!("{drive} has requests that its storage has not answered")
            }
            other => format!("{other} is waiting for the guest's memory or for a drive"),
        };
        let causes = busy.iter().map(cause).collect::<Vec<_>>().join(", and ");
        let seconds = PATIENCE.as_secs();
        Err(Error::new(format!(
            "the microVM did not pause within {seconds} s, and keeps running: {causes}"
        ))
        .with_kind(ErrorKind::TimedOut)
        .help("check the disk, the NBD server or the page server, and try again"))
    }

    /// Lets a paused machine go on, unless another has used its drives since a snapshot.
    pub fn resume(&mut self) -> Result<()> {
        (self.drive_locks.take_back()).context(|| "the guest cannot resume")?;
        self.parts().proceed();
        Ok(())
    }

    /// Whether it is paused.
    pub fn is_paused(&self) -> bool {
        self.parts().gate.is_closed()
    }

    /// Presses Ctrl-Alt-Del on the guest's keyboard.
    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        self.parts().legacy.press_ctrl_alt_del()
    }

    /// Gives a drive another file, and tells the guest if its size has changed. The file must be
    /// read-only just if the drive is.
    pub fn replace_drive(&mut self, id: &str, storage: Storage) -> Result<()> {
        let drive = self.threads.parts.device(block::GROUP, Some(id))?;
        self.drive_locks.replace(id, &storage, || {
            block::replace_storage(drive, storage.clone())
                .context(|| format!("cannot drain drive \"{id}\""))
        })
    }

    /// Changes the buckets that `limit` has.
    pub fn limit_drive(&self, id: &str, limit: RateLimit) -> Result<()> {
        let drive = self.parts().device(block::GROUP, Some(id))?;
        drive.control(|drive: &mut Block| drive.update_limit(limit))
    }

    /// Changes the buckets that the two limits have.
    pub fn limit_interface(&self, id: &str, receive: RateLimit, transmit: RateLimit) -> Result<()> {
        let interface = self.parts().device(net::GROUP, Some(id))?;
        interface.control(|net: &mut Net| net.update_limits(receive, transmit))
    }

    /// Asks the guest to bring its balloon to this size.
    pub fn set_balloon_target(&self, mib: u32) -> Result<()> {
        if !self.parts().device(balloon::GROUP, None)?.is_live()? {
            return Err(Error::new("the guest has not started its balloon")
                .help("wait until it has booted; its kernel needs CONFIG_VIRTIO_BALLOON"));
        }
        self.with_balloon(|balloon| balloon.set_target(mib))
    }

    /// Changes how often the guest is asked for statistics, but not whether it is.
    pub fn set_balloon_statistics_interval(&self, seconds: u16) -> Result<()> {
        self.with_balloon(|balloon| balloon.set_statistics_interval(seconds))
    }

    /// The latest statistics.
    pub fn balloon_statistics(&self) -> Result<BalloonStatistics> {
        self.with_balloon(|balloon| balloon.statistics())
    }

    fn with_balloon<T>(&self, work: impl FnOnce(&mut BalloonDevice) -> Result<T>) -> Result<T> {
        self.parts().device(balloon::GROUP, None)?.control(work)?
    }
}

impl Parts {
    /// Ends a pause. The devices' threads do not wait at the gate, so they are woken.
    fn proceed(&self) {
        self.gate.open();
        self.virtio_devices().for_each(VirtioDevice::notify);
    }

    fn device(&self, group: &str, name: Option<&str>) -> Result<&VirtioDevice> {
        let id = device_id(group, name);
        self.virtio_devices()
            .find(|device| device.id() == id)
            .ok_or_else(|| {
                let name = name.map(|name| format!(" \"{name}\"")).unwrap_or_default();
                Error::new(format!("the guest has no {group} device{name}"))
                    .help("devices are added before the boot")
            })
    }
}
