//! Pods as the CRI plugin makes them, without a kubelet.

use jumpjack_tests::containerd::{Containerd, IMAGE};
use jumpjack_tests::{eventually, status_field};

use crate::{
    fingerprints, for_each_containerd, make_network, remove, run_in, start_sandbox, with_node,
};

for_each_containerd!(a_pods_containers_share_a_microvm_its_volumes_and_the_network_of_cni);

fn a_pods_containers_share_a_microvm_its_volumes_and_the_network_of_cni(containerd: Containerd) {
    with_node(containerd, |_, node| {
        ["a", "b"].iter().for_each(|it| make_network(node, it));
        node.run("mkdir -p /run/volume /run/config/one /run/config/two /sys/fs/cgroup/a; cd /run/config
            echo 1 >one/key; echo 2 >two/key; ln -s one ..data; ln -s ..data/key key
            echo +memory >/sys/fs/cgroup/cgroup.subtree_control; echo 400M >/sys/fs/cgroup/a/memory.max");
        let size = format!(
            "--cgroup /a/sandbox --annotation io.kubernetes.cri.sandbox-memory={}",
            200 << 20
        );
        let (a, b) = (
            start_sandbox(node, "a", &size),
            start_sandbox(node, "b", ""),
        );
        assert!(node.log().contains("1 vCPUs and 264 MiB"), "{}", node.log());

        let volumes = "--mount type=bind,src=/run/volume,dst=/volume,options=rbind:rw --mount type=bind,src=/run/config,dst=/config,options=rbind:ro";
        let run = format!("{} {volumes}", run_in("a", a));
        node.run(&format!("{run} --rm {IMAGE} first sh -c 'echo hello >/volume/index.html; chown 5:6 /volume/index.html'"));
        assert_eq!(node.run("stat -c %u:%g /run/volume/index.html"), "5:6");
        node.run(&format!(
            "{run} --detach --null-io {IMAGE} server httpd -f -h /volume"
        ));
        let server = node.task("server").unwrap().0;
        node.run(&format!(
            "{run} --with-ns pid:/proc/{server}/ns/pid --detach --null-io {IMAGE} side"
        ));
        assert_eq!(
            node.exec("side", "cat /proc/1/comm /config/key; wget -qO- 127.0.0.1"),
            "httpd\n1\nhello"
        );
        node.exec(
            "server",
            "mkfifo /volume/fifo; (echo through >/volume/fifo) >/dev/null 2>&1 &",
        );
        assert_eq!(node.exec("side", "timeout 60 cat /volume/fifo"), "through");
        node.run("ln -s two /run/config/new; mv -T /run/config/new /run/config/..data");
        node.exec("side", "until grep -q 2 /config/key; do sleep 1; done");

        let settings = "busybox ip -o link show eth0 | grep -oE \"mtu [0-9]+|ether [^ ]+\"; busybox ip route; busybox ip -6 route | grep -v -e ^fe -e ff00";
        let on_host = node.run(&format!(
            "ip netns exec a sh -c '{}'",
            settings.replace("busybox", "./busybox")
        ));
        assert_eq!(node.exec("side", settings), on_host);
        let fetch = "wget -qO- 10.9.0.2; wget -qO- http://[fd00:9::2]";
        assert_eq!(
            node.run(&format!(
                "{} --rm {IMAGE} client sh -c '{fetch}'",
                run_in("b", b)
            )),
            "hello\nhello"
        );
        assert_eq!(node.run("./busybox wget -qO- 10.9.0.2"), "hello");

        // As containerd connects for `kubectl port-forward`.
        assert_eq!(
            node.run("ip netns exec a ./busybox wget -qO- 127.0.0.1"),
            "hello"
        );

        node.exec("b", "dd if=/dev/zero of=/dev/null bs=100M count=1");
        let kib = |field| {
            status_field(b, field)
                .trim_end_matches(" kB")
                .parse::<u64>()
                .unwrap()
        };
        eventually("the node gets memory back", || {
            (kib("VmRSS") + 20_000 < kib("VmHWM")).then_some(())
        });

        let layouts = fingerprints(node);
        assert!(
            layouts.len() == 2 && layouts[0] != layouts[1],
            "{layouts:?}"
        );
        ["side", "server"].iter().for_each(|it| remove(node, it));
        ["a", "b"].iter().for_each(|it| remove(node, it));
        node.await_nothing_left();
        assert_eq!(node.run("cat /run/volume/index.html"), "hello");
    });
}
