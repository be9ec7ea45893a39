//! `--tap`. Each test has a network namespace of its own, with no route out.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::thread;

use jumpjack_tests::{debian_kernel, make_tap, output_of, programs, with_network};

use crate::kernels::with_debian;
use crate::launch::{CommandExt, binary_data, jumpjack, run};
use crate::outside::ip;

const HOST: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

/// Whatever has to be fetched or built for `command` is, before the network is left behind.
fn with_tap(command: Command, body: impl FnOnce(Command)) {
    with_network(|| {
        make_tap("tap0", HOST);
        body(command);
    });
}

pub fn expect_refusal(arguments: &str, parts: &[&str]) {
    let outcome = run().args(arguments.split(' ')).outcome();
    let outcome = outcome.expect_code(125).expect_stderr(parts);
    assert_eq!(outcome.fallback_notices, 0);
}

#[test]
fn the_guest_takes_its_settings_from_the_tap_and_data_crosses_both_ways() {
    with_tap(run(), |mut command| {
        ip("link set tap0 mtu 4000");
        let listener = TcpListener::bind((HOST, 7000)).unwrap();
        let server = thread::spawn(move || {
            let data = binary_data(3 << 20);
            listener.accept().unwrap().0.write_all(&data).unwrap();
            let (mut returned, (mut stream, guest)) = (Vec::new(), listener.accept().unwrap());
            stream.read_to_end(&mut returned).unwrap();
            (guest.ip().to_string(), returned == data)
        });
        let script = format!(
            "set -e; nc {HOST} 7000 </dev/null >/data; nc {HOST} 7000 </data; \
             cat /sys/class/net/eth0/mtu; ip route | cut -d' ' -f1-3; test ! -e /etc/resolv.conf"
        );
        let outcome = command.args(["--tap", "tap0"]).script(&script).outcome();
        assert_eq!(
            outcome.expect_code(0).stdout,
            "4000\ndefault via 10.77.0.1\n10.77.0.0/24 dev eth0\n"
        );
        assert_eq!(server.join().unwrap(), ("10.77.0.2".to_owned(), true));
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debians_kernel_gets_its_driver_and_the_settings_given() {
    let mut command = with_debian(run(), "6.12");
    command
        .arg("--modules")
        .arg(debian_kernel("6.12").join("modules"));
    with_tap(command, |mut command| {
        let script = format!(
            "ping -c1 -W60 {HOST} >/dev/null && ip route | grep -o 'via [^ ]*\\|src [^ ]*' && cat /etc/resolv.conf"
        );
        let outcome = command
            .args([
                "--tap",
                "tap0",
                "--address",
                "10.77.0.9/24",
                "--gateway",
                "10.77.0.3",
            ])
            .args(["--dns", "10.77.0.4", "--dns", "10.77.0.5"])
            .script(&script)
            .outcome();
        assert_eq!(
            outcome.expect_code(0).stdout,
            "via 10.77.0.3\nsrc 10.77.0.9\nnameserver 10.77.0.4\nnameserver 10.77.0.5\n"
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_frame_of_a_vlan_does_not_reach_the_guest_as_one_of_its_own_network() {
    const ASK: &str = "import socket
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW); wire.bind(('tap0', 0))
for tag, asker in ('81000007', '07'), ('', '08'):
    wire.send(bytes.fromhex(f'ffffffffffff0200000000{asker}{tag}08060001080006040001'
                            f'0200000000{asker}0a4d00{asker}0000000000000a4d0002'))";
    with_tap(run(), |mut command| {
        let script =
            "echo up; until grep -q 10.77.0.8 /proc/net/arp; do sleep 1; done; cat /proc/net/arp";
        let mut launch = command.args(["--tap", "tap0"]).script(script).launch();
        launch.await_output("up");
        output_of(Command::new("python3").args(["-c", ASK]));
        let known = launch.finish().expect_code(0).stdout;
        assert!(!known.contains("10.77.0.7"), "{known}");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_tap_is_busy_during_a_run_and_free_right_after() {
    with_tap(run(), |mut command| {
        let mut first = command
            .args(["--tap", "tap0", "--address", "none"])
            .script("ip route; echo up; cat")
            .launch();
        first.await_output("up");
        expect_refusal(
            "--tap tap0",
            &["another program has it open", "ip -details tuntap show"],
        );
        drop(first.stdin());
        first.child.wait().unwrap();
        // This is checked only once the TAP has been opened.
        expect_refusal("--tap tap0 --address 10.77.0.1/24", &["the host's own"]);
        assert_eq!(first.finish().expect_code(0).stdout, "up\n");
    });
}

#[test]
fn a_missing_tap_is_not_made_but_the_commands_in_the_help_make_it() {
    let mut command = run();
    with_network(|| {
        let outcome = command.args(["--tap", "new0"]).outcome().expect_code(125);
        assert!(!ip("link").contains("new0"));
        let (_, commands) = outcome.stderr.split_once("make it with: ").unwrap();
        for command in commands.trim_end().split(" && ") {
            ip(command.strip_prefix("sudo ip ").unwrap());
        }
        expect_refusal("--tap new0 --gateway 172.16.0.2", &["not another machine"]);
    });
}

#[test]
fn an_unfit_tap_or_setting_is_refused_with_the_way_out() {
    with_tap(run(), |_| {
        ip("tuntap add down0 mode tap");
        ip("tuntap add bare0 mode tap");
        ip("link set bare0 up");
        for (arguments, part) in [
            ("--tap down0", "sudo ip link set dev down0 up"),
            ("--tap bare0", "sudo ip address add"),
            ("--tap lo", "it is not a TAP"),
            ("--tap tap%d", "1 to 15 bytes"),
            ("--tap tap0 --address 10.77.0.2", "prefix length"),
            ("--tap tap0 --address 10.77.0.255/24", "reserved"),
            ("--tap tap0 --gateway 10.78.0.1", "the guest's network"),
            ("--dns 10.77.0.1", "--tap"),
        ] {
            expect_refusal(arguments, &[part]);
        }
    });
}

#[test]
fn a_tap_of_another_user_is_refused() {
    // Only root can give a TAP away, and on the emulated host everyone is root.
    drop(run());
    let script = r#"ip tuntap add theirs0 mode tap user 4321 &&
        exec setpriv --bounding-set -net_admin "$LAUNCHER" run --tap theirs0 true"#;
    jumpjack("emulate")
        .env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
        .env("LAUNCHER", &programs().launcher)
        .script(script)
        .outcome()
        .expect_code(125)
        .expect_stderr(&[
            "belongs to another user",
            "ip tuntap add dev theirs0 mode tap user 0",
        ]);
}
