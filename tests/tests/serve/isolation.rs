//! What a function can reach, and what its monitor can. These run on the emulated host, as root.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use jumpjack_tests::{
    Running, Server, Stage, names_in, programs, status_field, with_emulated_host,
};
use rustix::process::Signal;
use serde_json::json;

use crate::{function_error, go_function, last_monitor, shell, success, text};

/// What the function gets from an action, or its error.
fn attempt(server: &Server, action: &str, on: &str) -> Result<String, String> {
    let answer = server
        .client()
        .invoke("go", &json!({"Do": action, "On": on}));
    match answer.header("X-Amz-Function-Error") {
        None => Ok(text(&success(answer)["Text"]).into()),
        Some(_) => Err(function_error(answer)),
    }
}

#[test]
fn a_function_is_an_ordinary_user_with_only_tmp_to_write_no_network_and_no_view_of_the_layout() {
    with_emulated_host(go_function, |stage| {
        for mode in ["fgkaslr", "kaslr"] {
            let flags = format!(
                "--kernel kernel --function go=go --env A=b=c --concurrency 1 --randomization {mode}"
            );
            let mut server = Server::spawn(
                stage,
                Server::command(stage, &flags).env("OF_THE_HOST", "1"),
            );
            assert_eq!(server.events("sandbox_ready")[0]["randomization"], mode);
            let read = |path| attempt(&server, "read", path).unwrap();
            let status = read("/proc/self/status");
            for line in [
                "Uid:\t993\t993\t993\t993",
                "Gid:\t990\t990",
                "Groups:\t \n",
                "CapEff:\t0000000000000000",
                "NoNewPrivs:\t1",
            ] {
                assert!(status.contains(line), "{line}: {status}");
            }
            let environment = read("/proc/self/environ");
            let is_set = |variable| environment.split('\0').any(|it| it == variable);
            assert!(
                ["A=b=c", "FROM_IMAGE=1", "AWS_LAMBDA_FUNCTION_NAME=go"]
                    .into_iter()
                    .all(is_set)
                    && !is_set("OF_THE_HOST=1")
            );
            assert_eq!(
                [
                    read("data"),
                    read("/etc/data"),
                    read("/proc/sys/user/max_user_namespaces")
                ],
                ["kept\n", "kept\n", "0\n"]
            );
            assert!(
                read("/proc/iomem")
                    .lines()
                    .all(|line| line.trim().starts_with("00000000-00000000"))
            );
            assert!(!read("/proc/net/dev").contains("eth0"));
            attempt(&server, "write", "/tmp/new").unwrap();
            attempt(&server, "write", "/dev/stdout").unwrap();
            for (action, on, cause) in [
                ("read", "/app/removed", "no such file"),
                ("write", "/new", "read-only"),
                ("write", "/app/new", "read-only"),
                (
                    "read",
                    "/proc/kallsyms",
                    if mode == "kaslr" {
                        "denied"
                    } else {
                        "no such file"
                    },
                ),
                ("read", "/dev/kmsg", "not permitted"),
                ("dmesg", "", "not permitted"),
                ("read", "/proc/1/environ", "denied"),
                ("read", "/proc/self/stack", "denied"),
                ("read", "/dev/vda", "denied"),
            ] {
                let error = attempt(&server, action, on).unwrap_err();
                assert!(error.contains(cause), "{action} {on}: {error}");
            }
        }
    });
}

#[test]
fn each_monitor_has_a_jail_and_a_user_of_its_own_and_a_cgroup_only_if_it_has_limits() {
    with_emulated_host(go_function, |stage| {
        shell(
            stage,
            "mount -t cgroup2 none /sys/fs/cgroup; install -m 600 kernel /run/private",
        );
        let config = "kernel = '/run/private'\ndefaults.image = 'go'\nfunctions.free = {}\nfunctions.go.cgroup = { 'memory.max' = '300M', 'pids.max' = 40 }";
        stage.write("serve.toml", config);
        let groups = || shell(stage, "find /sys/fs/cgroup -mindepth 1 -type d");
        let mut server = Server::start(stage, "--config serve.toml --jailer required");
        assert_eq!(server.metric("jumpjack_jailed"), 1.0);
        let ready = server.events("sandbox_ready");
        let users = ready.iter().map(|sandbox| {
            let pid = sandbox["pid"].as_u64().unwrap().try_into().unwrap();
            let group = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
            let limit =
                fs::read_to_string(format!("/sys/fs/cgroup{}/memory.max", group[3..].trim()));
            assert_eq!(
                limit.ok(),
                (sandbox["function"] == "go").then(|| format!("{}\n", 300 << 20))
            );
            assert!(!names_in(format!("/proc/{pid}/root")).contains(&"etc".into()));
            assert_ne!(
                fs::read_link(format!("/proc/{pid}/ns/net")).ok(),
                fs::read_link("/proc/self/ns/net").ok()
            );
            let disk = fs::File::options()
                .write(true)
                .open(format!("/proc/{pid}/root/root"));
            assert_eq!(
                disk.unwrap_err().kind(),
                std::io::ErrorKind::ReadOnlyFilesystem
            );
            assert_eq!(status_field(pid, "Seccomp"), "2");
            status_field(pid, "Uid")
        });
        let users: Vec<_> = users.collect();
        assert!(
            users[0] != users[1] && users.iter().all(|it| it.starts_with("19000000")),
            "{users:?}"
        );

        attempt(&server, "exit", "").unwrap_err();
        server.await_events("sandbox_ended", 1);
        server.await_events("sandbox_ready", 3);
        assert_eq!(groups().lines().count(), 2);
        server.signal(Signal::KILL);
        jumpjack_tests::eventually("they have ended", || {
            shell(stage, "cat /sys/fs/cgroup/*/*/cgroup.procs")
                .is_empty()
                .then_some(())
        });
        let _server = Server::start(stage, "--kernel kernel --function go=go");
        assert_eq!(groups(), "");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn without_root_the_server_says_that_it_has_no_jail_and_refuses_what_needs_one() {
    with_emulated_host(go_function, |stage| {
        let (launcher, monitor) = (programs().launcher.display(), programs().monitor.display());
        shell(
            stage,
            &format!(
                "mkdir /run/user; cp -RL {launcher} {monitor} kernel go /run/user; chown -R 1000 /run/user"
            ),
        );
        fs::write("/run/user/limited.toml", "defaults.cgroup.'pids.max' = 40").unwrap();
        let home = &Stage::at("/run/user");
        let command = |flags: &str| {
            let mut command = Command::new("/run/user/jumpjack");
            command
                .args("serve --listen 0 --kernel kernel --function go=go".split(' '))
                .args(flags.split_whitespace());
            command
                .uid(1000)
                .gid(1000)
                .env("XDG_CACHE_HOME", "/run/user/cache")
                .env("XDG_RUNTIME_DIR", "/run/user/runtime");
            command
        };
        for flags in ["--jailer required", "--config limited.toml"] {
            let outcome = Running::spawn(home, "", &mut command(flags)).wait();
            assert!(
                outcome.status == Some(1) && outcome.log.contains("only root can make a jail"),
                "{outcome}"
            );
        }
        let mut server = Server::spawn(home, &mut command(""));
        let warning = &server.events("not_jailed")[0];
        assert!(
            warning["level"] == "warning" && warning["landlock"] == true,
            "{warning}"
        );
        assert_eq!(server.metric("jumpjack_jailed"), 0.0);
        let monitor = last_monitor(&mut server);
        assert!(
            fs::read_to_string(format!("/proc/{monitor}/cmdline"))
                .unwrap()
                .contains("--allow-path")
        );
        assert!(
            fs::read_link(format!("/proc/{monitor}/cwd"))
                .unwrap()
                .starts_with("/run/user/runtime")
        );
        attempt(&server, "folder", "")
            .map(|folder| assert_eq!(folder, "/app"))
            .unwrap();
    });
}

#[test]
fn a_function_with_taps_reaches_the_host_from_each_sandbox() {
    with_emulated_host(go_function, |stage| {
        shell(
            stage,
            "for n in 1 2; do ip tuntap add tap$n mode tap; ip address add 192.168.7$n.1/30 dev tap$n; ip link set tap$n up; done",
        );
        let listener = TcpListener::bind("192.168.71.1:80").unwrap();
        std::thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                write!(caller, "{}", caller.peer_addr().unwrap().ip()).unwrap();
            }
        });
        stage.write("serve.toml", "[functions.go]\nimage = 'go'\nnetwork = { taps = ['tap1', 'tap2'], dns = ['192.168.71.1'] }");
        let server = Server::start(
            stage,
            "--kernel kernel --config serve.toml --concurrency 1 --max-calls 1",
        );
        let mut callers = [(); 3].map(|()| attempt(&server, "dial", "192.168.71.1:80").unwrap());
        callers[..2].sort();
        assert_eq!(callers[..2], ["192.168.71.2", "192.168.72.2"]);
        assert_eq!(
            attempt(&server, "read", "/etc/resolv.conf").unwrap(),
            "nameserver 192.168.71.1\n"
        );
        assert!(
            attempt(&server, "write", "/etc/new")
                .unwrap_err()
                .contains("read-only")
        );
    });
}
