//! Pax records, extended attributes and access control lists.

use crate::*;

type Records<'a> = &'a [(&'a str, &'a [u8])];

fn with_records(entries: &[(&str, EntryType, Records)]) -> Result<Converted, String> {
    archive(&tar_with(entries))
}

fn tar_with(entries: &[(&str, EntryType, Records)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for &(name, kind, records) in entries {
        tar.append_pax_extensions(records.iter().copied()).unwrap();
        let mut header = header(kind, 0);
        header.set_link_name("plain").unwrap();
        tar.append_data(&mut header, name, std::io::empty())
            .unwrap();
    }
    tar.into_inner().unwrap()
}

/// In hex, as Linux would give it.
fn value(image: &Converted, path: &str, name: &str) -> String {
    let out = image.folder.path().join("value");
    let _ = fs::remove_file(&out);
    image.debug(&format!("ea_get -f {} {path} {name}", out.display()));
    hex::encode(fs::read(out).unwrap_or_default())
}

#[test]
fn a_line_feed_in_a_value_is_a_byte_like_any_other() {
    let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
    let records: Records = &[
        ("SCHILY.xattr.security.capability", &capability),
        ("SCHILY.xattr.user.note", b"\n14 path=other\n"),
        ("uid", b"3000000"),
        ("mtime", b"1700000000.25"),
    ];
    let entries = [
        ("plain", EntryType::Regular, records),
        ("twin", EntryType::Regular, records),
    ];
    let image = with_records(&entries).unwrap();
    assert_eq!(image.listing(), ["plain=", "twin="]);
    assert_eq!(image.files.metadata("/plain").unwrap().uid(), 3_000_000);
    assert_eq!(
        value(&image, "twin", "security.capability"),
        format!("010000020a{}", "00".repeat(15))
    );
    assert!(value(&image, "plain", "user.note").starts_with("0a313420"));
    assert!(
        image
            .debug("stat plain")
            .contains("mtime: 0x6553f100:3b9aca00")
    );
}

#[test]
fn only_attributes_that_containerd_would_set_are_kept() {
    let records: Records = &[
        ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
        ("SCHILY.xattr.com.apple.provenance", b"1"),
        ("SCHILY.xattr.user.empty", b""),
        ("SCHILY.xattr.security.selinux", b"label"),
    ];
    let image = with_records(&[
        ("plain", EntryType::Regular, records),
        ("soft", EntryType::Symlink, records),
        ("hard", EntryType::Link, &[("SCHILY.xattr.user.late", b"1")]),
        ("folder", EntryType::Directory, records),
        ("folder", EntryType::Directory, &[]),
    ])
    .unwrap();
    let names = |path| {
        let list = image.debug(&format!("ea_list {path}"));
        let lines = list
            .lines()
            .skip(1)
            .filter_map(|it| it.split_whitespace().next());
        lines.collect::<Vec<_>>().join(" ")
    };
    let expected = [
        "user.late user.empty security.selinux",
        "security.selinux",
        "",
    ];
    assert_eq!(["plain", "soft", "folder"].map(names), expected);
    assert!(image.listing().contains(&"soft->plain".into()));
}

#[test]
fn an_access_list_is_the_same_in_either_form_and_agrees_with_the_mode() {
    let entry = |tag: u8, rights: u8, id: u32| [[tag, 0, rights, 0], id.to_le_bytes()].concat();
    let [owner, group, mask, others] = [1, 4, 16, 32].map(|tag| entry(tag, 6, u32::MAX));
    let binary = [
        vec![2, 0, 0, 0],
        owner,
        entry(2, 4, 70_000),
        group,
        mask,
        others,
    ]
    .concat();
    let text =
        b"user::rw-\nuser:ada:r--:70000\nuser:unknown:rwx\ngroup::rw-\nmask::rw-\nother::rw-\n";
    let image = with_records(&[
        (
            "binary",
            EntryType::Regular,
            &[("SCHILY.xattr.system.posix_acl_access", &binary)],
        ),
        (
            "text",
            EntryType::Directory,
            &[("SCHILY.acl.access", text), ("SCHILY.acl.default", text)],
        ),
    ])
    .unwrap();
    let rights = |path, kind| {
        let hex = value(&image, path, &format!("system.posix_acl_{kind}"));
        assert!(hex.contains("0200040070110100"), "{hex}");
        (hex.as_bytes()[8..].chunks(16))
            .map(|entry| char::from(entry[5]))
            .collect::<String>()
    };
    assert_eq!(
        [rights("binary", "access"), rights("text", "access")],
        ["74655", "74665"]
    );
    assert_eq!(rights("text", "default"), "64666");
    assert_eq!(image.files.metadata("/text").unwrap().mode(), 0o765);

    let default: Records = &[("SCHILY.xattr.system.posix_acl_default", &binary)];
    let entries = [
        ("top", EntryType::Directory, default),
        ("top/heir", EntryType::Regular, &[]),
    ];
    let layout = Layout::new();
    let image = layout
        .convert(&[layout.image(&[tar_with(&entries)], json!({}))], None)
        .unwrap();
    assert!(value(&image, "top/heir", "system.posix_acl_access").contains("0200040070110100"));
}

#[test]
fn a_record_that_cannot_be_kept_is_refused_by_name() {
    for (record, cause) in [
        (("uid", &b"4294967296"[..]), "its uid cannot be"),
        (("SCHILY.xattr.user.large", &[1; 5000]), "4 KiB"),
        (("SCHILY.xattr.security.capability", b"1"), "malformed"),
        (("SCHILY.acl.access", b"user:1:rwx"), "malformed"),
        (("GNU.sparse.size", b"x"), "cannot be"),
    ] {
        let result = with_records(&[("plain", EntryType::Regular, &[record])]);
        assert!(result.as_ref().is_err_and(|it| it.contains("\"plain\"")));
        assert_refused(result, cause);
    }
}
