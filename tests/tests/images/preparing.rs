//! `jumpjack kernel` on real kernels.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use goblin::elf::Elf;
use jumpjack_rando::prepare::{Facts, OPTIONS, unpack};
use jumpjack_rando::{BzImage, CommandLine, InputFile, Traits};
use jumpjack_tests::{Stage, debian_kernel, kernel, kernel_of, output_of, programs, seed};

use crate::size;

/// Makes `build` on the stage: links to all of the microvm build but the file `name`.
fn build_folder_with(stage: &Stage, name: &str, contents: Option<Vec<u8>>) {
    fs::create_dir(stage.path("build")).unwrap();
    for entry in fs::read_dir(kernel("microvm").parent().unwrap())
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.file_name() != name)
    {
        symlink(entry.path(), stage.path("build").join(entry.file_name())).unwrap();
    }
    if let Some(contents) = contents {
        stage.write(&format!("build/{name}"), contents);
    }
}

fn refusal(stage: &Stage, arguments: &[&str]) -> String {
    let output = Command::new(&programs().launcher)
        .args(arguments)
        .current_dir(stage.folder())
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    message
}

fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let places: Vec<_> = bytes
        .windows(old.len())
        .enumerate()
        .filter(|(_, found)| *found == old.as_bytes())
        .map(|(at, _)| at)
        .collect();
    assert!(!places.is_empty());
    places
        .into_iter()
        .for_each(|at| bytes[at..at + new.len()].copy_from_slice(new.as_bytes()));
    bytes
}

#[test]
fn what_is_not_understood_is_refused_by_name_and_kaslr_is_offered() {
    let vmlinux = fs::read(kernel("microvm").with_file_name("vmlinux")).unwrap();
    let elf = Elf::parse(&vmlinux).unwrap();
    let section = |name| {
        elf.section_headers
            .iter()
            .find(|section| &elf.shdr_strtab[section.sh_name] == name)
            .unwrap()
    };
    let flipped = |at: u64| {
        let mut bytes = vmlinux.clone();
        bytes[size(at) + 2] ^= 8;
        Some(bytes)
    };
    let by_name = elf
        .syms
        .iter()
        .find(|symbol| &elf.strtab[symbol.st_name] == "kallsyms_seqs_of_names")
        .unwrap();
    let by_name = by_name.st_value - section(".rodata").sh_addr + section(".rodata").sh_offset;
    let cases = [
        (
            "vmlinux",
            Some(replaced(
                &vmlinux,
                "kallsyms_relative_base\0",
                "kallsyms_something_new\0",
            )),
            "its table kallsyms is not understood",
        ),
        (
            "vmlinux",
            Some(replaced(&vmlinux, ".smp_locks\0", ".new_table\0")),
            "its table .new_table",
        ),
        (
            "vmlinux",
            flipped(section("__bug_table").sh_offset),
            "in __bug_table does not match the bytes",
        ),
        (
            "vmlinux",
            flipped(section("__ex_table").sh_offset + 1200),
            "its table __ex_table",
        ),
        ("vmlinux", flipped(by_name), "kallsyms_seqs_of_names"),
        ("vmlinux.map", None, "CONFIG_VMLINUX_MAP"),
        (
            "vmlinux.map",
            fs::read(kernel_of("debug", "7.3").with_file_name("vmlinux.map")).ok(),
            "from another build",
        ),
        ("init", None, "init/main.o"),
    ];
    for (name, contents, expected) in cases {
        Stage::here(|stage| {
            build_folder_with(stage, name, contents);
            stage.write("out", "an older kernel");
            let message = refusal(stage, &["kernel", "prepare", "build", "-o", "out"]);
            assert!(
                message.contains(expected) && message.contains("--kaslr-only"),
                "{message}"
            );
            assert_eq!(fs::read(stage.path("out")).unwrap(), b"an older kernel");
            stage.jumpjack(&["kernel", "prepare", "build", "-o", "out", "--kaslr-only"]);
            assert!(
                stage
                    .jumpjack(&["kernel", "inspect", "out"])
                    .contains("allows          kaslr;")
            );
        });
    }
}

fn debians_vmlinux_and_table(series: &str) -> (Vec<u8>, Vec<u8>) {
    let vmlinuz = debian_kernel(series).join("vmlinuz");
    let packed = BzImage::read(&InputFile::open(&vmlinuz).unwrap())
        .unwrap()
        .payload();
    let mut payload =
        unpack(&fs::read(vmlinuz).unwrap()[size(packed.start)..size(packed.end)]).unwrap();
    let header = Elf::parse_header(&payload).unwrap();
    let table = payload.split_off(size(header.e_shoff) + 64 * usize::from(header.e_shnum));
    (payload, table)
}

#[test]
fn a_real_table_that_is_cut_or_from_another_build_is_refused() {
    let relocs = kernel("microvm").with_file_name("arch/x86/boot/compressed/vmlinux.relocs");
    let own = fs::read(relocs).unwrap();
    Stage::here(|stage| {
        stage.link("vmlinux", kernel("microvm").with_file_name("vmlinux"));
        let cuts =
            [4, 30, 50, 75, 95, 99].map(|percent| own[..own.len() * percent / 400 * 4].to_vec());
        for (table, expected) in cuts
            .into_iter()
            .map(|cut| (cut, "cut short"))
            .chain([(debians_vmlinux_and_table("6.12").1, "another kernel")])
        {
            stage.write("table", table);
            let message = refusal(
                stage,
                &["kernel", "prepare", "vmlinux", "--relocs", "table"],
            );
            assert!(
                message.contains("\"table\"") && message.contains(expected),
                "{message}"
            );
        }
        assert!(
            refusal(stage, &["kernel", "prepare", "vmlinux", "-o", "vmlinux"])
                .contains("also an input")
        );
    });
}

#[test]
fn a_table_that_lacks_a_list_or_a_long_run_of_sites_is_refused() {
    for series in ["6.12", "7.3"] {
        let (vmlinux, table) = debians_vmlinux_and_table(series);
        let words: &[[u8; 4]] = table.as_chunks().0;
        let lists: Vec<_> = words.split(|word| *word == [0; 4]).skip(1).collect();
        Stage::here(|stage| {
            stage.write("vmlinux", &vmlinux);
            let arguments = ["kernel", "prepare", "vmlinux", "--relocs", "table"];
            let mut start = 1;
            for list in lists {
                let (middle, end) = (start + list.len() / 3, start + list.len());
                for gap in [start..end, start..start + 2000, middle..middle + 2000] {
                    stage.write(
                        "table",
                        [&words[..gap.start], &words[gap.end..]].concat().concat(),
                    );
                    let message = refusal(stage, &arguments);
                    assert!(
                        message.contains("not a whole relocation table: its list of"),
                        "{gap:?}: {message}"
                    );
                }
                start = end + 1;
            }
            stage.write("table", &table);
            stage.jumpjack(&arguments);
        });
    }
}

#[test]
fn only_a_kernel_with_symbols_is_trusted_to_do_without_anything() {
    let traits = |path: &Path| {
        let traits = Traits::read(&InputFile::open(path).unwrap(), &CommandLine::new(""));
        [
            traits.finds_devices_by_acpi,
            traits.can_do_without_pit,
            traits.takes_reduced_acpi,
        ]
    };
    for path in [kernel("microvm"), kernel_of("debug", "7.3")] {
        assert_eq!(traits(&path), [true; 3], "{path:?}");
    }
    Stage::here(|stage| {
        stage.link(
            "bzImage",
            kernel("microvm").with_file_name("arch/x86/boot/bzImage"),
        );
        stage.jumpjack(&["kernel", "prepare", "bzImage", "-o", "stripped"]);
        assert_eq!(traits(&stage.path("stripped")), [false; 3]);

        // The same kernel, but for a word that is built in.
        let mut bytes = fs::read(kernel("microvm")).unwrap();
        let word = b"initcall_blacklist=slab";
        let places: Vec<_> = (0..bytes.len())
            .filter(|&at| bytes[at..].starts_with(word))
            .collect();
        places
            .iter()
            .for_each(|&at| bytes[at..at + 7].copy_from_slice(b"noapic "));
        stage.write("changed", bytes);
        stage.jumpjack(&["kernel", "prepare", "changed", "-o", "again"]);
        assert_eq!(traits(&stage.path("again")), [false; 3]);
    });
}

#[test]
fn the_options_found_in_an_image_are_those_of_its_configuration() {
    let ours = [kernel("microvm"), kernel_of("debug", "7.3")]
        .map(|path| (path.with_file_name(".config"), path));
    let debians = ["6.1", "6.12", "6.18", "7.3"]
        .map(debian_kernel)
        .map(|folder| (folder.join("config"), folder.join("vmlinuz")));
    for (config, image) in ours.into_iter().chain(debians) {
        let config = fs::read_to_string(config).unwrap();
        let expected: Vec<_> = OPTIONS
            .iter()
            .filter(|option| config.contains(&format!("\n{}=y\n", option.name)))
            .collect();
        assert_eq!(Facts::read(&image).unwrap().built_in, expected, "{image:?}");
    }
}

#[test]
fn inspect_counts_the_physical_bases_for_the_memory_given() {
    Stage::here(|stage| {
        stage.link("kernel", kernel("microvm"));
        let size = jumpjack_rando::Kernel::open(stage.path("kernel"))
            .unwrap()
            .footprint()
            >> 20;
        let report = stage.jumpjack(&["kernel", "inspect", "kernel", "--memory", "1G"]);
        for expected in [
            "kaslr, fgkaslr",
            &format!("({} slots in 1024 MiB)", (1024 - 16 - size) / 2 + 1),
            "entry code",
            "lacks           nothing",
        ] {
            assert!(report.contains(expected), "{report}");
        }
        stage.link("debian", debian_kernel("6.12").join("vmlinuz"));
        let report = stage.jumpjack(&["kernel", "inspect", "debian", "--memory", "32"]);
        assert!(
            ["bzImage", "does not fit in 32 MiB", "CONFIG_VIRTIO_BLK"]
                .iter()
                .all(|expected| report.contains(expected)),
            "{report}"
        );
    });
}

fn gdb(elf: &Path, command: &str) -> String {
    output_of(
        Command::new("gdb")
            .args(["-batch", "-nx", "-ex", command])
            .arg(elf),
    )
}

#[test]
fn gdb_finds_a_function_where_the_printed_map_has_it() {
    Stage::here(|stage| {
        stage.link("shuffled", kernel("microvm"));
        stage.link(
            "bzImage",
            kernel("microvm").with_file_name("arch/x86/boot/bzImage"),
        );
        stage.link("System.map", kernel("microvm").with_file_name("System.map"));
        stage.jumpjack(&["kernel", "prepare", "bzImage", "-o", "stripped"]);
        assert!(
            refusal(
                stage,
                &["kernel", "symbols", "stripped", "--seed", &seed(5)]
            )
            .contains("--system-map")
        );

        for kernel in [
            &["shuffled"][..],
            &["stripped", "--system-map", "System.map"],
        ] {
            let map = stage.jumpjack(
                &[
                    &["kernel", "symbols", "--seed", &seed(5), "--elf", "elf"],
                    kernel,
                ]
                .concat(),
            );
            let address = |name: &str| {
                map.lines()
                    .find_map(|line| line.strip_suffix(&format!(" T {name}")))
                    .unwrap()
            };
            let code = gdb(
                &stage.path("elf"),
                &format!("disassemble 0x{},+400", address("ksys_read")),
            );
            assert!(
                code.contains(&format!("0x{} <vfs_read>", address("vfs_read"))),
                "{code}"
            );
            assert_eq!(
                stage.path("elf").metadata().unwrap().permissions().mode() & 0o077,
                0
            );
        }
    });
}
