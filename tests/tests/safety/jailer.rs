//! The jailer, on the emulated host, where a test is root and may mount cgroups.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_tests::small::{furnish, halting};
use jumpjack_tests::{
    Api, Outcome, Running, Stage, eventually, names_in, output_of, programs, status_field,
    with_emulated_host,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

/// Jails go in `/run/j`.
fn as_root(body: impl FnOnce(&Stage)) {
    with_emulated_host(furnish, body);
}

fn shell(script: &str) -> String {
    output_of(Command::new("sh").args(["-ec", script]))
}

fn root_of(id: &str) -> PathBuf {
    format!("/run/j/jumpjack-vmm/{id}/root").into()
}

/// With a secret in its environment, and a folder of the host open as descriptor 9.
fn jailer<'a>(stage: &'a Stage, id: &str, flags: &str) -> Running<'a> {
    // It leads a session, as it does under `ssh -t`.
    let mut command = Command::new("setsid");
    command
        .args(["sh", "-c", "exec \"$@\" 9</etc", "sh"])
        .arg(&programs().jailer)
        .env("SECRET", "1");
    command.arg("--exec-file").arg(&programs().monitor);
    command.args([
        "--id",
        id,
        "--uid",
        "1234",
        "--gid",
        "5678",
        "--chroot-base-dir",
        "/run/j",
    ]);
    Running::spawn(stage, id, command.args(flags.split_whitespace()))
}

/// A monitor in its jail, with a guest that runs.
struct Jailed<'a> {
    api: Api,
    pid: u32,
    jailer: Running<'a>,
}

impl<'a> Jailed<'a> {
    fn start(stage: &'a Stage, id: &str, flags: &str) -> Self {
        let (mut jailer, root) = (jailer(stage, id, flags), root_of(id));
        let api = Api::at(root.join("run/firecracker.socket"));
        let pid = eventually("the monitor listens", || {
            let outcome = jailer.outcome();
            assert!(outcome.status.is_none_or(|status| status == 0), "{outcome}");
            UnixStream::connect(api.socket()).ok()?;
            fs::read_to_string(root.join("jumpjack-vmm.pid"))
                .ok()?
                .parse()
                .ok()
        });
        fs::copy(stage.path("kernel"), root.join("kernel")).unwrap();
        api.configure(&halting(stage).config);
        api.action("InstanceStart").done();
        Self { api, pid, jailer }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid)).unwrap()
    }

    fn link(&self, name: &str) -> PathBuf {
        fs::read_link(format!("/proc/{}/{name}", self.pid)).unwrap()
    }

    fn shares(&self, namespace: &str) -> bool {
        self.link(&format!("ns/{namespace}"))
            == fs::read_link(format!("/proc/self/ns/{namespace}")).unwrap()
    }

    fn limit(&self, name: &str) -> String {
        let limits = self.read("limits");
        let values = limits
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap();
        values
            .split_whitespace()
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[track_caller]
fn assert_refused(outcome: &Outcome, cause: &str) {
    let is_clear = outcome.log.starts_with("error: ") && outcome.log.contains("\nhelp: ");
    assert!(
        outcome.status == Some(1) && is_clear && outcome.log.contains(cause),
        "{cause}: {outcome}"
    );
}

#[test]
fn a_jailed_monitor_has_firecrackers_folders_and_nothing_of_the_host() {
    as_root(|stage| {
        let vm = Jailed::start(stage, "one", "");
        assert_eq!(vm.pid, vm.jailer.child.id());
        assert_refused(&jailer(stage, "one", "").wait(), "is running");
        assert_eq!(vm.api.get("/").ok()["id"], "one");
        let seen = names_in(format!("/proc/{}/root", vm.pid));
        assert_eq!(
            seen,
            ["dev", "jumpjack-vmm", "jumpjack-vmm.pid", "kernel", "run"]
        );
        for (name, mode) in [
            ("", 0o40_700),
            ("run", 0o40_700),
            ("dev/kvm", 0o20_600),
            ("dev/net/tun", 0o20_600),
            ("dev/urandom", 0o20_600),
        ] {
            let file = root_of("one").join(name).metadata().unwrap();
            assert_eq!(
                (file.mode(), file.uid(), file.gid()),
                (mode, 1234, 5678),
                "{name}"
            );
        }
        let none = "0".repeat(16);
        for (field, value) in [
            ("Uid", "1234\t1234\t1234\t1234"),
            ("Gid", "5678\t5678\t5678\t5678"),
            ("Groups", ""),
            ("CapPrm", &none),
            ("NoNewPrivs", "1"),
            ("Seccomp", "2"),
        ] {
            assert_eq!(status_field(vm.pid, field), value, "{field}");
        }
        assert_eq!(vm.read("environ"), "");
        assert_eq!(vm.read("mounts").lines().count(), 1);
        assert!(!["mnt", "ipc", "uts"].iter().any(|kind| vm.shares(kind)));
        assert_eq!(vm.limit("Max open files"), "2048 2048");
        assert!(!shell(&format!("ls -l /proc/{}/fd", vm.pid)).contains("/etc"));

        vm.api.pause();
        for outside in ["/tmp", "../../../../../tmp"] {
            assert!(
                crate::snapshot(&vm.api, "Full", outside)
                    .fault()
                    .contains("No such file")
            );
        }
        crate::snapshot(&vm.api, "Full", "/").done();
        assert!(root_of("one").join("state").exists());
    });
}

#[test]
fn namespaces_limits_a_daemon_and_the_monitors_own_flags() {
    as_root(|stage| {
        shell("ip netns add tenant");
        let flags = "--netns /run/netns/tenant --new-pid-ns --daemonize --resource-limit no-file=300 --resource-limit fsize=1000000 -- --log-path /log";
        let mut vm = Jailed::start(stage, "two", flags);
        assert_eq!(vm.jailer.until(|_| false).status, Some(0));
        assert_eq!(status_field(vm.pid, "NSpid"), format!("{}\t1", vm.pid));
        assert_eq!(status_field(vm.pid, "NSsid"), format!("{}\t1", vm.pid));
        assert_eq!(vm.link("fd/1"), Path::new("/dev/null"));
        assert_eq!(shell(&format!("ip netns identify {}", vm.pid)), "tenant\n");
        assert_eq!(
            [vm.limit("Max open files"), vm.limit("Max file size")],
            ["300 300", "1000000 1000000"]
        );
        // A pause signals the vCPUs, by the process id that the filter was given.
        vm.api.pause();
        vm.api.patch("/vm", json!({"state": "Resumed"})).done();

        // The first process of a namespace gets only the signals that it handles. Its main thread may be stuck.
        let main_thread = crate::tracee::Tracee::seize(vm.pid);
        kill_process(Pid::from_raw(vm.pid.cast_signed()).unwrap(), Signal::TERM).unwrap();
        eventually("it has ended", || {
            UnixStream::connect(vm.api.socket()).err()
        });
        drop(main_thread);
        assert!(
            fs::read_to_string(root_of("two").join("log"))
                .unwrap()
                .contains("[two:")
        );

        // In the jailer's session, it would get SIGHUP from a terminal when the jailer ends.
        let vm = Jailed::start(stage, "three", "--new-pid-ns");
        assert_eq!(status_field(vm.pid, "NSsid"), format!("{}\t1", vm.pid));

        let failed = jailer(stage, "four", "--log-format json --netns /absent").wait();
        let ending: serde_json::Value = serde_json::from_str(&failed.log).unwrap();
        assert!(
            ending["status"] == 1 && ending["error"]["kind"] == "not_found",
            "{failed}"
        );
    });
}

#[test]
fn cgroups_of_either_version_hold_the_monitor() {
    as_root(|stage| {
        assert_refused(
            &jailer(stage, "none", "--cgroup pids.max=9").wait(),
            "version 1",
        );
        shell(
            "mkdir /run/pids /run/cpu /run/unified; mount -t cgroup -o pids none /run/pids
             mount -t cgroup -o cpu none /run/cpu; mount -t cgroup2 none /run/unified; mkdir /run/unified/ready",
        );
        let cases: [(_, _, &[_], _); 3] = [
            (
                "a",
                "--cgroup pids.max=40 --cgroup cpu.shares=77",
                &[":pids:/jumpjack-vmm/a", ":cpu:/jumpjack-vmm/a"],
                ("/run/cpu/jumpjack-vmm/a/cpu.shares", "77"),
            ),
            (
                "b",
                "--cgroup-version 2 --parent-cgroup x/y --cgroup memory.max=256M --cgroup cpuset.cpus=0 --new-pid-ns",
                &["0::/x/y/b"],
                ("/run/unified/x/y/b/memory.max", "268435456"),
            ),
            (
                "c",
                "--cgroup-version 2 --parent-cgroup ready",
                &["0::/ready"],
                ("/run/unified/ready/cgroup.type", "domain"),
            ),
        ];
        for (id, flags, groups, (file, value)) in cases {
            let own = Jailed::start(stage, id, flags).read("cgroup");
            assert!(
                groups
                    .iter()
                    .all(|group| own.contains(&format!("{group}\n"))),
                "{own}"
            );
            assert_eq!(fs::read_to_string(file).unwrap().trim(), value);
        }
        assert_refused(
            &jailer(stage, "d", "--cgroup pids.max=many").wait(),
            "\"many\"",
        );
        assert_refused(
            &jailer(stage, "e", "--cgroup-version 2 --cgroup pids.max=9").wait(),
            "\"pids\"",
        );
    });
}

#[test]
fn links_that_an_earlier_tenant_left_lead_the_jailer_nowhere() {
    as_root(|stage| {
        shell("mkdir /run/host; echo precious >/run/host/file; chmod 750 /run/host /run/host/file");
        let host = || shell("ls -ldn --time-style=full-iso /run/host /run/host/*; cat /run/host/*");
        let before = host();
        for (id, name) in [("a", "dev"), ("b", "run"), ("c", "dev/net")] {
            let link = root_of(id).join(name);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink("/run/host", link).unwrap();
            assert_refused(&jailer(stage, id, "").wait(), "a link or a file");
        }
        fs::create_dir_all(root_of("d").join("dev")).unwrap();
        for name in ["jumpjack-vmm", "dev/kvm"] {
            symlink("/run/host/file", root_of("d").join(name)).unwrap();
        }
        fs::hard_link("/run/host/file", root_of("d").join("jumpjack-vmm.pid")).unwrap();
        drop(Jailed::start(stage, "d", ""));
        assert_eq!(host(), before);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn mistakes_are_named_before_anything_is_made() {
    as_root(|stage| {
        for (id, flags, cause) in [
            ("a_b", "", "\"a_b\""),
            ("x", "--id y", "twice"),
            ("x", "--deamonize", "--daemonize"),
            ("x", "--cgroup ../x.y=1", "\"../x.y=1\""),
            ("x", "--parent-cgroup ../up", "\"../up\""),
            ("x", "--resource-limit fsize=1M", "\"fsize=1M\""),
            ("x", "--netns /etc/passwd", "\"/etc/passwd\""),
        ] {
            assert_refused(&jailer(stage, id, flags).wait(), cause);
        }
        for (user, file, cause) in [
            (0, "/bin/sh", "dynamically"),
            (0, "/etc", "regular file"),
            (9, "busybox", "only root"),
        ] {
            let mut command = Command::new("setpriv");
            command
                .arg(format!("--euid={user}"))
                .arg(&programs().jailer);
            command.args([
                "--id",
                "x",
                "--uid",
                "1",
                "--gid",
                "1",
                "--chroot-base-dir",
                "/run/j",
                "--exec-file",
                file,
            ]);
            assert_refused(&Running::spawn(stage, "", &mut command).wait(), cause);
        }
        assert!(!Path::new("/run/j").exists());
    });
}
