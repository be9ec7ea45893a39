//! Start-up time, against the targets.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use jumpjack_rando::prepare::unpack;
use jumpjack_rando::{BzImage, InputFile, Kernel};
use jumpjack_tests::{Stage, kernel, programs};
use serde_json::{Value, json};

use crate::rounds::{Spread, verdict};
use crate::stopwatch::{Case, MEMORY_MIB, marking, size, time};

const KASLR_TARGET: f64 = 0.30;
const FGKASLR_TARGET: f64 = 0.50;
const TARGET_NS_FOR_A_SITE: f64 = 15.0;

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
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        println!(
            "Process start to first guest instruction, native, in ms: median (quartiles) of {} runs",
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
            .write("prepared", marking(read(&self.stage.path("debian"))));

        let prepared = || {
            self.ours(
                "kaslr",
                json!({"kernel_image_path": "prepared", "randomization": "kaslr"}),
            )
        };
        let plain = self.ours("relocs", json!({"kernel_image_path": "vmlinux", "relocs_path": "relocs", "randomization": "kaslr"}));
        println!("\nDebian's cloud kernel 6.12");
        self.report(&[
            self.baseline("vmlinux"),
            Row {
                label: "kaslr, prepared",
                case: prepared(),
                target: Some(KASLR_TARGET),
            },
            Row {
                label: "kaslr, relocs_path",
                case: plain,
                target: Some(KASLR_TARGET),
            },
            Row {
                label: "kaslr, prepared, one core",
                case: Case {
                    one_core: true,
                    ..prepared()
                },
                target: None,
            },
            Row {
                label: "kaslr, prepared, no huge pages",
                case: Case {
                    huge_pages: false,
                    ..prepared()
                },
                target: None,
            },
        ]);
    }

    fn shuffled(&mut self, path: &Path, target: Option<f64>) {
        self.stage.write("shuffleable", marking(read(path)));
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
        let rows = [
            self.baseline("shuffleable"),
            Row {
                label: "kaslr",
                case: case("kaslr", false),
                target: None,
            },
            Row {
                label: "fgkaslr",
                case: case("fgkaslr", false),
                target,
            },
            Row {
                label: "kaslr, one core",
                case: case("kaslr", true),
                target: None,
            },
            Row {
                label: "fgkaslr, one core",
                case: case("fgkaslr", true),
                target: None,
            },
        ];
        let timings = self.report(&rows);
        let cost =
            |kaslr: usize| (timings[kaslr + 1].median - timings[kaslr].median) * 1e6 / sites as f64;
        let verdict = self.judge(cost(1), Some(TARGET_NS_FOR_A_SITE));
        println!(
            "  the shuffle costs {:.1} ns for each site{verdict}; on one core, {:.1} ns",
            cost(1),
            cost(3)
        );
    }

    fn monitor(&self, program: &Path, name: &str, mut source: Value) -> Case {
        source["boot_args"] = "reboot=k panic=1".into();
        let config = json!({"boot-source": source, "drives": [], "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB}});
        let file = format!("{name}.json");
        self.stage.write(&file, config.to_string());
        Case {
            program: program.into(),
            arguments: ["--no-api", "--config-file", &file].map(Into::into).into(),
            huge_pages: true,
            one_core: false,
        }
    }

    fn ours(&self, name: &str, source: Value) -> Case {
        self.monitor(&programs().monitor, name, source)
    }

    fn baseline(&self, kernel: &str) -> Row {
        let (label, case) = match &self.peer {
            Some(peer) => (
                "the peer, not randomized",
                self.monitor(peer, "peer", json!({"kernel_image_path": kernel})),
            ),
            None => {
                let program = std::env::current_exe().expect("this program has a path");
                (
                    "a plain read into 4 KiB pages",
                    Case {
                        program,
                        arguments: vec!["plain-read".into(), kernel.into()],
                        huge_pages: false,
                        one_core: false,
                    },
                )
            }
        };
        Row {
            label,
            case,
            target: None,
        }
    }

    /// Times and prints `rows`, of which the first is the baseline.
    fn report(&mut self, rows: &[Row]) -> Vec<Spread> {
        let timings = time(
            &rows.iter().map(|row| &row.case).collect::<Vec<_>>(),
            self.options.runs.get(),
            self.stage.folder(),
        );
        for (row, timing) in rows.iter().zip(&timings) {
            let ratio = timing.median / timings[0].median;
            let verdict = self.judge(ratio, row.target);
            println!("  {:<32}{timing:.1}\t{ratio:.2}{verdict}", row.label);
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

fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}
