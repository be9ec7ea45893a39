//! Guests whose functions are shuffled behave as those whose functions are not.

use std::collections::HashSet;

use goblin::elf::Elf;
use jumpjack_tests::{Guest, Outcome, Stage, for_each_linux, kernel, kernel_of, seed, with_kvm};
use serde_json::json;

for_each_linux!(
    stacks_faults_tracing_and_modules_are_as_in_an_unshuffled_guest;
    long: the_same_holds_on_two_vcpus, each_table_left_stale_fails_its_check
);

const BAD_POINTER: &str = "/probe bad-pointer\n";

const STACK: &str = r#"
sleep 1000 &
until grep -q nanosleep /proc/$!/wchan || [ $((tries += 1)) = 50 ]; do usleep 100000; done
echo wchan=$(cat /proc/$!/wchan)
sed 's/.* /stack=/' /proc/$!/stack
"#;

/// Probing a function's first instruction goes through ftrace, which searches `__mcount_loc`.
const TRACING: &str = r#"
mount -t tracefs tracefs /sys/kernel/tracing; cd /sys/kernel/tracing
for function in do_sys_openat2 vfs_read vfs_mkdir ksys_write; do
    echo "p:probe_$function $function" >>kprobe_events
done
echo 1 >events/kprobes/enable; mkdir /made; head /init >/dev/null; echo 0 >events/kprobes/enable
echo probed=$(grep -o 'probe_[a-z0-9_]*: ([a-z0-9_]*+0x[0-9a-f]*' trace | sort -u)
echo >trace; echo __x64_sys_mkdir vfs_mkdir >set_ftrace_filter && echo function >current_tracer
mkdir /traced; echo traced=$(grep -o '[a-z_]* <-[a-z0-9_]*' trace); echo nop >current_tracer
"#;

const THE_REST: &str = r#"
echo traceable=$(grep -v invalid_address available_filter_functions | sort | md5sum)

for on in 1 0; do
    echo >trace; echo $on >events/sched/sched_process_exec/enable; /probe 2>/dev/null
    echo static_key=$(grep -c filename=/probe trace)
done
insmod /dummy.ko numdummies=1 && ip link set dummy0 up && echo module=$(cat /sys/class/net/dummy0/type) && rmmod dummy
cat /proc/kallsyms >/dev/vda; sync
# These tell only that the host has kept a vCPU waiting.
late='hrtimer: interrupt took|sched: DL replenish lagged|clocksource: (Long readout interval|Watchdog .* timed out)'
dmesg -r | grep '^<[0-4]>' | grep -v -E "^<.>($late)" | sed 's/^/warning=/'
echo its=$(cat /sys/devices/system/cpu/vulnerabilities/indirect_target_selection)
echo tainted=$(cat /proc/sys/kernel/tainted)
drain; echo c >/proc/sysrq-trigger
"#;

fn debug_kernel(stage: &Stage, series: &str) {
    let prepared = kernel_of("debug", series);
    stage.link("dummy.ko", prepared.with_file_name("drivers/net/dummy.ko"));
    stage.link("probe", env!("CARGO_BIN_EXE_probe"));
    stage.link("kernel", prepared);
}

/// The frames of a panic's trace that the unwinder is sure of.
fn panic_trace(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome
        .console
        .lines()
        .skip_while(|line| !line.contains("sysrq triggered crash"));
    lines
        .filter(|line| line.contains("+0x") && !line.contains('?'))
        .map(str::trim)
        .collect()
}

/// A symbol's size is the gap to the next, which takes in the padding after it.
fn without_sizes<'a>(frames: &[&'a str]) -> Vec<&'a str> {
    frames
        .iter()
        .map(|frame| frame.split('/').next().unwrap())
        .collect()
}

fn exercise(stage: &Stage, vcpus: u8, mode: &str, byte: u8) -> (Outcome, String) {
    stage.blank_disk("symbols", 8);
    let guest = Guest::new(stage, "kernel")
        .machine("vcpu_count", vcpus)
        .drive("symbols", json!({}))
        .arguments("retbleed=stuff indirect_target_selection=force tsc=reliable");
    let guest = guest
        .boot("randomization", mode)
        .boot("randomization_seed", seed(byte))
        .boot("expose_symbols", true);
    let outcome = guest
        .script_with(
            &[BAD_POINTER, STACK, TRACING, THE_REST].concat(),
            &["probe", "dummy.ko"],
        )
        .run();
    let symbols = std::fs::read_to_string(stage.path("symbols"))
        .unwrap()
        .trim_end_matches('\0')
        .to_owned();
    (outcome, symbols)
}

fn function_order(symbols: &str) -> Vec<&str> {
    let names = symbols.lines().map(|line| &line[19..]);
    names.filter(|name| name.starts_with("vfs_")).collect()
}

fn stacks_faults_tracing_and_modules_are_as_in_an_unshuffled_guest(series: &str) {
    assert_as_unshuffled(series, 1);
}

/// Each change to the kernel's code waits for the other vCPU, which is slow on the emulated host.
fn the_same_holds_on_two_vcpus(series: &str) {
    assert_as_unshuffled(series, 2);
}

fn assert_as_unshuffled(series: &str, vcpus: u8) {
    const SEEDS: [u8; 2] = [1, 2];
    let set_up = |stage: &Stage| {
        debug_kernel(stage, series);
        for byte in SEEDS {
            stage.write(
                &format!("map{byte}"),
                stage.jumpjack(&["kernel", "symbols", "kernel", "--seed", &seed(byte)]),
            );
        }
    };
    with_kvm(set_up, |stage| {
        let (plain, plain_symbols) = exercise(stage, vcpus, "kaslr", 1);
        assert_eq!(plain.values("fault"), ["EFAULT"; 6], "{plain}");
        assert!(
            plain.values("stack").len() >= 4 && plain.value("wchan").contains("nanosleep"),
            "{plain}"
        );
        assert_eq!(
            plain.value("probed").matches("probe_").count(),
            4,
            "{plain}"
        );
        assert!(plain.value("traced").contains("_mkdirat"), "{plain}");
        assert_eq!(
            (plain.values("static_key").concat(), plain.value("module")),
            ("10".into(), "1"),
            "{plain}"
        );
        assert!(
            panic_trace(&plain)
                .iter()
                .any(|frame| frame.contains("write_sysrq_trigger")),
            "{plain}"
        );

        assert!(plain.value("its").starts_with("Mitigation"), "{plain}");

        let mut orders = HashSet::from([function_order(&plain_symbols).join(" ")]);
        for byte in SEEDS {
            let (shuffled, symbols) = exercise(stage, vcpus, "fgkaslr", byte);
            for name in [
                "fault",
                "wchan",
                "probed",
                "traced",
                "traceable",
                "static_key",
                "module",
                "warning",
                "tainted",
            ] {
                assert_eq!(
                    shuffled.values(name),
                    plain.values(name),
                    "{name} under seed {byte}"
                );
            }
            assert_eq!(
                without_sizes(&shuffled.values("stack")),
                without_sizes(&plain.values("stack"))
            );
            assert_eq!(
                without_sizes(&panic_trace(&shuffled)),
                without_sizes(&panic_trace(&plain))
            );
            assert!(
                orders.insert(function_order(&symbols).join(" ")),
                "seed {byte} gives an order seen before"
            );

            // The guest's own list ascends, and agrees with `kernel symbols` for every name.
            let map = std::fs::read_to_string(stage.path(&format!("map{byte}"))).unwrap();
            let known: HashSet<_> = map.lines().map(|line| (&line[..16], &line[19..])).collect();
            let listed: Vec<_> = symbols
                .lines()
                .filter(|line| !line.contains('['))
                .map(|line| (&line[..16], &line[19..]))
                .collect();
            assert!(listed.len() > 20_000 && listed.is_sorted_by_key(|(address, _)| address));
            assert_eq!(listed.iter().find(|symbol| !known.contains(symbol)), None);
        }
    });
}

#[test]
fn kallsyms_is_hidden_unless_it_is_asked_for_and_traces_keep_their_names() {
    with_kvm(
        |stage| stage.link("kernel", kernel("microvm")),
        |stage| {
            let script = format!("[ -e /proc/kallsyms ] || echo hidden=yes\n{STACK}");
            // A list of the user's own must not displace ours.
            let outcome = Guest::new(stage, "kernel")
                .arguments("initcall_blacklist=proc_locks_init")
                .script(&script)
                .finish();
            assert_eq!(outcome.value("hidden"), "yes");
            assert!(outcome.value("stack").contains("nanosleep"), "{outcome}");
        },
    );
}

/// Writes a shuffled kernel that boots as it is, and for each table a copy in which that table is as
/// it would be without its rebuild: slid, but in link order.
fn write_kernels_with_stale_tables(stage: &Stage, series: &str) {
    debug_kernel(stage, series);
    let [shuffled, plain] = ["fgkaslr", "kaslr"].map(|mode| {
        stage.jumpjack(&[
            "kernel",
            "symbols",
            "kernel",
            "--seed",
            &seed(1),
            "--randomization",
            mode,
            "--elf",
            mode,
        ]);
        std::fs::read(stage.path(mode)).unwrap()
    });
    let elf = Elf::parse(&plain).unwrap();
    let position = |name: &str| {
        let symbol = elf
            .syms
            .iter()
            .find(|symbol| &elf.strtab[symbol.st_name] == name)
            .unwrap();
        let section = &elf.section_headers[symbol.st_shndx];
        usize::try_from(symbol.st_value - section.sh_addr + section.sh_offset).unwrap()
    };
    let count = u32::from_le_bytes(
        *plain[position("kallsyms_num_syms")..]
            .first_chunk()
            .unwrap(),
    ) as usize;
    let tables = [
        (
            "exceptions",
            position("__start___ex_table")..position("__stop___ex_table"),
        ),
        (
            "orc",
            position("__start_orc_unwind_ip")..position("__stop_orc_unwind"),
        ),
        (
            "mcount",
            position("__start_mcount_loc")..position("__stop_mcount_loc"),
        ),
        (
            "kallsyms",
            position("kallsyms_names")..position("kallsyms_seqs_of_names") + 3 * count,
        ),
    ];
    for (name, bytes) in tables {
        let mut stale = shuffled.clone();
        stale[bytes.clone()].copy_from_slice(&plain[bytes]);
        stage.write(name, stale);
    }
}

/// Shows that the checks above can fail, and so that each rebuild is needed and tested.
fn each_table_left_stale_fails_its_check(series: &str) {
    let set_up = |stage: &Stage| write_kernels_with_stale_tables(stage, series);
    with_kvm(set_up, |stage| {
        let run = |kernel: &str, script: &str| {
            Guest::new(stage, kernel)
                .arguments("loglevel=0")
                .script_with(script, &["probe"])
                .run()
        };
        let whole = run("fgkaslr", &[BAD_POINTER, STACK, TRACING].concat()).finished();
        assert_eq!(
            (
                whole.values("fault").len(),
                whole.value("probed").matches("probe_").count()
            ),
            (6, 4)
        );

        let checks = [
            ("exceptions", BAD_POINTER, "fault"),
            ("orc", STACK, "stack"),
            // A kprobe would not show it, since that can do with a breakpoint.
            ("mcount", TRACING, "traced"),
            ("kallsyms", STACK, "stack"),
        ];
        for (table, script, result) in checks {
            assert!(!whole.values(result).is_empty());
            assert_ne!(
                run(table, script).values(result),
                whole.values(result),
                "a stale {table} table went unnoticed"
            );
        }
    });
}
