//! Start-up time, against the targets.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use jumpjack_rando::prepare::unpack;
use jumpjack_rando::sample::Sample;
use jumpjack_rando::{BzImage, InputFile, Kernel};
use jumpjack_tests::{Stage, kernel};
use serde_json::{Value, json};

use crate::bare_copy;
use crate::chart::{self, Group};
use crate::monitors::{Monitors, OURS, Rival};
use crate::rounds::verdict;
use crate::stopwatch::{
    Case, FIRST_INSTRUCTIONS, MEMORY_MIB, PAUSE, SOCKET, Timing, marking, marking_file, size, time,
};

// As shares of the fastest peer's time.
const KASLR_TARGET: f64 = 0.45;
const FGKASLR_TARGET: f64 = 0.70;
const INSTANCE_START_TARGET: f64 = 0.15;
const CROWD_TARGET: f64 = 1.4;
const CROWD: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Timed starts of each case
    #[arg(long, value_name = "N", default_value = "100")]
    runs: NonZeroUsize,
    /// Also time this kernel that is prepared for fgkaslr; may be repeated
    #[arg(long, value_name = "FILE")]
    kernel: Vec<PathBuf>,
    /// Draw the cases that have a target into this SVG file
    #[arg(long, value_name = "FILE", requires = "peer")]
    chart: Option<PathBuf>,
    /// What the chart calls each peer, in their order
    #[arg(long, value_name = "TEXT", requires = "chart")]
    peer_name: Vec<String>,
}

/// Where the clock starts, and how many monitors it waits for.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Process,
    Instance,
    Crowd,
}

struct Row {
    label: String,
    case: Case,
    /// The most that it may take, as a share of the baseline.
    target: Option<f64>,
}

impl Row {
    fn new(label: impl Into<String>, case: Case) -> Self {
        Self {
            label: label.into(),
            case,
            target: None,
        }
    }

    fn within(self, target: Option<f64>) -> Self {
        Self { target, ..self }
    }

    fn on_one_core(mut self) -> Self {
        (self.label, self.case.one_core) = (self.label + ", one core", true);
        self
    }
}

struct Bench<'a> {
    stage: &'a Stage,
    runs: usize,
    rivals: Vec<Rival>,
    all_met: bool,
    /// The name of the kernel that is being timed.
    subject: String,
    groups: Vec<Group>,
}

/// Returns whether every target is met.
pub fn run(options: &Options) -> bool {
    Stage::here(|stage| {
        options.monitors.put_on(stage);
        let microvm = kernel("microvm");
        crate::prepare_debian(stage);
        stage.write("empty", Sample::with_code(&FIRST_INSTRUCTIONS).prepared());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        println!(
            "To the first guest instruction, native, in ms: median (quartiles) of {} runs, share of the fastest peer, CPU time",
            options.runs
        );
        println!(
            "1 vCPU, {MEMORY_MIB} MiB; the host has {cores} cores and huge pages set to {}; peers do not randomize",
            crate::huge_page_policy()
        );

        let mut bench = Bench {
            stage,
            runs: options.runs.get(),
            rivals: options.monitors.rivals(stage),
            all_met: true,
            subject: String::new(),
            groups: Vec::new(),
        };
        bench.debian();
        bench.shuffled(&microvm, true);
        (options.kernel.iter()).for_each(|kernel| bench.shuffled(kernel, false));
        if let Some(path) = &options.chart {
            let peers = options
                .monitors
                .names()
                .into_iter()
                .skip(1)
                .zip(&options.peer_name);
            for (label, _) in bench.groups.iter_mut().flat_map(|it| &mut it.peers) {
                let (program, rest) = label.split_at(label.find(',').unwrap_or(label.len()));
                if let Some((_, name)) = peers.clone().find(|(own, _)| own == program) {
                    *label = format!("{name}{rest}");
                }
            }
            fs::write(path, chart::draw(&bench.groups))
                .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        }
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

        let prepared = |bench: &Self, start| bench.ours("kaslr", "prepared", start);
        let mut without_huge_pages = prepared(self, Start::Process);
        without_huge_pages.label += ", no huge pages";
        without_huge_pages.case.huge_pages = false;
        let mut listed = config("vmlinux");
        listed["boot-source"]["relocs_path"] = "relocs".into();
        self.subject = "Debian's cloud kernel 6.12".into();
        println!("\n{}", self.subject);
        let mut rows = vec![
            prepared(self, Start::Process).within(Some(KASLR_TARGET)),
            Row::new(
                "kaslr, relocs_path",
                self.confined("relocs", listed, Start::Process),
            ),
            prepared(self, Start::Process).on_one_core(),
            without_huge_pages,
        ];
        rows.extend(self.floors("vmlinux"));
        self.report("vmlinux", Start::Process, rows);
        for start in [Start::Instance, Start::Crowd] {
            self.report("vmlinux", start, vec![prepared(self, start)]);
        }
    }

    fn shuffled(&mut self, path: &Path, has_targets: bool) {
        const FILE: &str = "shuffleable";
        self.stage.write(FILE, marking_file(path));
        let sites = Kernel::open(path)
            .unwrap_or_else(|error| panic!("{error}"))
            .shuffled_sites();
        self.subject = path.file_stem().unwrap_or_default().display().to_string();
        println!("\n{}, {sites} sites", self.subject);
        let both = |bench: &Self, start, target| {
            let [plain, shuffled] = ["kaslr", "fgkaslr"].map(|mode| bench.ours(mode, FILE, start));
            vec![plain, shuffled.within(has_targets.then_some(target))]
        };
        let mut rows = both(self, Start::Process, FGKASLR_TARGET);
        rows.extend(
            ["kaslr", "fgkaslr"].map(|mode| self.ours(mode, FILE, Start::Process).on_one_core()),
        );
        rows.extend(self.floors(FILE));
        let timings = self.report(FILE, Start::Process, rows);
        let [cost, on_one_core] = [0, 2].map(|kaslr| {
            (timings[kaslr + 1].wall.median - timings[kaslr].wall.median) * 1e6 / sites as f64
        });
        println!(
            "    the shuffle costs {cost:.1} ns for each site; on one core, {on_one_core:.1} ns"
        );
        for (start, target) in [
            (Start::Instance, INSTANCE_START_TARGET),
            (Start::Crowd, CROWD_TARGET),
        ] {
            self.report(FILE, start, both(self, start, target));
        }
    }

    fn floors(&self, kernel: &str) -> [Row; 2] {
        self.stage
            .write("plan", bare_copy::plan(&read(&self.stage.path(kernel))));
        [
            Row::new(
                "floor: a bare copy, no VM",
                this_program(&["bare-copy", kernel, "plan"]),
            ),
            Row::new(
                "floor: an empty VM",
                self.confined("empty", config("empty"), Start::Process),
            ),
        ]
    }

    /// `name` is that of its config file.
    fn case(&self, program: &str, name: &str, config: Value, start: Start) -> Case {
        let (program, file) = (self.stage.path(program), format!("{name}.json"));
        if start == Start::Instance {
            return Case {
                settings: Some(config),
                ..Case::new(&program, &["--api-sock", SOCKET])
            };
        }
        self.stage.write(&file, config.to_string());
        Case {
            at_once: if start == Start::Crowd { CROWD } else { 1 },
            ..Case::new(&program, &["--no-api", "--config-file", &file])
        }
    }

    /// Ours, with all the confinement that it has: seccomp is on by default.
    fn confined(&self, name: &str, config: Value, start: Start) -> Case {
        let mut case = self.case(OURS, name, config, start);
        case.arguments.extend(["--allow-path", "."].map(Into::into));
        case
    }

    fn ours(&self, mode: &str, kernel: &str, start: Start) -> Row {
        let mut config = config(kernel);
        config["boot-source"]["randomization"] = mode.into();
        Row::new(mode, self.confined(mode, config, start))
    }

    /// Times `rows` in turn with the peers on `kernel`, and prints them all. Returns the timings of `rows`.
    fn report(&mut self, kernel: &str, start: Start, mut rows: Vec<Row>) -> Vec<Timing> {
        let ours = rows.len();
        rows.extend(self.rivals.iter().map(|rival| {
            let (label, config) = (rival.label(), rival.adapt(config(kernel)));
            Row::new(&label, self.case(&rival.program, &label, config, start))
        }));
        let (heading, runs) = match start {
            Start::Process => ("From process start".into(), self.runs),
            Start::Instance => (
                format!("From InstanceStart, {PAUSE:?} after the settings"),
                self.runs,
            ),
            Start::Crowd => (
                format!("{CROWD} at once, until the last has started"),
                self.runs.div_ceil(10),
            ),
        };
        println!("  {heading}:");
        let cases: Vec<_> = rows.iter().map(|row| &row.case).collect();
        let mut timings = time(&cases, runs, self.stage.folder());
        let fastest = (timings[ours..].iter().map(|it| it.wall.median)).min_by(f64::total_cmp);
        for (row, timing) in rows.iter().zip(&timings) {
            let share = fastest.map(|fastest| timing.wall.median / fastest);
            let judged = share.zip(row.target).map(|(share, target)| {
                self.all_met &= share <= target;
                verdict(target, share <= target)
            });
            let share = share.map(|share| format!("{share:.2}")).unwrap_or_default();
            let (label, wall, cpu) = (&row.label, &timing.wall, timing.cpu.median);
            println!(
                "    {label:<28}{wall:.1}\t{share}\t{cpu:>5.1}{}",
                judged.unwrap_or_default()
            );
        }
        let mut bars = (rows.iter().zip(&timings))
            .map(|(row, timing)| (row.label.clone(), timing.wall.median));
        if let Some(judged) = rows.iter().position(|row| row.target.is_some()) {
            self.groups.push(Group {
                title: format!("{}. {heading}", self.subject),
                peers: bars.clone().skip(ours).collect(),
                ours: bars.nth(judged).expect("it is among them"),
            });
        }
        timings.truncate(ours);
        timings
    }
}

fn config(kernel: &str) -> Value {
    json!({
        "boot-source": {"kernel_image_path": kernel, "boot_args": "reboot=k panic=1"},
        "drives": [],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB},
    })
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
