//! The seed and the layout are nowhere but in the guest.

use std::collections::{HashMap, HashSet};
use std::fs;

use jumpjack_tests::small::{on_stage, tiny};
use jumpjack_tests::{Guest, Stage, Vm, kernel, tiny_guest, with_kvm};

use crate::memory::ProcessMemory;

const SEED: &str = "8c41f0d29be7a3165d08c7e94a2fb6713e95d0ac68f12b47c3a9e5107bd46f82";
/// In the command line, which the monitor keeps: it shows that a search finds what is there.
const MARK: &str = "a-word-to-be-found";

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// Any 6 bytes of it, as they are or as text.
fn holds_seed(bytes: &[u8]) -> bool {
    let byte = |at| u8::from_str_radix(&SEED[at..at + 2], 16).unwrap();
    let raw: Vec<u8> = (0..64).step_by(2).map(byte).collect();
    let holds_some = |secret: &[u8], size| {
        let parts: HashSet<_> = secret.windows(size).collect();
        bytes.windows(size).any(|window| parts.contains(window))
    };
    holds_some(&raw, 6) || holds_some(SEED.as_bytes(), 12)
}

#[test]
fn a_seed_from_the_api_or_a_file_is_gone_from_memory_once_the_guest_runs() {
    on_stage(|stage| {
        let guest = || tiny(stage).arguments(MARK).boot("randomization_seed", SEED);
        let assert_gone = |pid| {
            let memory = ProcessMemory::of(pid).dump(0..0);
            assert!(holds(&memory, MARK.as_bytes()) && !holds_seed(&memory));
        };
        let mut monitor = guest().configure();
        assert!(holds_seed(&ProcessMemory::of(monitor.pid()).dump(0..0)));
        monitor.api.action("InstanceStart").done();
        tiny_guest::count(&mut monitor);
        // The answer to one request is sent before what it left is wiped.
        monitor.api.get("/").ok();
        assert_gone(monitor.pid());

        // Work that was done ahead, and then thrown away.
        let mut monitor = guest().configure();
        for size in [32, 48] {
            std::thread::sleep(std::time::Duration::from_millis(50));
            monitor
                .api
                .patch("/machine-config", serde_json::json!({"mem_size_mib": size}))
                .done();
        }
        monitor.api.action("InstanceStart").done();
        tiny_guest::count(&mut monitor);
        let has_swept = || monitor.threads().iter().all(|it| it.1 != "sweeper");
        jumpjack_tests::eventually("the other VMs are closed", || has_swept().then_some(()));
        monitor.api.get("/").ok();
        assert_gone(monitor.pid());

        stage.write("vm.json", guest().config.to_string());
        let monitor = jumpjack_tests::Monitor::start(stage, &["--config-file", "vm.json"]);
        monitor.api.get("/").ok();
        assert_gone(monitor.pid());
    });
}

/// The address of each function whose name is unique.
fn functions(map: &str) -> HashMap<&str, u64> {
    let symbol = |line| {
        let (address, name) = str::split_once(line, " T ")?;
        Some((name, u64::from_str_radix(address, 16).ok()?))
    };
    map.lines().filter_map(symbol).collect()
}

#[test]
fn no_output_and_none_of_the_monitors_own_memory_shows_a_layout() {
    let set_up = |stage: &Stage| {
        let prepared = kernel("microvm");
        stage.link("linked", prepared.with_file_name("System.map"));
        stage.link("kernel", prepared);
        stage.link("probe", env!("CARGO_BIN_EXE_probe"));
        stage.write(
            "placed",
            stage.jumpjack(&["kernel", "symbols", "kernel", "--seed", SEED]),
        );
    };
    with_kvm(set_up, |stage| {
        let guest = Guest::new(stage, "kernel")
            .machine("mem_size_mib", 128)
            .arguments(MARK);
        let guest = guest
            .boot("randomization_seed", SEED)
            .boot("expose_symbols", true);
        let mut vm = Vm::boot(guest.flags("--level Trace --show-log-origin --trace-file trace"));
        let hex = |script| u64::from_str_radix(&vm.shell.run(script), 16).unwrap();
        let base = hex("grep -m 1 ' _text$' /proc/kallsyms | cut -c 1-16");
        let physical = hex("grep 'Kernel code' /proc/iomem | cut -d - -f 1");
        let read = |name| fs::read_to_string(stage.path(name)).unwrap();
        let (linked, placed) = (read("linked"), read("placed"));
        let (linked, placed) = (functions(&linked), functions(&placed));
        assert_eq!(placed["_text"], base);
        let slide = base - linked["_text"];

        vm.api.pause();
        crate::snapshot(&vm.api, "Full", stage.local("").to_str().unwrap()).done();
        vm.api.action("FlushMetrics").done();
        let routes = [
            "/",
            "/version",
            "/vm/config",
            "/machine-config",
            "/randomization",
            "/mmds",
        ];
        let mut output = routes.map(|route| vm.api.get(route).text).concat();
        output += &vm
            .api
            .put(
                "/boot-source",
                serde_json::json!({"randomization_seed": SEED}),
            )
            .text;
        output += &fs::read_to_string(vm.monitor.socket_path("metrics")).unwrap();
        output += &[vm.monitor.outcome().log, read("trace")].concat();
        assert!(
            output.contains(MARK) && !holds_seed(output.as_bytes()),
            "{output}"
        );
        let numbers: HashSet<u64> = (output.split(|it: char| !it.is_ascii_hexdigit()))
            .flat_map(|word| [10, 16].map(|radix| u64::from_str_radix(word, radix)))
            .flatten()
            .collect();
        for secret in placed
            .values()
            .filter(|&&it| it >= base)
            .chain([&slide, &physical])
        {
            assert!(!numbers.contains(secret), "{secret:#x} is in {output}");
        }

        let memory = ProcessMemory::of(vm.monitor.pid());
        let ram = memory.guest_ram();
        let own = memory.dump(ram..ram + (128 << 20));
        assert!(holds(&own, MARK.as_bytes()) && !holds_seed(&own));
        let words = own
            .as_chunks()
            .0
            .iter()
            .map(|word| u32::from_le_bytes(*word).into());
        let words: HashSet<u64> = words.collect();
        assert!(!words.contains(&slide) && !words.contains(&(base & 0xffff_ffff)));
        // Any table of the order has each function's address, its offset, or how far it has moved.
        let is_told = |&(name, &address): &(&&str, &u64)| {
            let moved = address.wrapping_sub(linked[name]);
            let forms = [address, address - base, moved, moved.wrapping_sub(slide)];
            forms
                .iter()
                .any(|form| words.contains(&(form & 0xffff_ffff)))
        };
        let sample: Vec<_> = placed
            .iter()
            .filter(|it| it.0.starts_with("__x64_sys_"))
            .collect();
        let told = sample.iter().filter(|it| is_told(it)).count();
        assert!(
            sample.len() > 100 && told < sample.len() / 20,
            "{told} of {}",
            sample.len()
        );
    });
}
