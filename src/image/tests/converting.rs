//! Conversions, read back by another implementation of ext4 and checked by e2fsck.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use ext4_view::Ext4;
use jumpjack_image::{Settings, Source, convert};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// From lines such as `folder/`, `file=text`, `link->target` and `hard=>target`.
fn tar(entries: &[&str]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for entry in entries {
        let forms = [
            ("->", EntryType::Symlink),
            ("=>", EntryType::Link),
            ("=", EntryType::Regular),
        ];
        let found = forms
            .iter()
            .find_map(|(sign, kind)| Some((entry.split_once(sign)?, *kind)));
        let ((path, rest), kind) = found.unwrap_or(((entry, ""), EntryType::Directory));
        let (text, target) = if kind.is_file() {
            (rest, "")
        } else {
            ("", rest)
        };
        // As pax attributes, because the builder's own ways refuse hostile paths.
        let attributes =
            [("path", path), ("linkpath", target)].map(|(key, value)| (key, value.as_bytes()));
        tar.append_pax_extensions(attributes.into_iter().filter(|it| !it.1.is_empty()))
            .unwrap();
        tar.append(&header(kind, text.len() as u64), text.as_bytes())
            .unwrap();
    }
    tar.into_inner().unwrap()
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_cksum();
    header
}

fn packed(packer: &str, bytes: &[u8]) -> Vec<u8> {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(bytes).unwrap();
    std::io::Seek::rewind(&mut input).unwrap();
    Command::new(packer)
        .arg("-c")
        .stdin(Stdio::from(input))
        .output()
        .unwrap()
        .stdout
}

struct Converted {
    files: Ext4,
    settings: Settings,
    folder: tempfile::TempDir,
}

fn converted(source: Source, tag: Option<&str>) -> Result<Converted, String> {
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("image");
    let settings = convert(source, tag, &image).map_err(|error| error.report())?;
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    let check = Command::new("/sbin/e2fsck")
        .arg("-fn")
        .arg(&image)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&check.stdout);
    assert!(
        check.status.success() && !report.contains("? no"),
        "{report}"
    );
    Ok(Converted {
        files: Ext4::load_from_path(image).unwrap(),
        settings,
        folder,
    })
}

fn archive(mut bytes: &[u8]) -> Result<Converted, String> {
    converted(Source::Archive(&mut bytes), None)
}

impl Converted {
    /// In the form that [`tar`] takes.
    fn listing(&self) -> Vec<String> {
        let (mut lines, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in self
                .files
                .read_dir(format!("/{folder}").as_str())
                .unwrap()
                .map(Result::unwrap)
            {
                let name = entry.file_name().display().to_string();
                let (path, status) = (format!("{folder}{name}"), entry.metadata().unwrap());
                if [".", "..", "lost+found"].contains(&&*name) {
                } else if status.is_dir() {
                    folders.push(format!("{path}/"));
                    lines.push(format!("{path}/"));
                } else if status.is_symlink() {
                    lines.push(format!(
                        "{path}->{}",
                        self.files.read_link(&entry.path()).unwrap().display()
                    ));
                } else {
                    lines.push(format!(
                        "{path}={}",
                        self.files.read_to_string(&entry.path()).unwrap()
                    ));
                }
            }
        }
        lines.sort();
        lines
    }
}

/// An OCI image layout in the making.
struct Layout(tempfile::TempDir);

fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

impl Layout {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
        fs::write(folder.path().join("oci-layout"), "{}").unwrap();
        Self(folder)
    }

    fn path_of(&self, descriptor: &Value) -> std::path::PathBuf {
        self.0
            .path()
            .join("blobs")
            .join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    fn blob(&self, bytes: impl AsRef<[u8]>) -> Value {
        let descriptor = json!({"digest": digest(bytes.as_ref())});
        fs::write(self.path_of(&descriptor), bytes).unwrap();
        descriptor
    }

    fn image(&self, layers: &[Vec<u8>], config: Value) -> Value {
        let layers: Vec<_> = layers.iter().map(|layer| self.blob(layer)).collect();
        self.blob(json!({"config": self.blob(config.to_string()), "layers": layers}).to_string())
    }

    fn convert(&self, manifests: &[Value], tag: Option<&str>) -> Result<Converted, String> {
        fs::write(
            self.0.path().join("index.json"),
            json!({"manifests": manifests}).to_string(),
        )
        .unwrap();
        converted(Source::Layout(self.0.path()), tag)
    }
}

fn stacked(layers: &[&[&str]]) -> Result<Converted, String> {
    let (layout, layers) = (Layout::new(), layers.iter().map(|layer| tar(layer)));
    layout.convert(
        &[layout.image(&layers.collect::<Vec<_>>(), json!({}))],
        None,
    )
}

#[track_caller]
fn assert_refused(result: Result<Converted, String>, cause: &str) {
    let report = result
        .err()
        .unwrap_or_else(|| panic!("taken, though {cause}"));
    assert!(
        report.contains(cause) && report.contains("\nhelp: "),
        "{cause}: {report}"
    );
}

#[test]
fn a_tar_reads_the_same_however_it_is_compressed() {
    let long = format!("long->{}", "x/".repeat(100));
    let entries = [
        "a/",
        "a/b=text",
        "a/empty=",
        "h=text",
        "l->a/b",
        &long,
        "two\twords \"é\"=1",
    ];
    let plain = tar(&entries.map(|entry| if entry == "h=text" { "h=>./a/b" } else { entry }));
    assert_eq!(archive(&plain).unwrap().listing(), entries);
    for packer in ["gzip", "zstd", "xz", "bzip2"] {
        let (first, second) = (
            packed(packer, &plain[..3000]),
            packed(packer, &plain[3000..]),
        );
        let skipped: &[u8] = if packer == "zstd" {
            b"\x50\x2a\x4d\x18\x01\0\0\0x"
        } else {
            b""
        };
        let whole = [&first, skipped, &second].concat();
        assert_eq!(archive(&whole).unwrap().listing(), entries, "{packer}");
        assert_refused(archive(&whole[..whole.len() - 3]), "");
    }
}

#[test]
fn owners_modes_and_devices_are_kept() {
    let mut tar = Builder::new(Vec::new());
    for (name, kind, mode) in [
        ("closed", EntryType::Directory, 0),
        ("closed/su", EntryType::Regular, 0o4711),
        ("null", EntryType::Char, 0o666),
        ("pipe", EntryType::Fifo, 0o600),
    ] {
        let mut header = header(kind, 0);
        header.set_mode(mode);
        header.set_uid(70_000);
        header.set_gid(5);
        header.set_mtime(if name == "null" { 3_000_000_000 } else { 1 });
        header
            .set_device_major(259)
            .and_then(|()| header.set_device_minor(300))
            .unwrap();
        tar.append_data(&mut header, name, std::io::empty())
            .unwrap();
    }
    let image = archive(&tar.into_inner().unwrap()).unwrap();
    let su = image.files.metadata("/closed/su").unwrap();
    assert_eq!((su.mode(), su.uid(), su.gid()), (0o4711, 70_000, 5));
    assert_eq!(image.files.metadata("/closed").unwrap().mode(), 0);
    let mut debugfs = Command::new("/sbin/debugfs");
    let status = debugfs
        .args(["-R", "stat /null"])
        .arg(image.folder.path().join("image"))
        .output();
    let status = String::from_utf8(status.unwrap().stdout).unwrap();
    assert!(
        status.contains("259:300") && status.contains("2065"),
        "{status}"
    );
}

#[test]
fn many_files_and_a_huge_one_span_groups() {
    let names: Vec<_> = (0..70_000)
        .map(|number| format!("many/{number}/"))
        .collect();
    let start = tar(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let (length, mut huge) = (600 << 20, header(EntryType::Regular, 600 << 20));
    huge.set_path("huge").unwrap();
    huge.set_cksum();
    let zeros = std::io::repeat(0).take(length - 512);
    let mut whole = start[..start.len() - 1024]
        .chain(&huge.as_bytes()[..])
        .chain(zeros)
        .chain(&[7; 512][..]);
    let image = converted(Source::Archive(&mut whole), None).unwrap();
    assert_eq!(image.files.read_dir("/many").unwrap().count(), 70_002);
    let (mut file, mut end) = (image.files.open("/huge").unwrap(), Vec::new());
    file.seek_to(length - 513).unwrap();
    file.read_to_end(&mut end).unwrap();
    assert_eq!(end, [&[0][..], &[7; 512]].concat());
}

#[test]
fn whiteouts_hide_what_lower_layers_have_and_nothing_of_their_own() {
    let image = stacked(&[
        &[
            "gone=top secret",
            "tree/a=1",
            "opaque/old=1",
            "opaque/sub/old=1",
            "kept/a=1",
            "file=1",
            "folder/a=1",
            "again=1",
        ],
        &[
            ".wh.gone=",
            ".wh.tree=",
            "opaque/sub/new=2",
            "opaque/.wh..wh..opq=",
            "opaque/new=2",
            "kept/",
            "kept/b=2",
        ],
        &[
            "file/",
            "folder=3",
            "again=3",
            ".wh.again=",
            ".wh.absent=",
            ".wh...=",
        ],
    ])
    .unwrap();
    let expected = [
        "again=3",
        "file/",
        "folder=3",
        "kept/",
        "kept/a=1",
        "kept/b=2",
        "opaque/",
        "opaque/new=2",
        "opaque/sub/",
        "opaque/sub/new=2",
    ];
    assert_eq!(image.listing(), expected);
    let bytes = fs::read(image.folder.path().join("image")).unwrap();
    assert!(!bytes.windows(10).any(|window| window == b"top secret"));
}

#[test]
fn links_and_absolute_paths_lead_only_to_places_in_the_image() {
    let outside = tempfile::tempdir().unwrap();
    let (victim, place) = (
        outside.path().join("victim"),
        outside.path().display().to_string(),
    );
    fs::write(&victim, "mine").unwrap();
    let (link, absolute) = (format!("out->{place}"), format!("{place}/absolute=2"));
    let image = stacked(&[
        &[&link, "up->../../..", "lib->usr/lib"],
        &[
            "out/.wh.victim=",
            "out/victim=1",
            &absolute,
            "up/top=3",
            "lib/c=4",
            "lib=5",
        ],
    ])
    .unwrap();
    for (path, text) in [
        (format!("{place}/victim"), "1"),
        (format!("{place}/absolute"), "2"),
        ("/top".into(), "3"),
        ("/usr/lib/c".into(), "4"),
        ("/lib".into(), "5"),
    ] {
        assert_eq!(image.files.read_to_string(path.as_str()).unwrap(), text);
    }
    assert_refused(
        stacked(&[&[&format!("hard=>{}", victim.display())]]),
        "no file of the image",
    );
    assert_refused(
        stacked(&[&[&link, "hard=>out/victim"]]),
        "no file of the image",
    );
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read(victim).unwrap(), b"mine");
}

#[test]
fn hostile_and_damaged_tars_are_refused_by_name() {
    let (name, path, endless) = (
        "n".repeat(256) + "=",
        "p/".repeat(2100),
        "e".repeat(2 << 20),
    );
    let cases: [(&[&str], _); 10] = [
        (&["../escape=1"], "\"../escape\": a path with"),
        (&["a/../../escape=1"], "could leave"),
        (&["a=1", "b=>../a"], "could leave"),
        (&["a/", "b=>a"], "no file of the image"),
        (&["a->b", "b->a", "a/c=1"], "too many links"),
        (&["a=1", "a/b=1"], "not a folder"),
        (&[".=1"], "must be a folder"),
        (&[&name], "255 bytes"),
        (&[&path], "4095 bytes"),
        (&[&endless], "limit of 1024 KiB"),
    ];
    for (entries, cause) in cases {
        assert_refused(archive(&tar(entries)), cause);
    }
    let mut hollow = header(EntryType::Directory, 1_000_000);
    hollow.set_path("hollow").unwrap();
    hollow.set_cksum();
    let frame = packed(
        "zstd",
        &[&hollow.as_bytes()[..], &vec![0; 1_000_448]].concat(),
    );
    assert_refused(archive(&frame.repeat(2200)), "limit of 2 GiB");
    let config = format!("{}.json", &digest(b"[]")[7..]);
    let manifest = format!(
        "manifest.json={}",
        json!([{"Config": config, "Layers": []}])
    );
    assert_refused(
        archive(&tar(&[&manifest, &format!("{config}={{}}")])),
        "digest",
    );
    let mut bomb = Header::new_gnu();
    bomb.set_path("bomb").unwrap();
    bomb.set_mode(0);
    bomb.set_size(11 << 30);
    bomb.set_cksum();
    assert_refused(archive(bomb.as_bytes()), "limit of 10 GiB");
    assert_eq!(
        archive(&tar(&["end=some text"])[..1545]).unwrap().listing(),
        ["end=some text"]
    );
    assert_refused(archive(&tar(&["cut=some text"])[..1540]), "\"cut\"");
    assert_refused(archive(&packed("gzip", &[b'x'; 2000])), "not a whole tar");
}

#[test]
fn one_image_is_chosen_by_tag_and_platform() {
    let layout = Layout::new();
    let image = |text: &str, key: &str, value: Value| {
        let mut descriptor = layout.image(
            &[packed("gzip", &tar(&[text]))],
            json!({"config": {"Cmd": [text], "Env": null}}),
        );
        descriptor[key] = value;
        descriptor
    };
    let tagged = |tag: &str| {
        image(
            &format!("tag={tag}"),
            "annotations",
            json!({"org.opencontainers.image.ref.name": tag}),
        )
    };
    let built_for = |name: &str| {
        image(
            &format!("for={name}"),
            "platform",
            json!({"os": "linux", "architecture": name}),
        )
    };
    let chosen =
        |manifests: &[Value], tag| layout.convert(manifests, tag).unwrap().listing().concat();

    assert_eq!(
        layout.convert(&[tagged("v1")], None).unwrap().settings.cmd,
        ["tag=v1"]
    );
    assert_eq!(
        chosen(&[tagged("v1"), tagged("latest")], None),
        "tag=latest"
    );
    assert_eq!(
        chosen(&[tagged("v1"), tagged("latest")], Some("v1")),
        "tag=v1"
    );
    let nested =
        layout.blob(json!({"manifests": [built_for("arm64"), built_for("amd64")]}).to_string());
    assert_eq!(chosen(&[nested], None), "for=amd64");
    assert_refused(
        layout.convert(&[tagged("v1"), tagged("v2")], None),
        "[\"v1\", \"v2\"]",
    );
    assert_refused(
        layout.convert(&[tagged("v1")], Some("1")),
        "no image with the tag",
    );
    assert_refused(layout.convert(&[built_for("arm64")], None), "linux/arm64");
    assert_refused(
        layout.convert(
            &[layout.image(&[], json!({"architecture": "riscv64"}))],
            None,
        ),
        "riscv64",
    );
    assert_refused(layout.convert(&[], None), "no image");
}

#[test]
fn a_blob_must_lie_in_the_layout_and_match_its_digest() {
    let (layout, layer) = (Layout::new(), tar(&["a=1"]));
    let (image, path) = (
        [layout.image(std::slice::from_ref(&layer), json!({}))],
        layout.path_of(&layout.blob(&layer)),
    );
    fs::write(&path, tar(&["a=2"])).unwrap();
    assert_refused(
        layout.convert(&image, None),
        "layer 1 of 1: it does not match its digest",
    );
    fs::remove_file(&path).unwrap();
    assert_refused(layout.convert(&image, None), "it has no file");
    let outside = tempfile::NamedTempFile::new().unwrap();
    fs::write(&outside, layer).unwrap();
    std::os::unix::fs::symlink(&outside, &path).unwrap();
    assert_refused(layout.convert(&image, None), "not a regular file inside it");
    assert_refused(
        layout.convert(&[json!({"digest": "sha256:../../../etc/passwd"})], None),
        "not a SHA-256",
    );
}

#[test]
fn an_archive_of_docker_save_or_of_a_layout_is_a_container_and_not_a_root() {
    let layers = [tar(&["a=1", "b=1"]), tar(&[".wh.a="])];
    let config = json!({"config": {"Entrypoint": ["/b"]}, "rootfs": {"diff_ids": [digest(&layers[0]), digest(&layers[1]), digest(&layers[1])]}});
    let saved = |second: &[u8]| {
        let manifest = json!([{"Config": "c.json", "RepoTags": null, "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar"]}]);
        let mut tar = Builder::new(Vec::new());
        let (config, manifest) = (config.to_string(), manifest.to_string());
        for (name, bytes) in [
            ("1/layer.tar", &layers[0][..]),
            ("2/layer.tar", second),
            ("c.json", config.as_bytes()),
            ("manifest.json", manifest.as_bytes()),
        ] {
            tar.append_data(
                &mut header(EntryType::Regular, bytes.len() as u64),
                name,
                bytes,
            )
            .unwrap();
        }
        tar.append_link(
            &mut header(EntryType::Symlink, 0),
            "3/layer.tar",
            "../2/layer.tar",
        )
        .unwrap();
        tar.into_inner().unwrap()
    };
    let image = archive(&packed("gzip", &saved(&layers[1]))).unwrap();
    assert_eq!(
        (image.listing(), image.settings.entrypoint),
        (vec!["b=1".into()], vec!["/b".into()])
    );
    assert_refused(archive(&saved(&layers[0])), "layer 2 of 3");

    let layout = Layout::new();
    layout
        .convert(&[layout.image(&layers, config)], None)
        .unwrap();
    let mut tar_of_layout = Builder::new(Vec::new());
    tar_of_layout.append_dir_all(".", layout.0.path()).unwrap();
    assert_eq!(
        archive(&tar_of_layout.into_inner().unwrap())
            .unwrap()
            .listing(),
        ["b=1"]
    );
    assert_eq!(
        archive(&tar(&["manifest.json=[]"])).unwrap().listing(),
        ["manifest.json=[]"]
    );
}
