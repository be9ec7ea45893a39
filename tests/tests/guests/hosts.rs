//! What the monitor must do on a real server, as far as a small guest on any host can show it.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::small::{furnish, halting, tiny};
use jumpjack_tests::{
    Monitor, Running, eventually, names_in, output_of, programs, status_field, tiny_guest,
    with_emulated_host, with_kvm,
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

#[test]
fn the_tsc_of_a_guest_in_its_first_second_does_not_go_back_in_a_clone() {
    let watch_tsc: &[&[u8]] = &[
        b"\x31\xdb",                             // xor ebx, ebx
        b"\x0f\x31\x48\xc1\xe2\x20\x48\x09\xd0", // again: the TSC into rax
        b"\x48\x39\xd8\x72\x0d\x48\x89\xc3",     // cmp rax, rbx; jb back; mov rbx, rax
        b"\xe4\x64\xa8\x01\x74\xe9",             // to again, unless a key has come
        b"\xb0\xfe\xe6\x64",                     // reset
        b"\x0f\x0b",                             // back: a triple fault
    ];
    let kernel = Sample::with_code(&watch_tsc.concat()).prepared();
    with_kvm(
        |stage| stage.write("kernel", kernel),
        |stage| {
            let parent = halting(stage).launch();
            sleep(Duration::from_millis(500));
            parent.api.pause();
            let mut files = json!({"snapshot_path": stage.local("state"), "mem_file_path": stage.local("memory")});
            parent.api.put("/snapshot/create", files.clone()).done();
            let mut clone = Monitor::start(stage, &[]);
            files["resume_vm"] = true.into();
            clone.api.put("/snapshot/load", files).done();
            sleep(Duration::from_secs(1));
            assert_eq!(clone.outcome().status, None);
            clone.api.action("SendCtrlAltDel").done();
            assert_eq!(clone.wait().status, Some(0));
        },
    );
}

#[test]
fn a_pause_works_when_the_users_queue_of_signals_is_full() {
    with_kvm(furnish, |stage| {
        let monitor = halting(stage).machine("vcpu_count", 2).launch();
        let none = Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        let pid = Pid::from_child(&monitor.running.child);
        prlimit(Some(pid), Resource::Sigpending, none).unwrap();
        sleep(Duration::from_millis(200));
        monitor.api.pause();
        assert_eq!(monitor.api.get("/").ok()["state"], "Paused");
    });
}

#[test]
fn the_table_of_descriptors_is_grown_before_it_is_needed() {
    with_kvm(furnish, |stage| {
        let monitor = Monitor::start(stage, &[]);
        let size: u32 = status_field(monitor.pid(), "FDSize").parse().unwrap();
        assert!(size >= 1024 && monitor.descriptors() < 64, "{size}");
    });
}

/// The emulated processor is AMD's, wherever the test runs.
#[test]
fn on_amd_the_timers_thread_does_its_work_under_a_filter_and_ends() {
    with_emulated_host(furnish, |stage| {
        // The request is KVM_REINJECT_CONTROL.
        let script = "mount -t tracefs none /sys/kernel/tracing
            cd /sys/kernel/tracing/events/syscalls/sys_enter_ioctl
            echo 'cmd == 0xae71' >filter; echo 1 >enable";
        output_of(Command::new("sh").args(["-ec", script]));
        let mut monitor = tiny(stage).launch();
        let tasks = format!("/proc/{}/task", monitor.pid());
        let timer = || {
            names_in(&tasks).into_iter().find_map(|id| {
                let status = fs::read_to_string(format!("{tasks}/{id}/status")).ok()?;
                status.starts_with("Name:\ttimer\n").then_some(status)
            })
        };
        eventually("the thread has ended", || match timer() {
            Some(status) => {
                assert!(status.contains("Seccomp:\t2"), "{status}");
                None
            }
            None => Some(()),
        });
        let trace = fs::read_to_string("/sys/kernel/tracing/trace").unwrap();
        // Linux 7.3 writes the number with a prefix.
        let trace = trace.replace("cmd: 0x", "cmd: ");
        assert_eq!(trace.matches("cmd: ae71").count(), 1, "{trace}");
        assert_eq!(tiny_guest::count(&mut monitor), "a1");
    });
}

#[test]
fn a_limit_on_processes_ends_the_start_with_a_message_and_never_in_a_spin() {
    with_emulated_host(furnish, |stage| {
        let script = "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
            echo +pids >cgroup.subtree_control; mkdir few";
        output_of(Command::new("sh").args(["-ec", script]));
        stage.write(
            "reboot",
            Sample::with_code(b"\xb0\xfe\xe6\x64\xf4").prepared(),
        );
        let config = halting(stage).boot("kernel_image_path", "reboot").config;
        stage.write("config.json", config.to_string());
        let run = |limit: u32| {
            let script = format!(
                "echo {limit} >/sys/fs/cgroup/few/pids.max; echo $$ >/sys/fs/cgroup/few/cgroup.procs
                exec \"$0\" --no-api --config-file config.json"
            );
            let mut command = Command::new("sh");
            command.args(["-ec", &script]).arg(&programs().monitor);
            Running::spawn(stage, "", &mut command).wait()
        };
        let is_enough = |&limit: &u32| {
            let outcome = run(limit);
            assert!(
                outcome.status == Some(0) || outcome.log.contains("thread"),
                "{outcome}"
            );
            outcome.status == Some(0)
        };
        assert!((1..12).find(is_enough) > Some(1));
    });
}
