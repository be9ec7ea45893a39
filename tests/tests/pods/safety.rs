//! The jail, the refusals, and what a guest's root can reach.

use jumpjack_tests::containerd::{Containerd, IMAGE, Node, RUN};
use jumpjack_tests::{Stage, kernel, status_field, with_emulated_host};

use crate::remove;

#[test]
fn the_monitor_is_jailed_and_the_host_holds_a_guest_to_its_mounts() {
    crate::with_node(Containerd::One, |_, node| {
        node.run("mkdir -p /run/data/below; mount -t tmpfs none /run/data/below; echo secret >/run/secret");
        let options =
            "--cap-add CAP_SYS_ADMIN --mount type=bind,src=/run/data,dst=/data,options=rbind:ro";
        node.run(&format!("{RUN} --detach --null-io {options} {IMAGE} c"));
        let pid = node.task("c").unwrap().0;
        assert!(status_field(pid, "Uid").starts_with("19"));
        assert_eq!(
            [status_field(pid, "CapEff"), status_field(pid, "Seccomp")],
            ["0000000000000000", "2"]
        );
        let cgroups = node.run(&format!(
            "cat /proc/{pid}/cgroup $(pgrep -x virtiofsd | sed 's|.*|/proc/&/cgroup|') | sort -u"
        ));
        assert_eq!(cgroups, "0::/default/c");
        assert_eq!(
            node.attempt(&format!("ls /proc/{pid}/root/run/secret")).0,
            2
        );

        let attempts = "mount -o remount,bind,rw /data; for file in /data/new /data/below/new; do touch $file || echo refused; done
            mknod /disk b 8 0 || echo refused";
        assert_eq!(node.exec("c", attempts), "refused\nrefused\nrefused");
        // A guest's kernel can ask for anything under virtiofsd's root.
        let attempts = "cd /proc/$(pgrep -nx virtiofsd)/root; ls | xargs; ln -s / 3 || echo refused; touch crun || echo refused";
        assert_eq!(node.run(attempts), "1 2 crun\nrefused\nrefused");
        remove(node, "c");
        node.await_nothing_left();
        node.run("mountpoint -q /run/data/below");
    });
}

#[test]
fn what_a_microvm_cannot_do_is_refused_by_name() {
    let set_up = |stage: &Stage| {
        Containerd::One.set_up(stage);
        // Without its build folder, a kernel allows only random bases.
        let vmlinux = kernel("microvm").with_file_name("vmlinux");
        stage.jumpjack(&[
            "kernel",
            "prepare",
            vmlinux.to_str().unwrap(),
            "--output",
            "plain",
        ]);
    };
    with_emulated_host(set_up, |stage| {
        let node = Node::start(stage, "default");
        stage.write("fixed.toml", "kernel = 'plain'\n");
        let bind = |source| format!("--mount type=bind,src={source},dst=/a,options=rbind");
        for (options, words) in [
            ("--net-host".into(), "the host's network"),
            (
                "--with-ns network:/proc/1/ns/net".into(),
                "the host's network",
            ),
            (
                "--with-ns pid:/proc/1/ns/pid".into(),
                "the namespace \"/proc/1/ns/pid\"",
            ),
            (
                "--device /dev/kvm".into(),
                "the host's devices, such as \"/dev/kvm\"",
            ),
            (bind("/dev/kvm"), "the host's devices"),
            (bind("/run/containerd/containerd.sock"), "sockets"),
            (bind("/proc"), "the host's /proc"),
            (
                "--annotation io.kubernetes.cri.sandbox-id=gone".into(),
                "the pod's microVM has ended",
            ),
            (
                "--runtime-config-path $PWD/fixed.toml".into(),
                "cannot randomize functions",
            ),
        ] {
            let (status, output, errors) =
                node.attempt(&format!("{RUN} --rm {options} {IMAGE} c echo ran"));
            assert!(
                status != 0 && output.is_empty() && errors.contains(words),
                "{options}: {errors}"
            );
        }
        node.await_nothing_left();
    });
}
