//! Start-up time, against the targets.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use jumpjack_rando::prepare::unpack;
use jumpjack_rando::sample::Sample;
use jumpjack_rando::{BzImage, InputFile, Kernel};
use jumpjack_tests::{Stage, kernel, programs};
use serde_json::{Value, json};

use crate::bare_copy;
use crate::rounds::verdict;
use crate::stopwatch::{
    Case, FIRST_INSTRUCTIONS, MEMORY_MIB, Timing, marking, marking_file, size, time,
};

const KASLR_TARGET: f64 = 0.30;
const FGKASLR_TARGET: f64 = 0.50;
const TARGET_NS_FOR_A_SITE: f64 = 15.0;
const CROWD: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// A monitor with Firecracker's flags, as the baseline [default: a plain read into 4 KiB pages]
    #[arg(long, value_name = "MONITOR")]
    peer: Option<PathBuf>,
    /// Timed starts of each case
    #[arg(long, value_name = "N", default_value = "100")]
    runs: NonZeroUsize,
    /// Also time this kernel that is prepared for fgkaslr; may be repeated
    #[arg(long, value_name = "FILE")]
    kernel: Vec<PathBuf>,
}

struct Row {
    label: &'static str,
    case: Case,
    /// The most that it may take, as a share of the baseline.
    target: Option<f64>,
}

impl Row {
    fn new(label: &'static str, case: Case) -> Self {
        Self {
            label,
            case,
            target: None,
        }
    }
}

struct Bench<'a> {
    stage: &'a Stage,
    options: &'a Options,
    peer: Option<PathBuf>,
    all_met: bool,
}

/// Returns whether every target is met.
pub fn run(options: &Options) -> bool {
    Stage::here(|stage| {
        let peer = options
            .peer
            .as_ref()
            .map(|peer| peer.canonicalize().unwrap_or_else(|_| peer.clone()));
        let microvm = kernel("microvm");
        crate::prepare_debian(stage);
        stage.write("empty", Sample::with_code(&FIRST_INSTRUCTIONS).prepared());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        println!(
            "Process start to first guest instruction, native, in ms: median (quartiles) of {} runs, share of the baseline, CPU time",
            options.runs
        );
        println!(
            "1 vCPU, {MEMORY_MIB} MiB; the host has {cores} cores and huge pages set to {}",
            crate::huge_page_policy()
        );

        let mut bench = Bench {
            stage,
            options,
            peer,
            all_met: true,
        };
        bench.debian();
        bench.shuffled(&microvm, Some(FGKASLR_TARGET));
        options
            .kernel
            .iter()
            .for_each(|kernel| bench.shuffled(kernel, None));
        bench.all_met
    })
}

impl Bench<'_> {
    fn debian(&mut self) {
        // The payload is the plain vmlinux, and after its section headers the table.
        let file = InputFile::open(self.stage.path("vmlinuz")).expect("Debian's kernel opens");
        let packed = BzImage::read(&file).expect("it is a bzImage").payload();
        let mut vmlinux =
            unpack(&read(file.path())[size(packed.start)..size(packed.end)]).expect("it unpacks");
        let header = Elf::parse_header(&vmlinux).expect("it is an ELF file");
        self.stage.write(
            "relocs",
            vmlinux.split_off(size(header.e_shoff) + usize::from(header.e_shnum) * 64),
        );
        self.stage.write("vmlinux", marking(vmlinux));
        self.stage
            .write("prepared", marking_file(&self.stage.path("debian")));

        let prepared = || {
            self.ours(
                "kaslr",
                json!({"kernel_image_path": "prepared", "randomization": "kaslr"}),
            )
        };
        let plain = self.ours("relocs", json!({"kernel_image_path": "vmlinux", "relocs_path": "relocs", "randomization": "kaslr"}));
        println!("\nDebian's cloud kernel 6.12");
        let target = Some(KASLR_TARGET);
        let rows = vec![
            self.baseline("vmlinux"),
            Row {
                target,
                ..Row::new("kaslr, prepared", prepared())
            },
            Row {
                target,
                ..Row::new("kaslr, relocs_path", plain)
            },
            Row::new(
                "kaslr, prepared, one core",
                Case {
                    one_core: true,
                    ..prepared()
                },
            ),
            Row::new(
                "kaslr, prepared, no huge pages",
                Case {
                    huge_pages: false,
                    ..prepared()
                },
            ),
        ];
        let crowded = prepared();
        self.report_with_floor(rows, "vmlinux");
        self.crowd("vmlinux", crowded);
    }

    fn shuffled(&mut self, path: &Path, target: Option<f64>) {
        self.stage.write("shuffleable", marking_file(path));
        let sites = Kernel::open(path)
            .unwrap_or_else(|error| panic!("{error}"))
            .shuffled_sites();
        let case = |mode, one_core| Case {
            one_core,
            ..self.ours(
                mode,
                json!({"kernel_image_path": "shuffleable", "randomization": mode}),
            )
        };
        println!(
            "\n{}, {sites} sites",
            path.file_name().unwrap_or_default().display()
        );
        let rows = vec![
            self.baseline("shuffleable"),
            Row::new("kaslr", case("kaslr", false)),
            Row {
                target,
                ..Row::new("fgkaslr", case("fgkaslr", false))
            },
            Row::new("kaslr, one core", case("kaslr", true)),
            Row::new("fgkaslr, one core", case("fgkaslr", true)),
        ];
        let crowded = case("fgkaslr", false);
        let timings = self.report_with_floor(rows, "shuffleable");
        let cost = |kaslr: usize| {
            (timings[kaslr + 1].wall.median - timings[kaslr].wall.median) * 1e6 / sites as f64
        };
        let verdict = self.judge(cost(1), Some(TARGET_NS_FOR_A_SITE));
        println!(
            "  the shuffle costs {:.1} ns for each site{verdict}; on one core, {:.1} ns",
            cost(1),
            cost(3)
        );
        self.crowd("shuffleable", crowded);
    }

    fn crowd(&mut self, kernel: &str, ours: Case) {
        println!("  {CROWD} at once, until the last has started:");
        let mut rows = [self.baseline(kernel), Row::new("randomized", ours)];
        rows.iter_mut().for_each(|row| row.case.at_once = CROWD);
        self.report(&rows, self.options.runs.get().div_ceil(10));
    }

    fn report_with_floor(&mut self, mut rows: Vec<Row>, kernel: &str) -> Vec<Timing> {
        self.stage
            .write("plan", bare_copy::plan(&read(&self.stage.path(kernel))));
        let empty = self.ours("empty", json!({"kernel_image_path": "empty"}));
        rows.extend([
            Row::new(
                "floor: a bare copy, no VM",
                this_program(&["bare-copy", kernel, "plan"]),
            ),
            Row::new("floor: an empty VM", empty),
        ]);
        self.report(&rows, self.options.runs.get())
    }

    fn monitor(&self, program: &Path, name: &str, mut source: Value) -> Case {
        source["boot_args"] = "reboot=k panic=1".into();
        let config = json!({"boot-source": source, "drives": [], "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB}});
        let file = format!("{name}.json");
        self.stage.write(&file, config.to_string());
        Case::new(program, &["--no-api", "--config-file", &file])
    }

    fn ours(&self, name: &str, source: Value) -> Case {
        let mut case = self.monitor(&programs().monitor, name, source);
        // With all the confinement that it has: seccomp is on by default.
        case.arguments.extend(["--allow-path", "."].map(Into::into));
        case
    }

    fn baseline(&self, kernel: &str) -> Row {
        match &self.peer {
            Some(peer) => Row::new(
                "the peer, not randomized",
                self.monitor(peer, "peer", json!({"kernel_image_path": kernel})),
            ),
            None => Row::new(
                "a plain read into 4 KiB pages",
                Case {
                    huge_pages: false,
                    ..this_program(&["plain-read", kernel])
                },
            ),
        }
    }

    /// Times and prints `rows`, of which the first is the baseline.
    fn report(&mut self, rows: &[Row], runs: usize) -> Vec<Timing> {
        let timings = time(
            &rows.iter().map(|row| &row.case).collect::<Vec<_>>(),
            runs,
            self.stage.folder(),
        );
        for (row, timing) in rows.iter().zip(&timings) {
            let ratio = timing.wall.median / timings[0].wall.median;
            let verdict = self.judge(ratio, row.target);
            let (label, wall, cpu) = (row.label, &timing.wall, timing.cpu.median);
            println!("  {label:<32}{wall:.1}\t{ratio:.2}\t{cpu:>5.1}{verdict}");
        }
        timings
    }

    fn judge(&mut self, value: f64, target: Option<f64>) -> String {
        let Some(target) = target else {
            return String::new();
        };
        self.all_met &= value <= target;
        verdict(target, value <= target)
    }
}

fn this_program(arguments: &[&str]) -> Case {
    Case::new(
        &std::env::current_exe().expect("this program has a path"),
        arguments,
    )
}

fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}
