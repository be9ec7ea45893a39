//! The emulated host.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::launch::{CommandExt, binary_data, jumpjack};

const ARGS_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_ARGS";
const SPECTRE: &str = "grep -o '^[A-Za-z]*' /sys/devices/system/cpu/vulnerabilities/spectre_v2";

#[test]
fn only_the_current_folder_takes_changes_and_there_is_no_network() {
    let folder = TempDir::with_prefix_in("a,b c", "/tmp").unwrap();
    let beside = TempDir::new_in("/tmp").unwrap();
    let elsewhere = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(folder.path().join("in"), "from here\n").unwrap();
    fs::write(beside.path().join("file"), "from beside\n").unwrap();
    let script = r#"
        set -e
        cat in "$BESIDE/file"
        echo made >out
        echo changed >"$BESIDE/file"
        touch "$TMPDIR/file" /run/file /dev/shm/file
        touch "$ELSEWHERE/file" 2>/dev/null || true
        touch /usr/file 2>&1 | grep -o 'Read-only'
        test -c /dev/kvm -a -c /dev/net/tun
        "$JUMPJACK" doctor --native
        ls /sys/class/net
        nproc
        awk '/MemTotal/ { print int($2 / 1024 / 256) }' /proc/meminfo
    "#;
    let outcome = jumpjack("emulate")
        .current_dir(folder.path())
        .env("LC_ALL", "C")
        .env("BESIDE", beside.path())
        .env("ELSEWHERE", elsewhere.path())
        .env("JUMPJACK", jumpjack("doctor").get_program())
        .args(["--memory", "512M"])
        .script(script)
        .outcome()
        .expect_code(0);
    assert_eq!(
        outcome.stdout,
        "from here\nfrom beside\nRead-only\nlo\n1\n1\n"
    );
    assert_eq!(
        fs::read_to_string(folder.path().join("out")).unwrap(),
        "made\n"
    );
    assert_eq!(
        fs::read_to_string(beside.path().join("file")).unwrap(),
        "from beside\n"
    );
    assert!(!elsewhere.path().join("file").exists());
}

#[test]
fn by_default_it_has_its_mitigations_and_run_does_not_fall_back_a_second_time() {
    let inner = crate::launch::run();
    let outcome = jumpjack("emulate")
        .env_remove(ARGS_VARIABLE)
        .env("JUMPJACK", inner.get_program())
        .script(&format!("{SPECTRE}; \"$JUMPJACK\" run echo inside"))
        .outcome();
    let outcome = outcome.expect_code(0);
    assert_eq!(
        (&*outcome.stdout, outcome.fallback_notices),
        ("Mitigation\ninside\n", 0)
    );
}

#[test]
fn its_kernel_takes_words_from_the_environment() {
    let script = format!("{SPECTRE}; grep -m 1 ' _text$' /proc/kallsyms");
    let with = |words: &str| {
        let mut command = jumpjack("emulate");
        command.env(ARGS_VARIABLE, words).script(&script).outcome()
    };
    assert_eq!(
        with(" nokaslr\tmitigations=off\r\n").expect_code(0).stdout,
        "Vulnerable\nffffffff81000000 T _text\n"
    );
    with(&"a".repeat(2000))
        .expect_code(125)
        .expect_stderr(&[ARGS_VARIABLE, "2000 bytes", "1900"]);
}

#[test]
fn forwarded_ports_carry_connections_side_by_side() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [echo_port, dead_port] = listeners.map(|listener| listener.local_addr().unwrap().port());
    let script = r#"
        "$BUSYBOX" nc -ll -p 7000 -e cat &
        until grep -qs ':1B58 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done
        echo listening
        cat
    "#;
    let mut launch = jumpjack("emulate")
        .env("BUSYBOX", crate::roots::busybox_program())
        .args([
            "--forward",
            &format!("{echo_port}:7000"),
            "--forward",
            &dead_port.to_string(),
        ])
        .script(script)
        .launch();
    launch.await_output("listening");

    let connect = |port| TcpStream::connect(("127.0.0.1", port)).unwrap();
    let _idle = connect(echo_port);
    thread::scope(|scope| {
        for length in [1, 700_000, 900_000] {
            scope.spawn(move || expect_echo(&connect(echo_port), &binary_data(length)));
        }
    });
    assert_eq!(connect(dead_port).read(&mut [0]).unwrap(), 0);
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    assert!(
        sockets.contains(&format!("0100007F:{echo_port:04X} 00000000:0000 0A")),
        "not on loopback"
    );
    launch.finish().expect_code(0);
}

fn expect_echo(mut socket: &TcpStream, sent: &[u8]) {
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(move || {
            socket.write_all(sent).unwrap();
            socket.shutdown(Shutdown::Write).unwrap();
        });
        socket.read_to_end(&mut received).unwrap();
    });
    assert!(
        received == sent,
        "{} of {} bytes came back",
        received.len(),
        sent.len()
    );
}

#[test]
fn a_clock_that_counts_instructions_stands_still_while_the_real_host_is_busy() {
    let script = "read -r a _ </proc/uptime; echo ready; i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done; \
                  read -r b _ </proc/uptime; echo $a $b";
    let mut launch = jumpjack("emulate")
        .arg("--count-instructions")
        .script(script)
        .launch();
    launch.await_output("ready");
    let qemu = launch.await_hypervisor();
    kill_process(qemu, Signal::STOP).unwrap();
    thread::sleep(Duration::from_secs(5));
    kill_process(qemu, Signal::CONT).unwrap();
    let output = launch.finish().expect_code(0).stdout;
    let times: Vec<f64> = output.split_whitespace().flat_map(str::parse).collect();
    assert!(times[1] - times[0] < 5.0, "{output}");
}
