//! Each process of a pod dies in turn, and containerd too.

use jumpjack_tests::containerd::{Containerd, IMAGE, RUN};
use jumpjack_tests::{Running, eventually, status_field};

use crate::{
    fingerprints, for_each_containerd, make_network, remove, run_in, start_sandbox, with_node,
};

for_each_containerd!(
    a_pod_outlives_containerd,
    a_pod_fails_with_any_of_its_processes_and_leaves_nothing
);

fn a_pod_outlives_containerd(containerd: Containerd) {
    with_node(containerd, |stage, node| {
        make_network(node, "a");
        let pid = start_sandbox(node, "a", "");
        node.run(&format!(
            "{} --detach --null-io {IMAGE} c",
            run_in("a", pid)
        ));
        node.exec("c", "echo before >/dev/shm/file");
        node.restart();
        let mut events = Running::spawn(stage, "events.", &mut node.command("exec ctr events"));
        assert_eq!(node.task("a"), Some((pid, "RUNNING".into())));
        assert_eq!(node.exec("c", "cat /dev/shm/file"), "before");
        node.run("ctr task kill c");
        events.wait_for(r#"/tasks/exit {"container_id":"c","id":"c""#);
        ["c", "a"].iter().for_each(|it| remove(node, it));
        node.await_nothing_left();
    });
}

fn a_pod_fails_with_any_of_its_processes_and_leaves_nothing(containerd: Containerd) {
    with_node(containerd, |stage, node| {
        make_network(node, "a");
        for victim in ["shim", "monitor", "virtiofsd", "kernel"] {
            let monitor = start_sandbox(node, "a", "");
            let command = format!(
                "{} {IMAGE} c sh -c 'echo up; sleep 1d'",
                run_in("a", monitor)
            );
            let mut container = Running::spawn(stage, "", &mut node.command(&command));
            container.wait_for("up");
            match victim {
                "shim" => node.run(&format!("kill -9 {}", status_field(monitor, "PPid"))),
                "monitor" => node.run(&format!("kill -9 {monitor}")),
                "virtiofsd" => node.run(&format!("kill -9 $(grep -vx {monitor} /sys/fs/cgroup/default/a/cgroup.procs | sort -n | tail -1)")),
                _ => {
                    let privileged = format!("{} --cap-add CAP_SYS_ADMIN", run_in("a", monitor));
                    let crash = "mount -t proc none /tmp; echo 2 >/tmp/sys/vm/panic_on_oom; dd if=/dev/zero of=/dev/null bs=20M";
node.attempt(&format!("{privileged} --memory-limit 10000000 --rm {IMAGE} crash sh -c '{crash}'")).1
                }
            };
            let outcome = container.wait();
            assert!(
                outcome.status.is_some_and(|it| it != 0),
                "{victim}: {outcome}"
            );
            assert!(
                node.task("a").is_none_or(|it| it.1 == "STOPPED"),
                "{victim}"
            );
            node.run("for id in $(ctr task list -q); do ctr task delete $id || true; done");
            node.await_nothing_left();
            node.run("ctr container delete $(ctr container list -q)");
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_hundred_pods_in_turn_leak_nothing() {
    with_node(Containerd::One, |_, node| {
        make_network(node, "a");
        let run = format!(
            "{RUN} --rm --with-ns network:/run/netns/a {IMAGE} c ip -o -4 address show eth0"
        );
        // In KiB: what no cache explains, and what /run holds.
        let used = || -> u64 {
            let fields = "awk '/^(Shmem|SUnreclaim|PageTables|VmallocUsed):/ { sum += $2 } END { print sum }' /proc/meminfo";
            node.run(&format!("echo 3 >/proc/sys/vm/drop_caches; {fields}"))
                .parse()
                .unwrap()
        };
        let mut after_ten = 0;
        for count in 1..=100 {
            assert!(node.run(&run).contains("10.9.0.2/24"));
            if count == 10 {
                after_ten = used();
            }
        }
        node.await_nothing_left();
        assert!(
            used() < after_ten + 8192,
            "{} KiB after {after_ten}",
            used()
        );
        let layouts: std::collections::BTreeSet<_> = fingerprints(node).into_iter().collect();
        assert_eq!(layouts.len(), 100);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_guest_that_answers_nothing_cannot_keep_its_pod() {
    with_node(Containerd::One, |_, node| {
        make_network(node, "a");
        node.run(&format!("kill -STOP {}", start_sandbox(node, "a", "")));
        node.run("ctr task kill --signal KILL a");
        eventually("it is ended", || {
            (node.task("a")?.1 == "STOPPED").then_some(())
        });
        assert!(node.log().contains("after SIGKILL"), "{}", node.log());
        remove(node, "a");
        node.await_nothing_left();
    });
}
