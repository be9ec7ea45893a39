//! One container in a microVM, as `ctr` drives it.

use jumpjack_tests::containerd::{Containerd, IMAGE, RUN};
use jumpjack_tests::{Running, eventually};

use crate::{fingerprints, for_each_containerd, remove, with_node};

for_each_containerd!(
    a_container_has_its_streams_its_status_and_what_its_spec_says,
    a_running_container_takes_execs_signals_and_questions
);

fn a_container_has_its_streams_its_status_and_what_its_spec_says(containerd: Containerd) {
    with_node(containerd, |stage, node| {
        let script = "head -c 1000000 | md5sum; seq 100000; echo said >&2; exit 7";
        let (status, output, errors) = node.attempt(&format!(
            "head -c 1000000 /dev/zero | {RUN} --rm {IMAGE} streams sh -c '{script}'"
        ));
        let expected = node.run("head -c 1000000 /dev/zero | md5sum; seq 100000");
        assert_eq!((status, &*errors), (7, "said"), "{}", node.log());
        assert!(
            output == expected,
            "{} bytes of {}",
            output.len(),
            expected.len()
        );

        node.run(&format!(
            r#"ctr oci spec | python3 -c 'import json, sys
spec = json.load(sys.stdin)
spec["process"].update(user=dict(uid=7, gid=8, additionalGids=[9]), cwd="/tmp", env=["A=b c"], args=["/bin/sh", "-c", sys.argv[1]],
    rlimits=[dict(type="RLIMIT_NOFILE", soft=77, hard=88)], capabilities=dict(bounding=["CAP_KILL"]))
spec["root"] = dict(path="/run/root", readonly=True)
spec["hostname"] = "named"
spec["linux"]["cgroupsPath"] = "/default/spec"
spec["linux"]["resources"].update(memory=dict(limit=40 << 20), cpu=dict(quota=50000, period=100000), pids=dict(limit=11))
spec["linux"]["namespaces"].append(dict(type="cgroup"))
spec["linux"]["sysctl"] = {{"net.ipv4.ip_default_ttl": "33", "kernel.msgmax": "4444"}}
spec["linux"]["seccomp"] = dict(defaultAction="SCMP_ACT_ALLOW", syscalls=[dict(names=["sync"], action="SCMP_ACT_KILL")])
spec["mounts"].append(dict(destination="/sys/fs/cgroup", type="cgroup", source="cgroup", options=["ro"]))
json.dump(spec, sys.stdout)' '{}' >spec.json
            mkdir -p /run/root/run; tar -xf image/layer.tar -C /run/root"#,
            "id -u; id -G; pwd; echo $A $$; hostname; ulimit -n; grep CapBnd /proc/self/status; cd /sys/fs/cgroup; cat memory.max cpu.max pids.max
            cat /proc/sys/net/ipv4/ip_default_ttl /proc/sys/kernel/msgmax; /bin/sync; echo $?; touch /tmp/a || echo read-only; ls /sys/firmware | wc -l"
        ));
        assert_eq!(
            node.run(&format!("{RUN} --rm --config spec.json spec")),
            "7\n8 9\n/tmp\nb c 1\nnamed\n77\nCapBnd:\t0000000000000020\n41943040\n50000 100000\n11\n33\n4444\n159\nread-only\n0"
        );

        let script = r#"until [ \"\$(stty size)\" = \"31 97\" ]; do sleep 1; done; tty; read a; echo got \$a; exit 3"#;
        let command = format!(
            r#"exec script -qec "stty rows 31 cols 97; {RUN} --rm --tty {IMAGE} terminal sh -c '{script}'" /dev/null"#
        );
        let mut terminal = Running::spawn(stage, "terminal.", &mut node.command(&command));
        terminal.wait_for("/dev/pts/0");
        std::io::Write::write_all(terminal.child.stdin.as_mut().unwrap(), b"typed\r").unwrap();
        let outcome = terminal.wait();
        assert!(
            outcome.status == Some(3) && outcome.console.contains("got typed"),
            "{outcome}"
        );

        let (status, _, errors) = node.attempt(&format!("{RUN} --rm {IMAGE} missing /no/such"));
        assert!(
            status == 1 && errors.contains("/no/such") && errors.contains("not found"),
            "{errors}"
        );
        let mut layouts = fingerprints(node);
        layouts.sort();
        layouts.dedup();
        assert_eq!(layouts.len(), 4, "{layouts:?}");
        node.await_nothing_left();
    });
}

fn a_running_container_takes_execs_signals_and_questions(containerd: Containerd) {
    with_node(containerd, |stage, node| {
        let mut events = Running::spawn(stage, "events.", &mut node.command("exec ctr events"));
        let script = r#"trap "touch /40" 40; trap "exit 5" USR1; while :; do sleep 1 & wait; done"#;
        node.run(&format!(
            "{RUN} --detach --null-io --memory-limit 50000000 {IMAGE} c sh -c '{script}'"
        ));
        assert_eq!(node.exec("c", "echo kept >/file; cat /proc/1/comm"), "sh");
        let exec = "ctr task exec --exec-id e";
        assert_eq!(
            node.attempt(&format!(
                "{exec} --user 12 c sh -c 'id -u; cat /file; exit 9'"
            )),
            (9, "12\nkept".into(), "".into())
        );
        assert!(
            node.attempt(&format!("{exec} c /no/such"))
                .2
                .contains("/no/such")
        );
        node.run("ctr task kill --signal 40 c");
        node.exec("c", "until [ -e /40 ]; do sleep 1; done");

        assert_eq!(
            node.attempt(&format!(
                "{exec} c dd if=/dev/zero of=/dev/null bs=60M count=1"
            ))
            .0,
            137
        );
        events.wait_for("/tasks/oom");
        let metrics = node.run("ctr task metrics --format json c");
        let metrics: serde_json::Value = serde_json::from_str(&metrics).unwrap();
        assert_eq!(
            metrics["memory"]["usage_limit"],
            50_000_000 / 4096 * 4096,
            "{metrics}"
        );
        assert_eq!(metrics["memory_events"]["oom_kill"], 1, "{metrics}");
        assert!(metrics["cpu"]["usage_usec"].as_u64() > Some(0), "{metrics}");

        node.run("ctr task pause c; ctr task kill --signal USR1 c");
        assert_eq!(node.task("c").unwrap().1, "PAUSED");
        node.run("ctr task resume c");
        eventually("it stops", || {
            (node.task("c")?.1 == "STOPPED").then_some(())
        });

        remove(node, "c");
        events.wait_for("/tasks/delete");
        let events = events.outcome().console;
        let of_task = events
            .lines()
            .filter(|it| !it.contains(r#""id":"e"#) && !it.contains("/tasks/exec"));
        let topics: Vec<_> = of_task
            .filter_map(|it| it.split_once(" /tasks/")?.1.split(' ').next())
            .collect();
        assert_eq!(
            topics,
            [
                "create", "start", "oom", "paused", "resumed", "exit", "delete"
            ],
            "{events}"
        );
        assert!(events.contains(r#""exit_status":5"#), "{events}");
        node.await_nothing_left();
    });
}
