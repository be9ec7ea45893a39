//! `--network user`, in a namespace that has no route out and only the servers of the test.

use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::{fs, thread};

use jumpjack_tests::{PATIENCE, programs, with_network};

use crate::doctor::{install, install_script};
use crate::launch::{CommandExt, binary_data, jumpjack_at, run};
use crate::network::expect_refusal;
use crate::outside::{self, LINK_LOCAL, OWN, REMOTE, ip, serve_dns, serve_tcp};
use crate::unprivileged::{Way, both_ways};

both_ways!(long: the_guest_reaches_other_machines_and_of_the_host_only_what_is_allowed);
fn the_guest_reaches_other_machines_and_of_the_host_only_what_is_allowed(way: Way, folder: &Path) {
    fs::write(
        folder.join("resolv.conf"),
        "nameserver 127.0.0.53\nsearch corp.test\n",
    )
    .unwrap();
    // BusyBox's nc closes each connection for sending, which an old passt gets wrong. The guest's root can
    // route any address to its card, even the loopback's.
    let script = format!(
        r#"ask() {{ echo "$1:$2 $(echo | nc $1 $2 2>&1 | sed 's/.*: //')"; }}
        ask files.corp.test 80; ask files 80; ask {LINK_LOCAL} 80; ask 10.0.2.3 853
        ask {OWN} 7000; ask 10.0.2.2 7000; ask {OWN} 7001; ask host.jumpjack.internal 7001
        echo ready; read -r _; ask 203.0.113.9 7000
        echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; ip link set lo down; ip address flush dev lo
        ask 127.0.0.1 7000
        for server in {REMOTE}:5353 {OWN}:5353 10.0.2.2:5353 10.0.2.2:7001; do
            nslookup -type=a -timeout=2 -retry=1 files.corp.test $server 2>&1 | grep -q 'Address: {REMOTE}$' && echo $server by UDP
        done
        echo | nc {REMOTE} 81 >/data; nc -ll -p 80 -e cat /data & nc -l -p 81 -e echo last &
        until [ $(netstat -ltn | grep -c ':8[01] ') = 2 ]; do sleep 0.1; done
        echo listening; wait $!"#
    );
    with_network(|| {
        let data = binary_data(2 << 20);
        outside::make(|| {
            serve_tcp("0.0.0.0", 80, "remote");
            serve_tcp(REMOTE, 81, &data[..]);
            serve_dns(REMOTE, 5353, "files.corp.test");
        });
        serve_dns("127.0.0.53", 53, "files.corp.test");
        for port in [853, 7000, 7001] {
            serve_tcp("0.0.0.0", port, "host");
        }
        for port in [5353, 7001] {
            serve_dns("0.0.0.0", port, "files.corp.test");
        }
        let options = format!("--network user --allow-host-port 7001 -p 8080:80 -p {OWN}:8081:81");
        let mut launch = way
            .run_in(folder)
            .args(options.split(' '))
            .script(&script)
            .launch();
        launch.await_output("ready");
        ip("address add 203.0.113.9/32 dev outward");
        launch.feed(b"\n".into());

        launch.await_output("listening");
        let fetch = |address| {
            let (mut stream, mut bytes) = (TcpStream::connect(address)?, Vec::new());
            stream.read_to_end(&mut bytes).map(|_| bytes)
        };
        assert!(fetch((OWN, 8080)).is_err() && fetch(("127.0.0.1", 8081)).is_err());
        assert!(fetch(("127.0.0.1", 8080)).unwrap() == data);
        assert_eq!(fetch((OWN, 8081)).unwrap(), b"last\n");
        let refused = "No route to host";
        let expected = format!(
            "files.corp.test:80 remote\nfiles:80 remote\n{LINK_LOCAL}:80 {refused}\n10.0.2.3:853 {refused}\n\
             {OWN}:7000 {refused}\n10.0.2.2:7000 {refused}\n{OWN}:7001 host\nhost.jumpjack.internal:7001 host\n\
             ready\n203.0.113.9:7000 {refused}\n127.0.0.1:7000 {refused}\n\
             {REMOTE}:5353 by UDP\n10.0.2.2:7001 by UDP\nlistening\n"
        );
        assert_eq!(launch.finish().expect_code(0).stdout, expected);
    });
}

both_ways!(long: a_published_udp_port_answers_and_data_sent_just_before_the_end_arrives);
fn a_published_udp_port_answers_and_data_sent_just_before_the_end_arrives(way: Way, folder: &Path) {
    with_network(|| {
        let listener = outside::make(|| TcpListener::bind((REMOTE, 80)).unwrap());
        let received = thread::spawn(move || {
            let (mut stream, mut bytes) = (listener.accept().unwrap().0, Vec::new());
            stream.shutdown(Shutdown::Write).unwrap();
            stream.read_to_end(&mut bytes).unwrap()
        });
        fs::copy(env!("CARGO_BIN_EXE_probe"), folder.join("probe")).unwrap();
        let script =
            format!("/a/probe udp-echo 69; exec nc {REMOTE} 80 -e head -c 4000000 /dev/zero");
        let options = ["--network=user", "-p", "6969:69/udp", "-v", ".:/a:ro"];
        let mut launch = way.run_in(folder).args(options).script(&script).launch();
        launch.await_output("listening");
        let (client, mut answer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), vec![0; 1 << 16]);
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
            .send_to(&binary_data(60_000), "127.0.0.1:6969")
            .unwrap();
        let length = client.recv(&mut answer).unwrap();
        assert!(answer[..length] == binary_data(60_000));
        launch.finish().expect_code(0);
        assert_eq!(received.join().unwrap(), 4_000_000);
    });
}

#[test]
fn a_port_or_a_server_that_cannot_be_had_is_refused_before_the_boot() {
    drop(run());
    with_network(|| {
        let _taken = (
            TcpListener::bind("127.0.0.1:8080"),
            UdpSocket::bind("0.0.0.0:5353"),
        );
        for (arguments, parts) in [
            (
                "--network user -p 8080:80",
                &["127.0.0.1:8080", "in use"][..],
            ),
            (
                "--network user -p 5353:53/udp",
                &["127.0.0.1:5353", "in use"],
            ),
            (
                "--network user -p 192.0.2.1:8081:80",
                &["192.0.2.1:8081", "an address of this host"],
            ),
            ("--network user -p 8081:80 -p 8081:82", &["published twice"]),
            (
                "--network user -p 80:80",
                &["ip_unprivileged_port_start=80"],
            ),
            ("--network user -p 80", &["HOST:GUEST"]),
            (
                "--network user --dns 127.0.0.1",
                &["cannot reach", "--allow-host-port 53"],
            ),
            ("--network user --tap tap0", &["cannot be used with"]),
            ("-p 81:80", &["add --network user"]),
            ("--allow-host-port 80", &["add --network user"]),
        ] {
            expect_refusal(arguments, parts);
        }
    });
}

#[test]
fn a_passt_that_is_old_is_refused_and_one_that_fails_is_quoted() {
    drop(run());
    let prefix = tempfile::tempdir().unwrap();
    let at = |name| prefix.path().join(name);
    install(&programs().launcher, &at("bin/jumpjack"));
    install_script("", &at("bin/jumpjack-vmm"));
    with_network(|| {
        for (version, parts) in [
            (
                "0.0~git20250503.587980c-2",
                ["libexec/jumpjack/passt", "so old", "2026-07-28"],
            ),
            (
                "2026_07_28.f8df3f1",
                ["passt failed", "no namespace for you", "doctor"],
            ),
        ] {
            let script =
                format!("echo passt {version}; echo no namespace for you >&2; [ $1 = --version ]");
            install_script(&script, &at("libexec/jumpjack/passt"));
            let mut command = jumpjack_at(&at("bin/jumpjack"), "run");
            let outcome = command.args(["--network=user", "true"]).outcome();
            outcome.expect_code(125).expect_stderr(&parts);
        }
    });
}
