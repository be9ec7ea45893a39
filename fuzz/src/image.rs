//! Tars and container archives.

use jumpjack_image::Source;
use tar::{Builder, EntryType, Header};

pub fn convert(bytes: &[u8]) -> bool {
    // Else hardly any change would get past a header's checksum.
    let mut bytes = bytes.to_vec();
    for block in bytes.as_chunks_mut::<512>().0 {
        let mut header = Header::from_byte_slice(block).clone();
        if block[257..].starts_with(b"ustar") {
            header.set_cksum();
            *block = *header.as_bytes();
        }
    }
    let folder = tempfile::tempdir_in("/dev/shm").expect("it is writable");
    jumpjack_image::convert(
        Source::Archive(&mut &bytes[..]),
        None,
        &folder.path().join("image"),
    )
    .is_ok()
}

/// The text is a file's content, or a link's target.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for &(kind, path, text) in entries {
        let (mut header, content) = (Header::new_gnu(), if kind.is_file() { text } else { "" });
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        let added = match kind {
            EntryType::Symlink | EntryType::Link => tar.append_link(&mut header, path, text),
            _ => tar.append_data(&mut header, path, content.as_bytes()),
        };
        added.expect("it is in memory");
    }
    tar.into_inner().expect("it is in memory")
}

/// A sparse file with attributes and an access control list.
fn with_records() -> Vec<u8> {
    let mut start = Builder::new(Vec::new());
    let records = [
        ("GNU.sparse.size", "9000"),
        ("GNU.sparse.map", "1,2,8190,2"),
        ("SCHILY.xattr.user.a", "b"),
        ("SCHILY.acl.access", "u::rw-,u:1:r--,g::r--,m::r--,o::---"),
        ("mtime", "1.5"),
    ];
    (start.append_pax_extensions(records.map(|(key, value)| (key, value.as_bytes()))))
        .expect("it is in memory");
    [
        start.get_ref().clone(),
        tar(&[(EntryType::Regular, "a", "text")]),
    ]
    .concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    use EntryType::{Char, Directory, Link, Regular, Symlink};
    let (long, digest) = ("long/".repeat(30), format!("sha256:{}", "0".repeat(64)));
    let index =
        format!(r#"{{"manifests": [{{"digest": "{digest}", "platform": {{"os": "linux"}}}}]}}"#);
    vec![
        with_records(),
        tar(&[
            (Directory, "a", ""),
            (Regular, "a/b", "text"),
            (Symlink, "l", "../a"),
            (Link, "h", "l/b"),
            (Char, "l/c", ""),
        ]),
        tar(&[
            (Symlink, &long[..149], &long),
            (Regular, "long/.wh..wh..opq", ""),
            (Regular, ".wh.long", ""),
        ]),
        tar(&[
            (
                Regular,
                "manifest.json",
                r#"[{"Config": "c", "Layers": []}]"#,
            ),
            (Regular, "c", r#"{"config": {"Cmd": ["a"]}}"#),
        ]),
        tar(&[
            (Regular, "oci-layout", "{}"),
            (Regular, "index.json", &index),
        ]),
    ]
}
