//! Drives on qemu-nbd.

use std::fs;
use std::process::Command;

use jumpjack_tests::small::{equipped, halting, on_network, on_stage};
use jumpjack_tests::{Monitor, NbdServer, Stage, output_of};
use serde_json::{Value, json};

use crate::driver::{Descriptor, Driver, Kind, SCRATCH, WRITABLE};
use crate::puppet::Puppet;
use crate::snapshot;
use crate::tracee::Tracee;

pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const FLUSH: u32 = 4;
const DISCARD: u32 = 11;
pub const DATA: u64 = SCRATCH + 4096;
const MIB: u32 = 1 << 20;

/// A puppet whose root drive has `fields` over its own.
pub fn puppet_with(stage: &Stage, fields: Value) -> Puppet<'_> {
    Puppet::start(stage, |guest| {
        let mut guest = equipped(guest);
        for (field, value) in fields.as_object().unwrap() {
            guest.config["drives"][0][field] = value.clone();
        }
        guest
    })
}

fn qemu_img(stage: &Stage, words: &str) -> String {
    output_of(
        Command::new("qemu-img")
            .args(words.split(' '))
            .current_dir(stage.folder()),
    )
}

/// Offers a request on the bytes at [`DATA`], and gives the address of its status.
pub fn offer(driver: &mut Driver, kind: u32, sector: u64, length: u32) -> u64 {
    let flags = if kind == READ { WRITABLE } else { 0 };
    let status = driver.block_request(kind, sector, Descriptor(DATA, length, flags, 0));
    driver.offer(0, [0]);
    status
}

pub fn ask(driver: &mut Driver, kind: u32, sector: u64, length: u32) -> u8 {
    let status = offer(driver, kind, sector, length);
    driver.await_answers(0);
    driver.puppet.load(status, 1)[0]
}

#[test]
fn a_qcow2_image_keeps_every_write_through_kills_of_its_server_and_frees_what_is_discarded() {
    on_network(|stage| {
        qemu_img(stage, "create -f qcow2 image 64M");
        let mut server = NbdServer::start(&stage.path("image"), "--format qcow2 --discard unmap");
        let mut puppet = puppet_with(stage, json!({"path_on_host": server.uri()}));
        let mut driver = Driver::start(&puppet, Kind::Block);
        let bytes: Vec<u8> = (0..MIB / 4).flat_map(u32::to_le_bytes).collect();
        puppet.store(DATA, &bytes);
        assert_eq!(ask(&mut driver, WRITE, 2048, MIB), 0);

        // Its table of clusters was only in its memory, so the image has lost that write.
        server.kill();
        assert!(!qemu_img(stage, "map --output json image").contains("\"data\": true"));
        puppet.store(DATA, &vec![0; bytes.len()]);
        let status = offer(&mut driver, READ, 2048, MIB);
        assert_eq!(
            (driver.answered(0), puppet.monitor.api.get("/").status),
            (1, 200)
        );
        server.restart();
        driver.await_answers(0);
        assert!(puppet.load(status, 1) == [0] && puppet.load(DATA, bytes.len()) == bytes);

        assert_eq!(ask(&mut driver, WRITE, 8192, MIB), 0);
        puppet.store(DATA, &[8192_u64, 2048].map(u64::to_le_bytes).concat());
        assert_eq!(
            [
                ask(&mut driver, DISCARD, 0, 16),
                ask(&mut driver, FLUSH, 0, 0)
            ],
            [0, 0]
        );
        assert!(puppet.assert_well().contains("wait for the NBD server"));
        server.kill();
        qemu_img(stage, "convert image raw");
        let (raw, mib) = (fs::read(stage.path("raw")).unwrap(), bytes.len());
        assert!(raw[mib..2 * mib] == bytes && raw[2 * mib..].iter().all(|&byte| byte == 0));
    });
}

#[test]
fn a_snapshot_flushes_the_export_even_in_unsafe_mode_and_its_clone_connects_anew() {
    on_network(|stage| {
        qemu_img(stage, "create -f qcow2 image 64M");
        let mut server = NbdServer::start(&stage.path("image"), "--format qcow2");
        let puppet = puppet_with(
            stage,
            json!({"path_on_host": server.uri(), "cache_type": "Unsafe"}),
        );
        assert_eq!(
            ask(&mut Driver::start(&puppet, Kind::Block), WRITE, 0, MIB),
            0
        );
        puppet.monitor.api.pause();
        snapshot(&puppet.monitor.api, "Full", ".").done();
        server.kill();
        drop(puppet);
        assert!(qemu_img(stage, "map --output json image").contains("\"data\": true"));

        server.restart();
        let clone = Monitor::start(stage, &[]);
        let request = json!({"snapshot_path": "state", "mem_file_path": "memory", "vsock_override": {"uds_path": "other"}});
        clone.api.put("/snapshot/load", request).done();
        snapshot(&clone.api, "Full", ".").done();
    });
}

#[test]
fn a_read_only_export_is_read_and_never_written() {
    on_network(|stage| {
        stage.write("image", [7; 4096]);
        let server = NbdServer::start(
            &stage.path("image"),
            "--format raw --read-only --export-name ü",
        );
        let uri = server.uri().replace('?', "%C3%BC?");
        let puppet = puppet_with(stage, json!({"path_on_host": uri, "is_read_only": true}));
        let mut driver = Driver::start(&puppet, Kind::Block);
        let statuses = [WRITE, DISCARD, FLUSH, READ].map(|kind| ask(&mut driver, kind, 7, 512));
        assert_eq!(
            (statuses, puppet.load(DATA, 512)),
            ([1, 2, 0, 0], vec![7; 512])
        );
    });
}

#[test]
fn an_export_that_cannot_be_used_is_refused_with_the_way_out() {
    on_stage(|stage| {
        let server = NbdServer::start(&stage.path("disk"), "--format raw --read-only --persistent");
        let drive = |id: &str, path: &str, is_read_only: bool| json!({"drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": is_read_only});
        let monitor = halting(stage).configure();
        let put = |id, path: &str, is_read_only| {
            monitor
                .api
                .put(&format!("/drives/{id}"), drive(id, path, is_read_only))
        };
        for (path, is_read_only, way_out) in [
            (
                "nbd://localhost/disk",
                true,
                "nbd+unix:///EXPORT?socket=PATH",
            ),
            ("nbd+unix:///?socket=absent", true, "start the NBD server"),
            (&server.uri().replace('?', "other?"), true, "--list"),
            (&server.uri(), false, "is_read_only"),
        ] {
            let fault = put("a", path, is_read_only).fault();
            assert!(fault.contains(path) && fault.contains(way_out), "{fault}");
        }
        // The server takes one client at a time.
        put("a", &server.uri(), true).done();
        put("a", &server.uri(), true).done();
        put("b", "tiny", true).done();
        // A start that fails keeps the connection, which a server may take only once.
        let memory = |mib: u32| {
            monitor
                .api
                .patch("/machine-config", json!({"mem_size_mib": mib}))
                .done()
        };
        memory(1);
        monitor.api.action("InstanceStart").fault();
        assert!(put("b", &server.uri(), true).fault().contains("--shared"));
        memory(128);
        monitor.api.action("InstanceStart").done();
        for (id, path) in [("a", "tiny"), ("b", &server.uri())] {
            let answer = monitor.api.patch(
                &format!("/drives/{id}"),
                json!({"drive_id": id, "path_on_host": path}),
            );
            assert!(answer.fault().contains("before the boot"));
        }
    });
}

#[test]
fn only_an_nbd_drives_thread_may_connect_and_it_reaches_no_network_or_file() {
    on_stage(|stage| {
        let server = NbdServer::start(&stage.path("disk"), "--format raw --persistent");
        for (path, call, family) in [
            ("tiny", libc::SYS_socket, libc::AF_UNIX),
            (&server.uri(), libc::SYS_socket, libc::AF_INET),
            (&server.uri(), libc::SYS_openat, 0),
        ] {
            let monitor = halting(stage)
                .drive("disk", json!({"path_on_host": path}))
                .launch();
            let stream = libc::SOCK_STREAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
            let arguments = [family, stream, 0, 0].map(|it| it.cast_unsigned().into());
            Tracee::thread(&monitor, "block").hijack(call, arguments);
            assert_eq!(monitor.wait().status, Some(148), "{path} {call}");
        }
    });
}
