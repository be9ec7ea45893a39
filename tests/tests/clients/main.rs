//! Firecracker's clients, unmodified, take a guest through its life under a link named `firecracker`.

mod client;

use std::fs;
use std::os::unix::fs::{FileExt, chown};
use std::path::Path;
use std::process::Command;

use jumpjack_tests::{HOST_ADDRESS, MMDS_ADDRESS, Shell, output_of, programs, status_field};

use crate::client::{Client, build_fctools, build_go_sdk, with_client, with_client_as_root};

/// The kernel's return addresses in a sleeping process. A client cannot ask for `/proc/kallsyms`.
fn call_chain(shell: &Shell) -> Vec<u64> {
    let addresses = shell.run("/probe call-chain");
    let parse = |line| u64::from_str_radix(line, 16).unwrap();
    addresses.lines().map(parse).collect()
}

/// Moving the whole kernel leaves these as they are.
fn distances(chain: &[u64]) -> Vec<u64> {
    chain
        .windows(2)
        .map(|pair| pair[1].wrapping_sub(pair[0]))
        .collect()
}

/// Has `word` cross the drive and come from MMDS, and pings through the TAP. The shell uses vsock.
fn use_devices(client: &mut Client, disk: &Path, word: &str) {
    client.step(&format!(r#"metadata {{"word": "{word}"}}"#));
    client.shell.run(&format!(
        "wget -q -O /dev/vda http://{MMDS_ADDRESS}/word; sync; ping -c 1 -W 600 {HOST_ADDRESS}"
    ));
    let mut written = vec![0; word.len()];
    let disk = fs::File::open(disk).unwrap();
    disk.read_exact_at(&mut written, 0).unwrap();
    assert_eq!(written, word.as_bytes());
}

fn life_cycle(client: &mut Client) {
    let disk = client.stage.path("disk");
    client.step("boot");
    client.shell.join_network();
    use_devices(client, &disk, "booted");
    let chain = call_chain(&client.shell);
    client.shell.run("echo remembered >/note");

    client.step("pause");
    assert_eq!(client.step("state"), "Paused");
    client.step("snapshot");
    client.step("resume");
    assert_eq!(client.step("state"), "Running");
    client.shell.run("echo too late >/note");
    client.step("stop");

    client.step("restore");
    assert_eq!(client.shell.run("cat /note"), "remembered");
    assert_eq!(call_chain(&client.shell), chain);
    use_devices(client, &disk, "restored");
    client.step("shutdown");

    client.step("boot");
    let other = call_chain(&client.shell);
    assert!(
        chain.len() >= 4 && other.len() == chain.len(),
        "{chain:x?} {other:x?}"
    );
    assert_ne!(
        distances(&other),
        distances(&chain),
        "the functions are not shuffled"
    );
}

#[test]
fn the_go_sdk_boots_a_shuffled_guest_and_snapshots_restores_and_shuts_it_down() {
    with_client(build_go_sdk, |client| {
        life_cycle(client);
        // Through the SDK's own vsock dialer: the status, and the output.
        assert_eq!(client.step("shell nproc"), "0 2");
        client.step("shutdown");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn fctools_boots_a_shuffled_guest_and_snapshots_restores_and_shuts_it_down() {
    with_client(build_fctools, |client| {
        life_cycle(client);
        client.step("shutdown");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_go_sdks_jailer_mode_runs_a_guest_as_another_user_in_a_jail_and_a_cgroup() {
    with_client_as_root(build_go_sdk, |client| {
        let stage = client.stage;
        let host = format!(
            "mount -t cgroup2 none /sys/fs/cgroup; ip link delete tap0; ip tuntap add tap0 mode tap user 1234
             ip address add {HOST_ADDRESS}/24 dev tap0; ip link set tap0 up"
        );
        output_of(Command::new("sh").args(["-ec", &host]));
        for name in ["kernel", "initrd", "disk"] {
            fs::copy(stage.path(name), stage.local(name)).unwrap();
            chown(stage.local(name), Some(1234), None).unwrap();
        }
        client.step(&format!("boot-jailed {}", programs().jailer.display()));
        client.shell = Shell::at(stage.local("firecracker/tenant/root/vsock"));
        client.shell.join_network();
        use_devices(client, &stage.local("disk"), "jailed");

        let pid = client.step("pid").parse().unwrap();
        assert!(status_field(pid, "Uid").starts_with("1234\t"));
        assert_eq!(status_field(pid, "Seccomp"), "2");
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        assert_eq!(groups, "0::/firecracker/tenant\n");
        assert!(!Path::new(&format!("/proc/{pid}/root/etc")).exists());
        client.step("shutdown");
    });
}
