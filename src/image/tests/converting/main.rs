//! Conversions, read back by another implementation of ext4 and checked by e2fsck.

mod attributes;
mod containers;
mod folders;
mod tars;
mod zips;

use std::fs;
use std::io::Write;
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
    /// What e2fsprogs' debugger says to `request`.
    fn debug(&self, request: &str) -> String {
        let mut debugfs = Command::new("/sbin/debugfs");
        let output = debugfs
            .args(["-R", request])
            .arg(self.folder.path().join("image"))
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).into()
    }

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
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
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

/// Runs `script` in a new folder.
fn made_by(script: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let status = Command::new("sh")
        .args(["-ec", script])
        .current_dir(&folder)
        .status();
    assert!(status.unwrap().success(), "{script}");
    folder
}
