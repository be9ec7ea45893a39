//! Handing a guest's page faults to another process, by Firecracker's handshake.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use jumpjack_error::{Context, Result};
use linux_raw_sys::general::{
    UFFD_FEATURE_EVENT_REMOVE, UFFDIO_REGISTER_MODE_MISSING, uffdio_api, uffdio_range,
    uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use serde_json::{Value, json};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_val};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::region::Region;
use crate::check_call;

const API_VERSION: u64 = 0xaa;
const USERFAULTFD_IOC_NEW: u64 = 0xaa00;

/// Registers the regions, and sends the userfaultfd to the server at `path`. Returns it, and the connection.
pub(super) fn hand_over(path: &Path, regions: &[Region]) -> Result<(OwnedFd, UnixStream)> {
    let faults = create()
        .context(|| "cannot create a userfaultfd")
        .help("give this user access to /dev/userfaultfd, or load with the File backend")?;
    register(&faults, regions).context(|| "cannot register the guest's memory for page faults")?;
    let describe = |region: &Region| {
        json!({
            "base_host_virt_addr": region.host_start().addr(),
            "size": region.size(),
            "offset": region.offset,
            "page_size": region.page_size,
            // In bytes too, whatever its name says.
            "page_size_kib": region.page_size,
        })
    };
    let regions: Value = regions.iter().map(describe).collect();
    let greet = |socket: UnixStream| {
        socket.send_with_fd(regions.to_string().as_bytes(), faults.as_raw_fd())?;
        Ok(socket)
    };
    let socket = UnixStream::connect(path)
        .and_then(greet)
        .context(|| format!("cannot reach the page server at \"{}\"", path.display()))
        .help("start it before loading the snapshot")?;
    Ok((faults, socket))
}

/// Either way gives one that covers faults in the kernel, where KVM takes them.
fn create() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options()
        .read(true)
        .write(true)
        .open("/dev/userfaultfd")
    else {
        // SAFETY: it only ever covers guest RAM, which no reference points into.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    // SAFETY: the request takes no pointer.
    let descriptor =
        check_call(unsafe { ioctl_with_val(&device, USERFAULTFD_IOC_NEW, flags.bits().into()) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn register(faults: &OwnedFd, regions: &[Region]) -> io::Result<()> {
    // The server must hear of pages that a balloon has taken.
    let mut api = uffdio_api {
        api: API_VERSION,
        features: UFFD_FEATURE_EVENT_REMOVE.into(),
        ioctls: 0,
    };
    // SAFETY: the request reads and writes this structure alone.
    check_call(unsafe { ioctl_with_mut_ref(faults, UFFDIO_API.into(), &mut api) })?;
    for region in regions {
        let mut request = uffdio_register {
            range: uffdio_range {
                start: region.host_start().addr() as u64,
                len: region.size() as u64,
            },
            mode: UFFDIO_REGISTER_MODE_MISSING.into(),
            ioctls: 0,
        };
        // SAFETY: likewise, and the range is guest RAM, whose bytes may change at any time anyway.
        check_call(unsafe { ioctl_with_mut_ref(faults, UFFDIO_REGISTER.into(), &mut request) })?;
    }
    Ok(())
}
