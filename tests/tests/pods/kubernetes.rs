//! A real cluster of one node. etcd and the API server run on this host, and the kubelet on the emulated one.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use jumpjack_tests::containerd::{Containerd, IMAGE, Node};
use jumpjack_tests::{
    Running, Stage, beside_emulated_host, checkout, eventually, from_script, reserve_port, shell,
    unpacked,
};

use crate::fingerprints;

/// On the emulated host's loopback.
const API_PORT: u16 = 6443;

#[test]
#[ignore = "scripts/test --long runs it"]
fn kubectl_starts_two_pods_that_talk_to_each_other_in_layouts_of_their_own() {
    let reserved = [(); 5].map(|()| reserve_port());
    let [kubelet, tunnel, api, etcd, peers] = reserved.each_ref().map(|it| it.1.port());
    let set_up = |stage: &Stage| {
        Containerd::Two.set_up(stage);
        stage.link("k8s", from_script("kubernetes_programs"));
        stage.link("etcd", unpacked("etcd-server", "usr/bin/etcd"));
        stage.write("ports", format!("{kubelet} {tunnel}"));
        crate::configure_cri(stage);
        for (name, port) in [("here", api), ("there", API_PORT)] {
            stage.write(name, format!(
                "---\n{{apiVersion: v1, kind: Config, current-context: a, contexts: [{{name: a, context: {{cluster: a, user: a}}}}], users: [{{name: a, user: {{token: t}}}}],
                clusters: [{{name: a, cluster: {{server: 'https://127.0.0.1:{port}', insecure-skip-tls-verify: true}}}}]}}"
            ));
        }
    };
    let here = |stage: &Stage| {
        let _servers = control_plane(stage, api, etcd, peers);
        thread::spawn(move || carry_connections(tunnel, api));
        use_cluster(stage);
    };
    beside_emulated_host(&[kubelet, tunnel], set_up, here, be_the_node);
}

fn control_plane(stage: &Stage, api: u16, etcd: u16, peers: u16) -> [Running<'_>; 2] {
    shell(
        stage,
        "openssl genrsa -out accounts.key; echo t,admin,admin,system:masters >tokens",
    );
    let (clients, peers, data) = (
        format!("http://127.0.0.1:{etcd}"),
        format!("http://127.0.0.1:{peers}"),
        stage.local("etcd"),
    );
    let etcd = format!(
        "./etcd --data-dir {data:?} --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
        --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
    );
    let server = format!(
        "k8s/kube-apiserver --etcd-servers {clients} --bind-address 127.0.0.1 --secure-port {api} --advertise-address 127.0.0.1 --cert-dir certificates \
        --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --token-auth-file tokens --allow-privileged \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer local \
        --disable-admission-plugins ServiceAccount --kubelet-preferred-address-types Hostname"
    );
    [("etcd.", etcd), ("api.", server)].map(|(name, line)| {
        Running::spawn(
            stage,
            name,
            Command::new("sh")
                .args(["-c", &format!("exec {line}")])
                .env_clear(),
        )
    })
}

fn kubectl(stage: &Stage, words: &str) -> Result<String, String> {
    let script = format!("k8s/kubectl --kubeconfig here --cache-dir cache {words}");
    let output = Command::new("sh")
        .args(["-c", &script])
        .current_dir(stage.folder())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}

fn use_cluster(stage: &Stage) {
    let run = |words: &str| kubectl(stage, words).unwrap_or_else(|it| panic!("{words}: {it}"));
    let until = |words: &str, expected: &str| {
        let mut last = None;
        eventually(&format!("{words} gives {expected}"), || {
            thread::sleep(Duration::from_secs(3));
            let answer = Some(kubectl(stage, words));
            if answer != last {
                println!("{words}: {answer:?}");
                last = answer;
            }
            last.clone()?.ok().filter(|it| it.contains(expected))
        })
    };
    until("get node localhost", " Ready");
    stage.write("class.yaml", crate::from_the_docs("kind: RuntimeClass"));
    let pods = fs::read_to_string(checkout().join("tests/tests/pods/cluster.yaml")).unwrap();
    stage.write("pods.yaml", pods.replace("IMAGE", IMAGE));
    run("apply -f class.yaml -f pods.yaml");
    until(
        "wait --for condition=Ready --timeout 5m pod/server pod/client",
        "client condition met",
    );
    let address = run("get pod server -o jsonpath={.status.podIP}");
    assert_eq!(
        run(&format!("exec client -- wget -qO- {address}")),
        "from the init container"
    );
    assert_eq!(
        run("exec server -c main -- cat /config/key /secret/key /node/file"),
        "oldhiddennode"
    );
    assert_eq!(
        run("exec server -c main -- sh -c 'id -u; ulimit -n'"),
        "1000\n1048576"
    );
    assert_eq!(run("logs server -c first"), "initialized");
    assert!(
        kubectl(stage, "exec client -- sh -c 'exit 4'")
            .unwrap_err()
            .contains("exit code 4")
    );
    assert_eq!(run("exec -i client -- wc -c <tokens"), "29");

    run(r#"patch configmap config -p '{"data": {"key": "new"}}'"#);
    until("exec server -c main -- cat /config/key", "new");
    run("exec client -- touch /tmp/unwell");
    until(
        "get pod client -o jsonpath={.status.containerStatuses[0].restartCount}",
        "1",
    );
    until("get pod greedy", "OOMKilled");
    until(
        "get events --field-selector involvedObject.name=on-host",
        "the host's network (hostNetwork)",
    );
    run("delete pods --all --timeout 10m");
}

fn be_the_node(stage: &Stage, is_done: &dyn Fn() -> bool) {
    let ports = fs::read_to_string(stage.path("ports")).unwrap();
    let (port, tunnel) = ports.split_once(' ').unwrap();
    let node = Node::start(stage, "k8s.io");
    let [clients, carriers] =
        [API_PORT, tunnel.parse().unwrap()].map(|it| TcpListener::bind(("127.0.0.1", it)).unwrap());
    thread::spawn(move || {
        for (client, mut carrier) in clients
            .incoming()
            .flatten()
            .zip(carriers.incoming().flatten())
        {
            carrier.write_all(b"!").unwrap();
            join(client, carrier);
        }
    });
    stage.write("kubelet.yaml", format!(
        "---\n{{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, address: 127.0.0.1, port: {port}, healthzPort: 0, resolvConf: '',
        authentication: {{anonymous: {{enabled: true}}, webhook: {{enabled: false}}}}, authorization: {{mode: AlwaysAllow}}, syncFrequency: 20s,
        makeIPTablesUtilChains: false, localStorageCapacityIsolation: false, evictionHard: {{memory.available: 1Mi}}, runtimeRequestTimeout: 10m}}"
    ));
    node.run("mount -t tmpfs none /var/lib; mount -t tmpfs none /var/log; mkdir /run/node; printf node >/run/node/file
        ip link add node type dummy; ip address add 10.8.0.1/24 dev node; ip link set node up; ip route add default dev node");
    let kubelet = "exec k8s/kubelet --config kubelet.yaml --kubeconfig there --hostname-override localhost --node-ip 10.8.0.1 --housekeeping-interval 5m";
    let mut kubelet = Running::spawn(stage, "kubelet.", &mut node.command(kubelet));
    while !is_done() {
        assert!(
            kubelet.child.try_wait().unwrap().is_none(),
            "{}",
            kubelet.outcome()
        );
        thread::sleep(Duration::from_secs(2));
    }
    let layouts = fingerprints(&node);
    assert!(
        layouts.len() == 3 && (0..3).all(|it| layouts[it] != layouts[(it + 1) % 3]),
        "{layouts:?}"
    );
    assert_eq!(
        node.attempt("pgrep '^(jumpjack-|virtiofsd|containerd-shim)'")
            .1,
        ""
    );
}

/// Ports lead only from this host to the emulated one. So a connection waits there for each of the kubelet's.
fn carry_connections(tunnel: u16, api: u16) {
    loop {
        let taken = TcpStream::connect(("127.0.0.1", tunnel))
            .and_then(|mut it| it.read_exact(&mut [0]).map(|()| it));
        match taken.and_then(|it| Ok((it, TcpStream::connect(("127.0.0.1", api))?))) {
            Ok((carrier, server)) => join(carrier, server),
            Err(_) => thread::sleep(Duration::from_secs(1)),
        }
    }
}

fn join(a: TcpStream, b: TcpStream) {
    for (mut from, mut to) in [(a.try_clone().unwrap(), b.try_clone().unwrap()), (b, a)] {
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
    }
}
