use serde_json::{Value, json};

use super::*;

/// As the CRI plugin writes one for a container of the pod `p`, whose sandbox has the pid 70.
fn sample() -> Value {
    json!({
        "ociVersion": "1.1.0",
        "root": {"path": "rootfs"},
        "process": {"args": ["sh"], "cwd": "/", "apparmorProfile": "cri-containerd.apparmor.d"},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev/shm", "type": "bind", "source": "/run/cri/sandboxes/p/shm", "options": ["rbind"]},
            {"destination": "/a", "type": "bind", "source": "/srv/a", "options": ["rbind", "rslave", "ro"]},
            {"destination": "/b", "type": "bind", "source": "/k/volumes/kubernetes.io~empty-dir/b", "options": ["rbind", "ro"]},
        ],
        "annotations": {"io.kubernetes.cri.sandbox-id": "p", "run.oci.handler": "krun"},
        "linux": {
            "cgroupsPath": "/kubepods/p/c",
            "namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "ipc", "path": "/proc/70/ns/ipc"}, {"type": "network", "path": "/proc/70/ns/net"}],
            "sysctl": {"net.ipv4.conf.eth0/1.forwarding": "1", "kernel.msgmax": "9"},
            "resources": {
                "devices": [{"allow": false, "access": "rwm"}],
                "memory": {"limit": 1 << 20, "swap": 1 << 20},
                "cpu": {"shares": 1024, "quota": -1, "cpus": "40"},
                "hugepageLimits": [{"pageSize": "2MB", "limit": 0}],
                "unified": {"memory.oom.group": "1", "memory.swap.max": "0"},
            },
        },
    })
}

fn parse(spec: &Value) -> Spec {
    from_json(spec.to_string().as_bytes()).unwrap()
}

#[test]
fn the_guest_gets_its_own_paths_and_nothing_of_the_hosts() {
    let (mut spec, mut sources) = (parse(&sample()), Vec::new());
    spec.check().unwrap();
    let share = |it: &Source| {
        sources.push((it.is_read_only, it.follows_mounts));
        Ok(format!("/pod/{}", sources.len()).into())
    };
    spec.translate_mounts("/bundle".as_ref(), share).unwrap();
    assert_eq!(sources, [(true, true), (false, false)]);
    let launch = spec.into_launch(3, |pid| (pid == 70).then_some(5)).unwrap();
    assert_eq!(
        launch.network_settings,
        [("ipv4/conf/eth0.1/forwarding".into(), "1".into())]
    );
    let guest: Value = serde_json::from_str(&launch.spec).unwrap();
    let mounts: Vec<_> = guest["mounts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["source"])
        .collect();
    assert_eq!(mounts, ["proc", "/dev/shm", "/pod/1", "/pod/2"]);
    assert_eq!(guest["mounts"][3]["options"], json!(["rbind", "ro"]));
    let limits = json!({"memory.max": "1048576", "cpu.max": "max 100000", "cpu.weight": "39", "memory.oom.group": "1"});
    let expected = json!({
        "cgroupsPath": "/pod/3",
        "namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "ipc", "path": "/proc/5/ns/ipc"}],
        "sysctl": {"kernel.msgmax": "9"},
        "resources": {"unified": limits},
    });
    assert_eq!(
        (&guest["linux"], &guest["annotations"]),
        (&expected, &Value::Null)
    );
}

#[test]
fn each_refusal_names_its_cause() {
    let namespaces = |kinds: &[&str]| kinds.iter().map(|it| json!({"type": it})).collect();
    let mount = |kind, option| json!([{"destination": "/a", "type": kind, "options": [option]}]);
    for (path, value, words) in [
        (
            &["linux", "namespaces"][..],
            namespaces(&["pid", "ipc", "mount"]),
            "hostNetwork",
        ),
        (
            &["linux", "namespaces"],
            namespaces(&["network", "ipc", "mount"]),
            "hostPID",
        ),
        (
            &["linux", "namespaces"],
            namespaces(&["network", "pid", "mount"]),
            "hostIPC",
        ),
        (
            &["linux", "namespaces"],
            namespaces(&["network", "pid", "ipc", "mount", "user"]),
            "hostUsers",
        ),
        (
            &["linux", "devices"],
            json!([{"path": "/dev/sda"}]),
            "/dev/sda",
        ),
        (
            &["linux", "seccomp", "listenerPath"],
            json!("/run/a"),
            "seccomp listener",
        ),
        (
            &["linux", "resources", "hugepageLimits"],
            json!([{"limit": 1}]),
            "huge pages",
        ),
        (
            &["linux", "resources", "unified"],
            json!({"memory.a/../../b": "1"}),
            "memory.a/",
        ),
        (
            &["hooks", "prestart"],
            json!([{"path": "/bin/sh"}]),
            "prestart hooks",
        ),
        (
            &["process", "apparmorProfile"],
            json!("strict"),
            "\"strict\"",
        ),
        (&["mounts"], mount("nfs", "rw"), "\"nfs\""),
        (&["mounts"], mount("bind", "rshared"), "Bidirectional"),
    ] {
        let mut spec = sample();
        *path.iter().fold(&mut spec, |it, name| &mut it[name]) = value;
        let error = parse(&spec).check().unwrap_err();
        assert!(
            error.to_string().contains(words) && error.way_out().is_some(),
            "{error}"
        );
    }
}

#[test]
fn a_sandbox_is_sized_for_its_pod_and_a_lone_container_for_itself() {
    let mut spec = sample();
    for (name, value) in [
        ("memory", "3145729"),
        ("cpu-quota", "150000"),
        ("cpu-period", "100000"),
    ] {
        spec["annotations"][format!("{CRI}sandbox-{name}")] = value.into();
    }
    let demand = |memory_mib, cpus| Demand {
        memory_mib,
        cpus,
        least_cpus: 1,
    };
    assert_eq!(parse(&spec).demand(), demand(Some(4), Some(2)));
    spec["annotations"] = json!({});
    assert_eq!(parse(&spec).demand(), demand(Some(1), None));
}
