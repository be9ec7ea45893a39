//! Vsock between Linux's driver and programs on the host.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use jumpjack_tests::{Guest, kernel, with_kvm};
use serde_json::json;

fn read_to_end(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn streams_cross_whole_in_both_directions_and_closed_ports_refuse() {
    with_kvm(
        |stage| {
            stage.link("kernel", kernel("microvm"));
            stage.link("probe", env!("CARGO_BIN_EXE_probe"));
        },
        |stage| {
            // Not on the stage, which may be shared from another host and so hold no sockets.
            let sockets = tempfile::tempdir().unwrap();
            let path = sockets.path().join("v");
            let service = UnixListener::bind(sockets.path().join("v_52")).unwrap();
            let script = "/probe call 53 </dev/null 2>/dev/null || echo refused=yes
                          echo answer=$(/probe call 52 </bin/busybox)
                          /probe echo 7 3";
            let guest = Guest::new(stage, "kernel")
                .machine("vcpu_count", 2)
                .with("vsock", json!({"guest_cid": 3, "uds_path": path}));
            let mut running = guest.script_with(script, &["probe"]).start();

            // Many times every buffer on the way.
            let payload = std::fs::read(stage.path("busybox")).unwrap();
            running.wait_for("refused=yes");
            let (mut called, _) = service.accept().unwrap();
            assert!(read_to_end(&called) == payload);
            called.write_all(b"after the half close").unwrap();
            drop(called);

            running.wait_for("listening=yes");
            let call = |line: &str| {
                let mut stream = UnixStream::connect(&path).unwrap();
                stream.write_all(line.as_bytes()).unwrap();
                stream
            };
            assert_eq!(read_to_end(&call("CONNECT 8\n")), b"");
            thread::scope(|scope| {
                for line in ["CONNECT 7\n", "connect 7\r\n", "Connect  7\n"] {
                    let (stream, payload) = (call(line), &payload);
                    let mut writer = stream.try_clone().unwrap();
                    scope.spawn(move || {
                        writer
                            .write_all(payload)
                            .and_then(|()| writer.shutdown(Shutdown::Write))
                            .unwrap()
                    });
                    scope.spawn(move || {
                        let bytes = read_to_end(&stream);
                        let (greeting, echoed) = bytes.split_at("OK 1073741824\n".len());
                        assert!(greeting.starts_with(b"OK 107374182") && echoed == payload);
                    });
                }
            });
            assert_eq!(
                running.wait().finished().value("answer"),
                "after the half close"
            );
            assert!(!path.exists());
        },
    );
}
