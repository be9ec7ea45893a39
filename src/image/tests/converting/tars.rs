//! Tars in their dialects, whole and damaged.

use std::io::Read;

use crate::*;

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
        let whole = [skipped, &first, skipped, &second].concat();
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
    let status = image.debug("stat /null");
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
        .chain(&[7; 512][..])
        .chain(&[0; 1024][..]);
    let image = converted(Source::Archive(&mut whole), None).unwrap();
    assert_eq!(image.files.read_dir("/many").unwrap().count(), 70_002);
    let (mut file, mut end) = (image.files.open("/huge").unwrap(), Vec::new());
    file.seek_to(length - 513).unwrap();
    file.read_to_end(&mut end).unwrap();
    assert_eq!(end, [&[0][..], &[7; 512]].concat());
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
    let mut hollow = header(EntryType::XGlobalHeader, 1_000_000);
    hollow.set_path("hollow").unwrap();
    hollow.set_cksum();
    let frame = [
        &hollow.as_bytes()[..],
        &vec![0; 1_000_448],
        &tar(&["a/"])[..1536],
    ]
    .concat();
    let frame = packed("zstd", &frame);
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
    assert_refused(archive(&tar(&["cut=some text"])[..1540]), "\"cut\"");
    assert_refused(archive(&packed("gzip", &[b'x'; 2000])), "not a whole tar");
}

#[test]
fn a_plain_tar_is_refused_wherever_it_is_cut_and_a_layer_needs_no_end_mark() {
    let whole = tar(&["a=1", "b=some text"]);
    let end = whole.len() - 1024;
    for length in (0..end + 512).step_by(128) {
        assert_refused(archive(&whole[..length]), "");
        assert_refused(archive(&packed("gzip", &whole[..length])), "");
    }
    let ext4 = [&[0; 1080][..], b"\x53\xef", &[1; 4096]].concat();
    assert_refused(
        archive(&[&whole[..2048], &[0; 512], &whole[2048..]].concat()),
        "zeros in place",
    );
    assert_refused(archive(&whole.repeat(2)), "another tar");
    assert_refused(archive(&packed("gzip", &ext4)), "not a tar");

    let layout = Layout::new();
    let image = layout.image(&[Vec::new(), whole[..end - 503].to_vec()], json!({}));
    assert_eq!(
        layout.convert(&[image], None).unwrap().listing(),
        ["a=1", "b=some text"]
    );
}

#[test]
fn outside_a_layer_a_whiteouts_name_is_a_name() {
    let entries = [".wh..wh..opq=1", ".wh.a=2", "a=3"];
    assert_eq!(archive(&tar(&entries)).unwrap().listing(), entries);
}

#[test]
fn old_headers_read_as_go_reads_them() {
    let mut old_go = Header::new_gnu();
    old_go.as_mut_bytes()[345..352].copy_from_slice(b"usr/lib");
    let mut incremental = Header::new_gnu();
    incremental.as_mut_bytes()[345..356].copy_from_slice(b"14712345670");
    // A link has no bytes, whatever size it states.
    let mut link = header(EntryType::Link, 600);
    link.set_link_name("usr/lib/go").unwrap();
    let mut bytes = Vec::new();
    for (mut header, name) in [(old_go, "go"), (incremental, "gnu"), (link, "link")] {
        header.as_mut_bytes()[..name.len()].copy_from_slice(name.as_bytes());
        header.set_mode(0o100_644);
        header.set_uid(3_000_000);
        header.set_cksum();
        bytes.extend(header.as_bytes());
    }
    let image = archive(&[bytes, vec![0; 1024]].concat()).unwrap();
    assert_eq!(
        image.listing(),
        ["gnu=", "link=", "usr/", "usr/lib/", "usr/lib/go="]
    );
    let status = image.files.metadata("/usr/lib/go").unwrap();
    assert_eq!((status.mode(), status.uid()), (0o644, 3_000_000));
}
