//! The system call filters.

use std::collections::HashMap;

use jumpjack_tests::small::{fully_equipped, halting, on_network, on_stage, tiny};
use jumpjack_tests::{Guest, Monitor, Running, Stage, Transport, status_field, tiny_guest};
use libc::c_long;
use serde_json::{Value, json};

use crate::tracee::Tracee;

const THREADS: [&str; 13] = [
    "jumpjack-vmm",
    "api",
    "vcpu",
    "console",
    "block root",
    "net",
    "vsock",
    "entropy",
    "balloon",
    "block ring",
    "pmem",
    "memory_hotplug",
    "spawner",
];
const KVM_CREATE_VM: u64 = 0xae01;
const KVM_IOEVENTFD: u64 = 0x4040_ae79;
const KVM_RUN: u64 = 0xae80;
const KVM_SET_USER_MEMORY_REGION: u64 = 0x4020_ae46;

/// Our own filters, and not those of whatever runs the tests.
pub fn filters_of(thread: u32) -> u32 {
    let count = |id| status_field(id, "Seccomp_filters").parse::<u32>().unwrap();
    count(thread) - count(std::process::id())
}

fn assert_all_confined(monitor: &Monitor) {
    let threads = monitor.threads();
    for name in THREADS {
        assert!(
            threads.iter().any(|it| it.1.contains(name)),
            "{name}: {threads:?}"
        );
    }
    for (id, name) in threads {
        // The first of its two hides clone3.
        assert_eq!(filters_of(id), 1 + u32::from(name == "spawner"), "{name}");
        assert_eq!(status_field(id, "NoNewPrivs"), "1", "{name}");
    }
}

#[test]
fn every_thread_of_a_booted_or_restored_guest_has_a_filter() {
    on_network(|stage| {
        let parent = fully_equipped(halting(stage).machine("vcpu_count", 4))
            .on(Transport::Pci)
            .launch();
        assert_all_confined(&parent);
        parent.api.pause();
        crate::snapshot(&parent.api, "Full", ".").done();
        drop(parent);

        let clone = Monitor::start(stage, &[]);
        let request = json!({"snapshot_path": "state", "mem_file_path": "memory", "vsock_override": {"uds_path": "other"}});
        clone.api.put("/snapshot/load", request).done();
        assert_all_confined(&clone);
    });
}

fn assert_fatal(
    stage: &Stage,
    transport: Transport,
    thread: &str,
    call: c_long,
    arguments: [u64; 4],
) {
    let _ = std::fs::remove_file(stage.path("vsock"));
    let monitor = fully_equipped(halting(stage)).on(transport).launch();
    assert_ends(monitor, thread, call, arguments);
}

/// Asserts that `monitor` ends if its thread makes this call.
pub fn assert_ends(monitor: Monitor, thread: &str, call: c_long, arguments: [u64; 4]) {
    Tracee::thread(&monitor, thread).hijack(call, arguments);
    let outcome = monitor.wait();
    let is_named = outcome.log.contains(&format!("system call {call}"));
    assert!(
        outcome.status == Some(148) && is_named,
        "{thread} {call}: {outcome}"
    );
}

#[test]
fn no_thread_can_run_a_program_reach_the_network_or_make_code() {
    let (executable, anonymous) = (7, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
    // Each would fail or do nothing, if it were let through.
    let calls = [
        (libc::SYS_execve, [0; 4]),
        (libc::SYS_socket, [libc::AF_INET as u64, 1, 0, 0]),
        (libc::SYS_mmap, [0, 4096, executable, anonymous]),
        (libc::SYS_mprotect, [0, 0, executable, 0]),
        // As a fork, with flags that contradict each other.
        (libc::SYS_clone, [libc::CLONE_SIGHAND as u64, 0, 0, 0]),
        (libc::SYS_io_uring_setup, [0; 4]),
        (libc::SYS_tgkill, [std::process::id().into(), 0, 0, 0]),
        (libc::SYS_ioctl, [u64::MAX, KVM_CREATE_VM, 0, 0]),
    ];
    on_network(|stage| {
        for thread in THREADS {
            for (call, arguments) in calls {
                assert_fatal(stage, Transport::Pci, thread, call, arguments);
            }
        }
    });
}

#[test]
fn a_thread_has_no_right_that_only_another_needs() {
    let ioctl = |request| (libc::SYS_ioctl, [u64::MAX, request, 0, 0]);
    let mut cases = vec![
        ("block root", ioctl(KVM_RUN)),
        (
            "block root",
            (libc::SYS_io_uring_enter, [u64::MAX, 0, 0, 0]),
        ),
        (
            "block ring",
            (libc::SYS_io_uring_register, [u64::MAX, 0, 0, 0]),
        ),
        // These are for a guest with PCI, or with shared RAM.
        ("jumpjack-vmm", ioctl(KVM_SET_USER_MEMORY_REGION)),
        ("jumpjack-vmm", ioctl(libc::TUNSETIFF)),
        ("vcpu", ioctl(KVM_IOEVENTFD)),
        (
            "balloon",
            (libc::SYS_madvise, [0, 0, libc::MADV_REMOVE as u64, 0]),
        ),
        ("jumpjack-vmm", ioctl(KVM_RUN)),
        ("vcpu", ioctl(KVM_SET_USER_MEMORY_REGION)),
        ("vcpu", ioctl(libc::TIOCSTI)),
        ("net", (libc::SYS_connect, [u64::MAX, 0, 0, 0])),
    ];
    let (others, spawner) = THREADS.split_at(THREADS.len() - 1);
    let (open, clone) = ((libc::SYS_openat, [0; 4]), (libc::SYS_clone3, [0; 4]));
    cases.extend(others[1..].iter().map(|&thread| (thread, open)));
    on_network(|stage| {
        for (thread, (call, arguments)) in cases {
            assert_fatal(stage, Transport::Mmio, thread, call, arguments);
        }
        for (thread, (call, arguments)) in others
            .iter()
            .map(|&it| (it, clone))
            .chain([(spawner[0], open)])
        {
            assert_fatal(stage, Transport::Pci, thread, call, arguments);
        }
    });
}

#[test]
fn a_forbidden_call_on_any_thread_is_named_in_the_log_file() {
    on_stage(|stage| {
        for thread in ["jumpjack-vmm", "vcpu"] {
            let monitor = halting(stage).flags("--log-path").flags(thread).launch();
            Tracee::thread(&monitor, thread).hijack(libc::SYS_execve, [0; 4]);
            assert_eq!(monitor.wait().status, Some(148));
            let log = std::fs::read_to_string(stage.path(thread)).unwrap();
            assert!(log.contains("system call 59"), "{thread}: {log}");
        }
    });
}

#[test]
fn no_seccomp_installs_none_and_says_so() {
    on_stage(|stage| {
        let monitor = halting(stage).flags("--no-seccomp").launch();
        assert!(monitor.threads().iter().all(|&(id, _)| filters_of(id) == 0));
        let own_end = [monitor.pid().into(), libc::SIGKILL as u64, 0, 0];
        Tracee::thread(&monitor, "vcpu").hijack(libc::SYS_kill, own_end);
        let outcome = monitor.wait();
        assert!(
            outcome.status.is_none() && outcome.log.contains("no seccomp filter"),
            "{outcome}"
        );
    });
}

type Programs = HashMap<String, Vec<u64>>;

fn compile(source: &Value) -> Programs {
    let source = source.to_string();
    let programs =
        seccompiler::compile_from_json(source.as_bytes(), seccompiler::TargetArch::x86_64);
    let pack = |it: &seccompiler::sock_filter| {
        u64::from(it.k) << 32
            | u64::from(u32::from(it.code) | u32::from_le_bytes([0, 0, it.jt, it.jf]))
    };
    let packed = |(name, program): (String, Vec<_>)| (name, program.iter().map(pack).collect());
    programs.unwrap().into_iter().map(packed).collect()
}

/// Three filters, as Firecracker's files have, which forbid one call.
fn forbidding(call: &str) -> Programs {
    let filter =
        json!({"default_action": "allow", "filter_action": "trap", "filter": [{"syscall": call}]});
    compile(&json!({"vmm": filter, "api": filter, "vcpu": filter}))
}

fn filtered<'a>(stage: &'a Stage, programs: &Programs) -> Guest<'a> {
    stage.write("filter", bitcode::serialize(programs).unwrap());
    tiny(stage).flags("--seccomp-filter filter")
}

#[test]
fn a_filter_of_ones_own_replaces_the_built_in_ones() {
    on_stage(|stage| {
        // The built-in filters allow this call.
        let (programs, call) = (forbidding("fdatasync"), libc::SYS_fdatasync);
        let mut monitor = filtered(stage, &programs).drive("disk", json!({})).launch();
        assert_eq!(tiny_guest::count(&mut monitor), "a1");
        // A device has the filter for "vmm".
        Tracee::thread(&monitor, "block").hijack(call, [0; 4]);
        assert_eq!(monitor.wait().status, Some(148));
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_shown_filters_compile_and_run_a_guest() {
    on_stage(|stage| {
        let shown = Running::start(stage, &["--show-seccomp"]).wait().console;
        let programs = compile(&serde_json::from_str(&shown).unwrap());
        let mut monitor = filtered(stage, &programs).launch();
        monitor.api.pause();
        monitor.api.resume();
        tiny_guest::press(&mut monitor, tiny_guest::REBOOT);
        assert_eq!(monitor.wait().status, Some(0));
    });
}

#[test]
fn the_guest_never_runs_unless_every_thread_has_its_filter() {
    on_stage(|stage| {
        // It prints at once, and then reboots.
        let code = b"\x66\xba\xf8\x03\xb0x\xee\xb0\xfe\xe6\x64\xf4";
        stage.write(
            "tiny",
            jumpjack_rando::sample::Sample::with_code(code).prepared(),
        );
        let run = |programs: &Programs| filtered(stage, programs).drive("disk", json!({})).run();
        assert_eq!(run(&forbidding("getppid")).console, "x");

        let invalid = vec![u64::MAX];
        let flaws = [
            ("vmm", Some(invalid.clone()), "cannot install"),
            ("vcpu", Some(invalid.clone()), "cannot install"),
            ("block", Some(invalid.clone()), "cannot install"),
            ("console", Some(invalid.clone()), "cannot install"),
            ("vcpu", Some(Vec::new()), "0 instructions"),
            ("vcpu", None, "no filter for"),
            ("vpcu", Some(invalid), "no kind of thread"),
        ];
        for (thread, program, cause) in flaws {
            let mut programs = forbidding("getppid");
            programs.remove(thread);
            programs.extend(program.map(|program| (thread.to_owned(), program)));
            let outcome = run(&programs);
            let is_explained = outcome.log.contains(cause) && outcome.log.contains(thread);
            assert!(
                outcome.status == Some(1) && outcome.console.is_empty() && is_explained,
                "{outcome}"
            );
        }
    });
}
