//! The conformance suite of cri-tools, in parts. The manual must give the reason for each failure.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use jumpjack_tests::containerd::{Containerd, Node};
use jumpjack_tests::{Stage, checkout, from_script, shell, with_emulated_host};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// On the emulated host's loopback. It stands in for every registry, and that host has no other network.
const REGISTRY: &str = "localhost:5000";

#[test]
#[ignore = "scripts/test --long runs it"]
fn namespaces_and_seccomp() {
    run("--ginkgo.focus 'Security Context (Namespace|Seccomp)'");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn other_security_contexts() {
    run("--ginkgo.focus 'Security Context' --ginkgo.skip 'Security Context (Namespace|Seccomp)'");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn containers() {
    run(r"--ginkgo.focus '\] Container '");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn all_else() {
    run(r"--ginkgo.skip 'Security Context|\] Container |benchmark'");
}

fn run(selection: &str) {
    with_emulated_host(set_up, |stage| {
        let node = Node::start(stage, "k8s.io");
        let (listener, layer) = (
            TcpListener::bind(REGISTRY).unwrap(),
            fs::read(stage.path("layer.tar")).unwrap(),
        );
        thread::spawn(move || serve_images(&listener, &layer));
        let (_, output, errors) = node.attempt(&format!(
            "mount -t tmpfs none /var/lib; mkdir /run/tmp; export TMPDIR=/run/tmp
            ./critest --runtime-endpoint unix:///run/containerd/containerd.sock --ginkgo.json-report report.json {selection}"
        ));
        let report =
            fs::read(stage.path("report.json")).unwrap_or_else(|_| panic!("{output}{errors}"));
        let report: Value = serde_json::from_slice(&report).unwrap();
        let manual = fs::read_to_string(checkout().join("docs/kubernetes.md")).unwrap();
        let explained: Vec<_> = manual
            .split_once("## Conformance")
            .unwrap()
            .1
            .split('"')
            .skip(1)
            .step_by(2)
            .collect();
        let (mut counts, mut unexplained) = (BTreeMap::new(), Vec::new());
        for spec in report[0]["SpecReports"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["LeafNodeType"] == "It")
        {
            let (name, state) = (
                spec["LeafNodeText"].as_str().unwrap(),
                spec["State"].as_str().unwrap(),
            );
            *counts.entry(state).or_insert(0) += 1;
            if !["passed", "skipped"].contains(&state)
                && !explained.iter().any(|it| name.contains(it))
            {
                unexplained.push(format!("{name}: {}", spec["Failure"]["Message"]));
            }
        }
        assert!(
            unexplained.is_empty() && counts["passed"] > 0,
            "{counts:?}\n{}",
            unexplained.join("\n")
        );
    });
}

fn set_up(stage: &Stage) {
    Containerd::Two.set_up(stage);
    crate::configure_cri(stage);
    stage.link("critest", from_script("critest"));
    shell(
        stage,
        r#"printf '[plugins."io.containerd.grpc.v1.cri".containerd]\ndefault_runtime_name = "jumpjack"\n' >>containerd.toml
        printf '[plugins."io.containerd.grpc.v1.cri".registry]\nconfig_path = "%s/registries"\n' "$PWD" >>containerd.toml
        mkdir -p registries/_default; echo 'server = "http://localhost:5000"' >registries/_default/hosts.toml
        mkdir -p root/etc; tar -xf image/layer.tar -C root; cd root; echo served >index.html
        printf 'root:x:0:0::/:\nwww-data:x:33:33::/:\ndefault-user:x:1000:1000::/:\nnobody:x:65534:65534::/:\n' >etc/passwd
        printf 'root:x:0:\nwww-data:x:33:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n' >etc/group
        printf %s 'int main() { return printf("Effective uid: %d\n", geteuid()) < 0; }' | gcc -static -include stdio.h -include unistd.h -xc -o euid -
        printf '#!/bin/sh\nexec pidof "$@"\n' >bin/pgrep; chmod +x bin/pgrep
        printf '#!/bin/sh\nexec cat /proc/sysvipc/shm\n' >bin/ipcs; chmod +x bin/ipcs
        chmod 4755 euid; tar -cf ../layer.tar --owner=0 --group=0 ."#,
    );
}

/// BusyBox stands in for each of the suite's images.
fn config_of(name: &str) -> Value {
    let server = "echo httpd; httpd -h /; trap exit TERM; sleep 1d & wait # master process";
    let (user, command) = match name.rsplit('/').next().unwrap() {
        "nginx" | "httpd" => ("", server),
        "nonewprivs" => ("", "/euid"),
        "test-image-user-uid" => ("1002", ""),
        "test-image-user-uid-group" => ("1003:1003", ""),
        "test-image-user-username" => ("www-data", ""),
        "test-image-user-username-group" => ("www-data:www-data", ""),
        "test-image-predefined-group" => ("1000", ""),
        _ => ("", ""),
    };
    json!({"User": user, "Cmd": ["sh", "-c", command], "Env": ["PATH=/bin:/sbin:/usr/bin:/usr/sbin"], "Labels": {"name": name}})
}

/// A registry that has every name and tag.
fn serve_images(listener: &TcpListener, layer: &[u8]) {
    const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    let mut blobs = BTreeMap::new();
    let describe = |blobs: &mut BTreeMap<_, _>, kind: &str, bytes: Vec<u8>| {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(&bytes)));
        let descriptor = json!({"mediaType": kind, "digest": digest, "size": bytes.len()});
        blobs.insert(digest, bytes);
        descriptor
    };
    let layer = describe(
        &mut blobs,
        "application/vnd.oci.image.layer.v1.tar",
        layer.into(),
    );
    for mut client in listener.incoming().flatten() {
        let head: Vec<_> = BufReader::new(&client)
            .lines()
            .map_while(Result::ok)
            .take_while(|it| !it.is_empty())
            .collect();
        let path = head
            .first()
            .and_then(|it| it.split([' ', '?']).nth(1))
            .unwrap_or_default();
        let digest = match path.rsplit_once("/manifests/") {
            Some((name, tag)) if !tag.starts_with("sha256:") => {
                let root = json!({"type": "layers", "diff_ids": [layer["digest"]]});
                let config = json!({"architecture": "amd64", "os": "linux", "rootfs": root, "config": config_of(name)});
                let config = describe(
                    &mut blobs,
                    "application/vnd.oci.image.config.v1+json",
                    config.to_string().into(),
                );
                let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
                describe(&mut blobs, MANIFEST, manifest.to_string().into())["digest"]
                    .as_str()
                    .unwrap()
                    .to_owned()
            }
            _ => path.rsplit('/').next().unwrap().to_owned(),
        };
        let (status, body) = blobs
            .get(&digest)
            .map_or(("404 Not Found", &[][..]), |it| ("200 OK", it));
        let head = format!(
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Type: {MANIFEST}\r\nDocker-Content-Digest: {digest}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        let _ = client.write_all(&[head.as_bytes(), body].concat());
    }
}
