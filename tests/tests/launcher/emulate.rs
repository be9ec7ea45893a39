//! The emulated host.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use jumpjack_tests::{busybox, debian_host_kernel, debian_kernel, falling_back, output_of};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::launch::{CommandExt, binary_data, is_native, jumpjack};

const ARGS_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_ARGS";
const TIMEOUT: &str = "JUMPJACK_EMULATED_HOST_TIMEOUT";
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
#[ignore = "scripts/test --long runs it"]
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
fn it_has_two_processors_with_avx_and_offers_bridges_veth_nftables_and_tc() {
    let script = r#"
        set -e
        PATH=$PATH:/usr/sbin:/sbin
        # QEMU corrupts a host whose first processor runs a guest beside another.
        grep Cpus_allowed_list /proc/self/status | cut -f 2
        grep -o -w -m 1 avx2 /proc/cpuinfo
        ip link add name switch up type bridge
        ip link add name outer up master switch type veth peer name inner
        ip address add 10.77.0.1/24 dev switch
        unshare --net sleep 600 &
        until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
        ip link set inner netns $!
        inside() { nsenter --net --target $! "$@"; }
        inside ip address add 10.77.0.2/24 dev inner
        inside ip link set inner up
        reach() { inside "$BUSYBOX" ping -c 1 -w "$1" 10.77.0.1 >/dev/null && echo reached || echo dropped; }
        reach 60
        tc qdisc add dev outer root netem loss 100%
        reach 1
        tc qdisc delete dev outer root
        reach 60
        nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c ct state new drop'
        reach 1
        kill $!
    "#;
    let outcome = jumpjack("emulate")
        .env("BUSYBOX", crate::roots::busybox_program())
        .args(["--cpus", "2"])
        .script(script)
        .outcome();
    assert_eq!(
        outcome.expect_code(0).stdout,
        "1-2\navx2\nreached\ndropped\nreached\ndropped\n"
    );
}

#[test]
fn a_frozen_one_is_ended_with_a_message_but_a_quiet_one_or_a_stopped_launcher_is_not() {
    let mut launch = jumpjack("emulate")
        .env(TIMEOUT, "6")
        .script("echo ready; cat")
        .launch();
    launch.await_output("ready");
    let (qemu, mut input) = (launch.await_hypervisor(), launch.stdin());
    launch.signal(Signal::STOP);
    thread::sleep(Duration::from_secs(8));
    launch.signal(Signal::CONT);
    thread::sleep(Duration::from_secs(8));
    writeln!(input, "alive").unwrap();
    launch.await_output("alive");

    kill_process(qemu, Signal::STOP).unwrap();
    (launch.finish().expect_code(125)).expect_stderr(&["QEMU froze", "6 s", TIMEOUT]);
    (jumpjack("emulate")
        .env(TIMEOUT, "soon")
        .arg("true")
        .outcome())
    .expect_code(125)
    .expect_stderr(&[TIMEOUT, "whole number"]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_frozen_one_ends_a_run() {
    crate::launch::run();
    let mut launch = falling_back()
        .env(TIMEOUT, "30")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .arg("run")
        .script("echo ready; sleep 1000")
        .launch();
    launch.await_output("ready");
    kill_process(launch.await_hypervisor(), Signal::STOP).unwrap();
    (launch.finish().expect_code(125)).expect_stderr(&["QEMU froze", "30 s"]);
}

/// The system's own QEMU is an old one on Debian 12.
#[test]
fn with_no_newer_qemu_to_be_had_the_installed_one_boots_the_newest_debian_kernel() {
    let (cache, tools) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    std::os::unix::fs::symlink("/bin/false", tools.path().join("apt-get")).unwrap();
    let path = format!(
        "{}:{}",
        tools.path().display(),
        std::env::var("PATH").unwrap()
    );
    let (kernel, root) = (debian_kernel("7.3"), busybox());
    let outcome = jumpjack("run")
        .env("PATH", path)
        .env("XDG_CACHE_HOME", cache.path())
        .env("JUMPJACK_EMULATED_HOST_KERNEL", debian_host_kernel("6.12"))
        .arg("--kernel")
        .arg(kernel.join("vmlinuz"))
        .arg("--modules")
        .arg(kernel.join("modules/"))
        .arg("--rootfs")
        .arg(root)
        .args(["uname", "-r"])
        .outcome()
        .expect_code(0);
    assert!(outcome.stdout.starts_with("7.3"), "{}", outcome.stdout);
    let version = output_of(Command::new("qemu-system-x86_64").arg("--version"));
    let is_old = version
        .split([' ', '.'])
        .nth(3)
        .unwrap()
        .parse::<u32>()
        .unwrap()
        < 10;
    let notices = outcome.stderr.matches("keeping to QEMU").count();
    assert_eq!(
        notices,
        usize::from(is_old && !is_native()),
        "{}",
        outcome.stderr
    );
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
#[ignore = "scripts/test --long runs it"]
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
