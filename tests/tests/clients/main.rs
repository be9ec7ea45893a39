//! Firecracker's clients, unmodified, take a guest through its life under a link named `firecracker`.

mod client;

use std::fs;
use std::os::unix::fs::FileExt;

use jumpjack_tests::{HOST_ADDRESS, MMDS_ADDRESS, Shell};

use crate::client::{Client, build_fctools, build_go_sdk, with_client};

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
fn use_devices(client: &mut Client, word: &str) {
    client.step(&format!(r#"metadata {{"word": "{word}"}}"#));
    client.shell.run(&format!(
        "wget -q -O /dev/vda http://{MMDS_ADDRESS}/word; sync; ping -c 1 -W 600 {HOST_ADDRESS}"
    ));
    let mut written = vec![0; word.len()];
    let disk = fs::File::open(client.stage.path("disk")).unwrap();
    disk.read_exact_at(&mut written, 0).unwrap();
    assert_eq!(written, word.as_bytes());
}

fn life_cycle(client: &mut Client) {
    client.step("boot");
    client.shell.join_network();
    use_devices(client, "booted");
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
    use_devices(client, "restored");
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
fn fctools_boots_a_shuffled_guest_and_snapshots_restores_and_shuts_it_down() {
    with_client(build_fctools, |client| {
        life_cycle(client);
        client.step("shutdown");
    });
}
