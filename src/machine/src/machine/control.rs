//! What the host can do to a machine that has started. Nothing here waits without a deadline.

use std::sync::Arc;

use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::{Machine, Parts};
use crate::deadline::PATIENCE;
use crate::kick::kick;
use crate::virtio::balloon::{self, BalloonDevice};
use crate::virtio::block::{self, Block};
use crate::virtio::mem::{self, MemDevice};
use crate::virtio::net::{self, Net};
use crate::virtio::pmem::{self, PmemDevice};
use crate::virtio::transport::Transport;
use crate::virtio::{Device, device_id, vhost};
use crate::{BalloonStatistics, HintingStatus, RateLimit, Storage};

impl Machine {
    /// Returns once the vCPUs have stopped and the devices are drained. The guest's clock goes on.
    /// If that takes too long, it fails and the guest keeps running.
    pub fn pause(&mut self) -> Result<()> {
        // A back end keeps its queues until its device's thread wakes and takes them back.
        let mut lent = self.parts().transports();
        lent.retain(|it| [vhost::GROUP, vhost::FOLDER.group].contains(&it.device().group()));
        let busy = (self.parts().gate).close(PATIENCE, || {
            kick(&self.threads.vcpus);
            lent.iter().for_each(|it| it.device().notify());
        });
        if busy.is_empty() {
            return Ok(());
        }
        self.parts().proceed();
        let cause = |thread: &std::thread::Thread| match thread.name().unwrap_or_default() {
            drive
                if [block::GROUP, vhost::GROUP, vhost::FOLDER.group, pmem::GROUP]
                    .iter()
                    .any(|it| drive.starts_with(it)) =>
            {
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
        for drive in self.parts().transports().iter().map(|it| it.device()) {
            if drive.group() == block::GROUP {
                block::check_lease(drive)
                    .context(|| format!("the guest cannot resume: {}", drive.id()))?;
            }
        }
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
            block::replace_storage(drive.device(), storage.clone())
                .context(|| format!("cannot drain drive \"{id}\""))
        })
    }

    /// Asks a drive's vhost-user back end for its size again, and tells the guest if that has changed.
    pub fn refresh_drive(&self, id: &str) -> Result<()> {
        let drive = self.parts().device(vhost::GROUP, Some(id))?;
        vhost::refresh(drive.device()).context(|| format!("drive \"{id}\""))
    }

    /// Changes the buckets that `limit` has.
    pub fn limit_drive(&self, id: &str, limit: RateLimit) -> Result<()> {
        self.control(block::GROUP, Some(id), |drive: &mut Block| {
            drive.update_limit(limit)
        })
    }

    /// Changes the buckets that `limit` has.
    pub fn limit_pmem(&self, id: &str, limit: RateLimit) -> Result<()> {
        self.control(pmem::GROUP, Some(id), |pmem: &mut PmemDevice| {
            pmem.update_limit(limit)
        })
    }

    /// Changes the buckets that the two limits have.
    pub fn limit_interface(&self, id: &str, receive: RateLimit, transmit: RateLimit) -> Result<()> {
        self.control(net::GROUP, Some(id), |net: &mut Net| {
            net.update_limits(receive, transmit)
        })
    }

    /// Asks the guest to have this much of its hot-pluggable memory.
    pub fn request_memory(&self, mib: u32) -> Result<()> {
        self.check_live(mem::GROUP, "virtio-mem device", "CONFIG_VIRTIO_MEM")?;
        self.control(mem::GROUP, None, |it: &mut MemDevice| it.request_mib(mib))?
    }

    /// The MiB of hot-pluggable memory that the guest has, and that it is asked to have.
    pub fn plugged_memory(&self) -> Result<[u64; 2]> {
        self.control(mem::GROUP, None, |it: &mut MemDevice| it.sizes_mib())
    }

    /// Asks the guest to bring its balloon to this size.
    pub fn set_balloon_target(&self, mib: u32) -> Result<()> {
        self.check_balloon()?;
        self.with_balloon(|balloon| balloon.set_target(mib))
    }

    /// Asks the guest for its free pages. With `acknowledge`, it gets them back as soon as it is done.
    pub fn start_hinting(&self, acknowledge: bool) -> Result<()> {
        self.check_balloon()?;
        self.with_balloon(|balloon| balloon.start_hinting(acknowledge))
    }

    /// Lets the guest take the pages back that it has hinted at.
    pub fn stop_hinting(&self) -> Result<()> {
        self.check_balloon()?;
        self.with_balloon(BalloonDevice::stop_hinting)
    }

    /// How far free page hinting has got.
    pub fn hinting_status(&self) -> Result<HintingStatus> {
        self.with_balloon(|balloon| balloon.hinting_status())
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
        self.control(balloon::GROUP, None, work)?
    }

    fn check_balloon(&self) -> Result<()> {
        self.check_live(balloon::GROUP, "balloon", "CONFIG_VIRTIO_BALLOON")
    }

    fn check_live(&self, group: &str, name: &str, option: &str) -> Result<()> {
        if !self.parts().device(group, None)?.device().is_live()? {
            return Err(
                Error::new(format!("the guest has not started its {name}")).help(format!(
                    "wait until it has booted; its kernel needs {option}"
                )),
            );
        }
        Ok(())
    }

    fn control<D: Device, T>(
        &self,
        group: &str,
        name: Option<&str>,
        work: impl FnOnce(&mut D) -> T,
    ) -> Result<T> {
        self.parts().device(group, name)?.device().control(work)
    }
}

impl Parts {
    /// Ends a pause. The devices' threads do not wait at the gate, so they are woken.
    fn proceed(&self) {
        self.gate.open();
        self.transports().iter().for_each(|it| it.device().notify());
    }

    pub(super) fn device(&self, group: &str, name: Option<&str>) -> Result<Arc<dyn Transport>> {
        self.find(&device_id(group, name)).ok_or_else(|| {
            let name = name.map(|name| format!(" \"{name}\"")).unwrap_or_default();
            Error::new(format!("the guest has no {group} device{name}"))
                .help("name a device that it has")
        })
    }

    /// Of either kind.
    pub(super) fn drive(&self, name: &str) -> Result<Arc<dyn Transport>> {
        (self.device(vhost::GROUP, Some(name))).or_else(|_| self.device(block::GROUP, Some(name)))
    }
}
