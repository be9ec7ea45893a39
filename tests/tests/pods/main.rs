//! The shim, under the real containerd and the real kubelet. Each test has an emulated host of its own.

mod conformance;
mod containers;
mod faults;
mod groups;
mod kubernetes;
mod safety;

use jumpjack_tests::containerd::{Containerd, IMAGE, Node, RUN};
use jumpjack_tests::{Stage, checkout, with_emulated_host};

/// Makes a test of each function for each containerd. Version 2 runs only under `--long`.
macro_rules! for_each_containerd {
    ($($test:ident),*) => {
        jumpjack_tests::for_each_linux!(@ containerd_1 jumpjack_tests::containerd::Containerd::One; $($test)*;);
        jumpjack_tests::for_each_linux!(@ containerd_2 jumpjack_tests::containerd::Containerd::Two; ; $($test)*);
    };
}
use for_each_containerd;

fn with_node(containerd: Containerd, test: impl FnOnce(&Stage, &mut Node)) {
    with_emulated_host(
        |stage| containerd.set_up(stage),
        |stage| test(stage, &mut Node::start(stage, "default")),
    );
}

/// Has the CNI plugin `ptp` make the network namespace `name`, with the next address of 10.9.0.0/24.
fn make_network(node: &Node, name: &str) {
    node.run(&format!(
        r#"ip netns add {name}
        echo '{{"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "mtu": 1400, "ipam": {{"type": "host-local", "dataDir": "/run/ipam",
            "ranges": [[{{"subnet": "10.9.0.0/24"}}], [{{"subnet": "fd00:9::/64"}}]], "routes": [{{"dst": "0.0.0.0/0"}}, {{"dst": "::/0"}}]}}}}' |
            CNI_COMMAND=ADD CNI_CONTAINERID={name} CNI_NETNS=/run/netns/{name} CNI_IFNAME=eth0 CNI_PATH=$PWD/cni cni/ptp"#
    ));
}

/// Starts a sandbox in the network of the same name, as the CRI plugin does. Gives its pid.
fn start_sandbox(node: &Node, pod: &str, options: &str) -> u32 {
    node.run(&format!(
        "{RUN} --detach --null-io --with-ns network:/run/netns/{pod} --annotation io.kubernetes.cri.sandbox-id={pod} {options} {IMAGE} {pod}"
    ));
    node.task(pod).unwrap().0
}

/// `ctr run` for a further container of a pod, as far as the image.
fn run_in(pod: &str, pid: u32) -> String {
    let namespaces = [("network", "net"), ("ipc", "ipc"), ("uts", "uts")];
    let namespaces =
        namespaces.map(|(kind, file)| format!("--with-ns {kind}:/proc/{pid}/ns/{file}"));
    format!(
        "{RUN} --annotation io.kubernetes.cri.sandbox-id={pod} {}",
        namespaces.join(" ")
    )
}

fn remove(node: &Node, id: &str) {
    node.run(&format!(
        "ctr task delete --force {id}; ctr container delete {id}"
    ));
}

/// Those of the boots so far.
fn fingerprints(node: &Node) -> Vec<String> {
    let log = node.log();
    let after = log.split("fgkaslr layout ").skip(1);
    after
        .map(|it| it.split('"').next().unwrap().to_owned())
        .collect()
}

/// The fenced block of the manual that has `words`.
fn from_the_docs(words: &str) -> String {
    let page = std::fs::read_to_string(checkout().join("docs/kubernetes.md")).unwrap();
    let block = page
        .split("```")
        .skip(1)
        .step_by(2)
        .find(|it| it.contains(words));
    block.unwrap().split_once('\n').unwrap().1.to_owned()
}

/// Turns containerd's CRI plugin on, as the manual says, with a bridge for the pods.
fn configure_cri(stage: &Stage) {
    let (folder, plugin) = (
        stage.folder().display(),
        r#"plugins."io.containerd.grpc.v1.cri""#,
    );
    let config = format!(
        "version = 2\nroot = '/run/lib'\n[{plugin}]\nsandbox_image = '{IMAGE}'\n[{plugin}.cni]\nbin_dir = '{folder}/cni'\nconf_dir = '{folder}/networks'\n"
    );
    stage.write("containerd.toml", config + &from_the_docs("runtime_type"));
    std::fs::create_dir(stage.path("networks")).unwrap();
    let network = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
        "ipam": {"type": "host-local", "dataDir": "/run/ipam", "subnet": "10.9.0.0/24"}}, {"type": "portmap", "capabilities": {"portMappings": true}}]}"#;
    stage.write("networks/pods.conflist", network);
}
