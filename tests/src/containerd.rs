//! A node with the real containerd. It takes over the host that it runs on, which is an emulated one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::fixtures::{from_script, unpacked};
use crate::{Running, Stage, busybox_folder, programs, shell, wait_for};

/// The one image: BusyBox, which waits for SIGTERM unless it is told otherwise.
pub const IMAGE: &str = "localhost/busybox:1";
/// `ctr run`, as far as the image.
pub const RUN: &str = "ctr run --runtime io.containerd.jumpjack.v2";

/// Which containerd.
#[derive(Clone, Copy, PartialEq)]
pub enum Containerd {
    /// Debian 12's.
    One,
    /// That of Debian's unstable suite, with the libraries that it needs.
    Two,
}

impl Containerd {
    /// Puts its programs in `bin` on the stage, and the image beside that.
    pub fn set_up(self, stage: &Stage) {
        fs::create_dir(stage.path("bin")).expect("the stage is writable");
        for name in ["containerd", "ctr", "containerd-shim-runc-v2"] {
            let (link, program) = (format!("bin/{name}"), format!("usr/bin/{name}"));
            if self == Self::One {
                stage.link(&link, unpacked("containerd", &program));
                continue;
            }
            let [own, libc] = ["containerd", "libc6"]
                .map(|it| from_script(&format!("use_suite sid; unpacked_package {it}")));
            let libraries = libc.join("usr/lib/x86_64-linux-gnu");
            let (loader, program) = (libraries.join("ld-linux-x86-64.so.2"), own.join(program));
            let script = format!(
                "#!/bin/sh\nexec {loader:?} --library-path {libraries:?} {program:?} \"$@\"\n"
            );
            stage.write(&link, script);
            fs::set_permissions(stage.path(&link), PermissionsExt::from_mode(0o755))
                .expect("it is ours");
        }
        stage.link("bin/runc", unpacked("runc", "usr/sbin/runc"));
        stage.link(
            "cni",
            unpacked("containernetworking-plugins", "usr/lib/cni"),
        );
        stage.write(
            "containerd.toml",
            "version = 2\nroot = '/run/lib'\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n",
        );
        make_image(stage);
    }
}

fn make_image(stage: &Stage) {
    let script = format!(
        r#"mkdir image; tar -cf image/layer.tar --owner=0 --group=0 -C {:?} .; cd image
        printf '{{"architecture": "amd64", "os": "linux", "rootfs": {{"type": "layers", "diff_ids": ["sha256:%s"]}},
            "config": {{"Env": ["PATH=/bin:/sbin:/usr/bin:/usr/sbin"], "Cmd": ["sh", "-c", "trap exit TERM; top -b -d 86400 >/dev/null & wait"]}}}}' \
            $(sha256sum layer.tar | cut -c-64) >config.json
        echo '[{{"Config": "config.json", "RepoTags": ["{IMAGE}"], "Layers": ["layer.tar"]}}]' >manifest.json
        tar -cf ../image.tar *"#,
        busybox_folder()
    );
    shell(stage, &script);
}

/// A containerd that runs, and has the image.
pub struct Node<'a> {
    stage: &'a Stage,
    containerd: Option<Running<'a>>,
    namespace: &'static str,
}

impl<'a> Node<'a> {
    /// `ctr` will use `namespace`.
    pub fn start(stage: &'a Stage, namespace: &'static str) -> Self {
        shell(
            stage,
            "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup; mount --make-rshared /",
        );
        let mut node = Self {
            stage,
            containerd: None,
            namespace,
        };
        node.restart();
        node.run("ctr image import image.tar");
        node
    }

    /// Kills containerd, if it runs, and starts it.
    pub fn restart(&mut self) {
        self.containerd.take().inspect(|it| it.signal(Signal::KILL));
        let mut command = self.command("exec containerd --config containerd.toml");
        let mut containerd = Running::spawn(self.stage, "containerd.", &mut command);
        let outcome = containerd.until(|it| it.log.contains("successfully booted"));
        assert!(outcome.status.is_none(), "{outcome}");
        self.containerd = Some(containerd);
    }

    /// containerd's log, which has the shims' lines too.
    pub fn log(&self) -> String {
        let log = fs::read(self.stage.path("containerd.log")).expect("it has been started");
        String::from_utf8_lossy(&log).into()
    }

    /// A shell for `script`, which finds containerd's programs and ours.
    pub fn command(&self, script: &str) -> Command {
        let path = format!(
            "{}:{}:/usr/bin:/usr/sbin",
            self.stage.path("bin").display(),
            programs().folder.display()
        );
        let mut command = Command::new("sh");
        (command
            .args(["-ec", script])
            .current_dir(self.stage.folder()))
        .env("PATH", path)
        .env("CONTAINERD_NAMESPACE", self.namespace);
        command
    }

    /// The status of a script, its output and its standard error, without carriage returns.
    pub fn attempt(&self, script: &str) -> (i32, String, String) {
        let output = self.command(script).output().expect("the shell starts");
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes)
                .replace('\r', "")
                .trim()
                .to_owned()
        };
        (
            output.status.code().unwrap_or(-1),
            text(&output.stdout),
            text(&output.stderr),
        )
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let (status, output, errors) = self.attempt(script);
        assert_eq!(
            status,
            0,
            "{script}\n{output}\n{errors}\n-- containerd\n{}",
            self.log()
        );
        output
    }

    /// The output of a script that must succeed in a container that runs.
    #[track_caller]
    pub fn exec(&self, container: &str, script: &str) -> String {
        self.run(&format!(
            "ctr task exec --exec-id e$$ {container} sh -ec '{script}'"
        ))
    }

    /// A task's pid and its status.
    pub fn task(&self, id: &str) -> Option<(u32, String)> {
        self.run("ctr task list").lines().find_map(|line| {
            let mut words = line.strip_prefix(id)?.strip_prefix(' ')?.split_whitespace();
            Some((words.next()?.parse().ok()?, words.next()?.into()))
        })
    }

    /// Each process, mount, cgroup, socket and bundle of any pod, and each TAP in a named namespace.
    pub fn traces(&self) -> String {
        self.run(
            "grep -lsE '^(containerd-shim|jumpjack-(vmm|jailer)|virtiofsd)' /proc/[0-9]*/comm || true
            grep -h /run/containerd/io /proc/self/mountinfo || true
            find /sys/fs/cgroup -mindepth 2 -type d
            find /run/containerd -path '*/s/*' -print -o -path '*.v2.task/*/*' -prune -print
            ip -all netns exec sh -c 'ip -o link; tc qdisc' | grep -E 'jumpjack|ingress' || true",
        )
    }

    /// Waits until no pod has left a trace.
    #[track_caller]
    pub fn await_nothing_left(&self) {
        let is_clean = wait_for(|| self.traces().is_empty().then_some(()));
        assert!(is_clean.is_some(), "these are left:\n{}", self.traces());
    }
}
