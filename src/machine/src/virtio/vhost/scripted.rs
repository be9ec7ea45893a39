//! A back end that says all that it has to say at once, and reads nothing.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use jumpjack_error::Result;
use zerocopy::IntoBytes;

use super::{BackEnd, CONFIG_SIZE};
use crate::virtio::set::drive_device;
use crate::virtio::test_driver::{Driver, machine};
use crate::{Drive, MachineConfig, Storage, to_u32};

pub(super) fn reply(request: u32, payload: &[u8]) -> Vec<u8> {
    [
        [request, 5, to_u32(payload.len() as u64)].as_bytes(),
        payload,
    ]
    .concat()
}

/// To the handshake, and to the first start of the queue.
pub(super) fn greeting() -> Vec<u8> {
    let features = reply(1, (1_u64 << 32 | 1 << 30).as_bytes());
    let config = reply(24, &[1; 12 + CONFIG_SIZE]);
    [
        features.clone(),
        reply(15, (1_u64 << 9).as_bytes()),
        config,
        features,
    ]
    .concat()
}

/// A driver that is up, and the back end's end of the socket.
pub(super) fn driver_of(replies: &[u8], hangs_up: bool) -> Result<(Driver, UnixStream)> {
    let (ours, mut theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    theirs.write_all(replies)?;
    if hangs_up {
        theirs.shutdown(Shutdown::Write)?;
    }
    let drive = Drive::new("v", Storage::of_back_end(BackEnd::on(ours, None)?));
    let config = MachineConfig {
        drives: vec![drive.clone()],
        ..machine()
    };
    Ok((Driver::of(&config, drive_device(drive), 0), theirs))
}

/// A fuzz target: what a back end sends, as its drive starts, pauses and resumes. Says whether it was greeted.
#[cfg(feature = "fuzzing")]
pub fn vhost_back_end(bytes: &[u8]) -> bool {
    let Ok((mut driver, _socket)) = driver_of(&bytes[..bytes.len().min(4096)], true) else {
        return false;
    };
    for _ in 0..4 {
        driver.take_turn(false);
        (driver.worker).take_turn(
            crate::virtio::transport::Transport::device(&*driver.transport),
            Default::default(),
        );
    }
    driver.has_ended = true;
    driver.take_turn(true);
    assert!(
        !driver.worker.has_requests_in_flight(),
        "no back end keeps a monitor from ending"
    );
    true
}

/// Sound inputs for it.
#[cfg(feature = "fuzzing")]
pub fn vhost_back_end_seeds() -> Vec<Vec<u8>> {
    vec![
        [
            greeting(),
            reply(11, &[0; 8]),
            reply(1, &[1; 8]),
            reply(11, [0_u32, 1].as_bytes()),
        ]
        .concat(),
    ]
}
