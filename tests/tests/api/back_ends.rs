//! The rules for shared folders, and for interfaces on a socket.

use std::os::unix::net::UnixListener;

use jumpjack_tests::{Transport, VhostBackEnd};
use serde_json::json;

use crate::snapshots::create;
use crate::{assert_fault, halting, interface, on_stage, read};

#[test]
fn a_bad_folder_or_socket_is_refused_with_its_cause() {
    on_stage(|stage| {
        let _stream = UnixListener::bind(stage.path("stream")).unwrap();
        let monitor = halting(stage).configure();
        for (id, cause) in [
            ("work", "start the back end first"),
            (&"x".repeat(37), "1 to 36 bytes"),
        ] {
            let body = json!({"id": id, "socket": "absent"});
            assert_fault(
                &monitor.api.put(&format!("/shared-folders/{id}"), body),
                cause,
            );
        }
        for name in ["unix:", "unix:absent", "unix:stream", "unix:disk"] {
            let answer = monitor
                .api
                .put("/network-interfaces/eth0", interface("eth0", name));
            assert_fault(&answer, "SOCK_SEQPACKET");
        }
        assert_eq!(
            monitor.api.get("/vm/config").ok().get("shared-folders"),
            None
        );
    });
}

#[test]
fn a_folder_is_reported_and_cannot_be_plugged_in_or_saved() {
    on_stage(|stage| {
        // Any back end will do for the handshake.
        let _back_end = VhostBackEnd::start(&stage.path("disk"), false);
        let folder = json!({"id": "work", "socket": "disk.vhost"});
        stage.write("counts", "");
        let monitor = (halting(stage).adding("shared-folders", folder.clone()))
            .with("metrics", json!({"metrics_path": "counts"}))
            .on(Transport::Pci)
            .launch();
        let api = &monitor.api;
        assert_eq!(
            api.get("/vm/config").ok()["shared-folders"],
            json!([folder])
        );
        api.action("FlushMetrics").done();
        assert!(read(stage, "counts").contains("\"shared_folder_work\""));
        assert_fault(&api.put("/shared-folders/work", folder), "after starting");
        api.pause();
        assert_fault(
            &create(api, "first", json!({})),
            "cannot hold shared_folder work",
        );
        assert!(!stage.path("first.state").exists() && !stage.path("first.memory").exists());
        api.resume();
    });
}
