//! What a sandbox is given and what it uses: time between calls, `/tmp`, memory, and its trace header.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_tests::{
    Client, PATIENCE, Server, eventually, status_field, with_emulated_host, with_kvm,
};
use serde_json::json;

use crate::{function_error, go_function, go_server, last_monitor, success, text, with_server};

const CPU: &str = "jumpjack_cpu_seconds_total{function=\"go\"}";
const MEMORY: &str = "jumpjack_memory_bytes{function=\"go\"}";

#[test]
fn a_sandbox_uses_no_cpu_between_calls_and_its_memory_is_reported() {
    with_server("--concurrency 1 --timeout 10m", |server| {
        let first = success(server.client().invoke("go", &json!({"Do": "spin"})));
        let monitor = last_monitor(server);
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("status"))
                .unwrap()
                .contains("T (stopped)")
        };
        eventually("every thread is frozen", || {
            let mut threads = fs::read_dir(format!("/proc/{monitor}/task"))
                .unwrap()
                .flatten();
            threads.all(is_stopped).then_some(())
        });
        let (time, memory) = (server.metric(CPU), server.metric(MEMORY));
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!(time > 0.0 && server.metric(CPU) == time);

        let touch = br#"{"Do": "touch", "Size": 40}"#;
        let answer =
            server
                .client()
                .request(&Client::route("go"), "X-Amz-Log-Type: Tail\r\n", touch);
        let tail = BASE64_STANDARD
            .decode(answer.header("X-Amz-Log-Result").unwrap())
            .unwrap();
        let tail = String::from_utf8(tail).unwrap();
        assert_eq!(success(answer)["Process"], first["Process"]);
        let used = tail
            .split("Max Memory Used: ")
            .nth(1)
            .and_then(|it| it.split(' ').next()?.parse().ok());
        let mib = |bytes: f64| bytes / f64::from(1 << 20);
        assert!(
            (mib(memory) + 35.0..256.0).contains(&used.unwrap()),
            "{memory} {tail}"
        );
        assert!(server.metric(CPU) > time && mib(server.metric(MEMORY) - memory) > 35.0);

        let trace = |header: &str| {
            let answer =
                server
                    .client()
                    .request(&Client::route("go"), header, br#"{"Do": "trace"}"#);
            text(&success(answer)["Text"]).to_owned()
        };
        let lengths: Vec<_> = trace("").split([';', '=']).map(str::len).collect();
        assert_eq!(lengths, [4, 35, 6, 16, 7, 1], "Root, Parent and Sampled");
        let given = "Root=1-5759e988-bd862e3fe1be46a994272793;Sampled=1";
        assert!(
            trace(&format!("X-Amzn-Trace-Id: {given}\r\n"))
                .starts_with(&format!("{given};Parent="))
        );
    });
}

#[test]
fn tmp_is_a_disk_of_its_size_that_has_no_name_and_the_only_file_that_a_jail_can_write() {
    with_emulated_host(go_function, |stage| {
        let mut server = go_server(
            stage,
            "--memory 80M --scratch 90M --timeout 10m --jailer required",
        );
        let store = |mib| {
            server
                .client()
                .invoke("go", &json!({"Do": "store", "Size": mib}))
        };
        assert_eq!(text(&success(store(90))["Text"]), (90 << 20).to_string());
        assert!(function_error(store(110)).contains("no space left"));
        success(store(1));

        let monitor = last_monitor(&mut server);
        let status = |name| fs::metadata(format!("/proc/{monitor}/root/{name}")).unwrap();
        assert_eq!(status("scratch").nlink(), 0);
        assert!(status_field(monitor, "Uid").starts_with(&status("scratch").uid().to_string()));
        for folder in ["", "run", "dev", "dev/net"] {
            assert_eq!(
                (status(folder).uid(), status(folder).mode() & 0o022),
                (0, 0),
                "{folder}"
            );
        }
    });
}

#[test]
fn systemd_is_told_when_the_server_is_ready_and_when_it_stops() {
    with_kvm(go_function, |stage| {
        let socket = UnixDatagram::bind(stage.local("notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let told = || {
            let mut message = [0; 64];
            let length = socket.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..length])
                .trim()
                .to_owned()
        };
        let mut command = Server::command(stage, "--kernel kernel --function go=go");
        let mut server = Server::spawn(stage, command.env("NOTIFY_SOCKET", stage.local("notify")));
        assert_eq!(told(), "READY=1");
        server.stop();
        assert_eq!(told(), "STOPPING=1");
    });
}
