//! What sets the kinds of vhost-user device apart.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS};

/// The size of the tag in `virtio_fs_config`.
pub(crate) const TAG_SIZE: usize = 36;
const REQUEST_QUEUES: u32 = 1;

pub(crate) struct Kind {
    pub group: &'static str,
    /// Its device type in the virtio specification.
    pub(super) device_type: u32,
    pub(super) queues: usize,
    /// The back end's features that need nothing of the monitor.
    pub(super) passed_on: u64,
}

pub(super) const DRIVE: Kind = Kind {
    group: "vhost_user_block",
    device_type: VIRTIO_ID_BLOCK,
    queues: 1,
    passed_on: 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_RO
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_TOPOLOGY
        | 1 << VIRTIO_BLK_F_DISCARD
        | 1 << VIRTIO_BLK_F_WRITE_ZEROES,
};

/// Its first queue is for requests of high priority.
pub(crate) const FOLDER: Kind = Kind {
    group: "shared_folder",
    device_type: VIRTIO_ID_FS,
    queues: 1 + REQUEST_QUEUES as usize,
    passed_on: 0,
};

/// The configuration space of a shared folder.
pub(super) fn folder_config(tag: &str) -> Vec<u8> {
    let mut config = tag.as_bytes().to_vec();
    config.resize(TAG_SIZE, 0);
    config.extend(REQUEST_QUEUES.to_le_bytes());
    config
}
