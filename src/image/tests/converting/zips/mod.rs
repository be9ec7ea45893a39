//! Lambda deployment packages, from Info-ZIP's `zip` and Python's `zipfile`.

mod refusals;
mod writers;

use std::fs::File;

use crate::*;

/// `add` takes an entry's name, its text, and values for the fields of its `ZipInfo`.
const PRELUDE: &str = "
import os, struct, warnings, zipfile, zlib
warnings.simplefilter('ignore')
z = zipfile.ZipFile('f.zip', 'w')
def add(name, text='', mode=0o100644, **fields):
    info = zipfile.ZipInfo(name)
    info.external_attr = mode << 16
    for field in fields.items():
        setattr(info, *field)
    z.writestr(info, text)
    return info
def rewrite(change):
    z.close()
    changed = change(open('f.zip', 'rb').read())
    open('f.zip', 'wb').write(changed)
";

/// A folder with the `f.zip` that `script` has filled.
fn by_python(script: &str) -> tempfile::TempDir {
    made_by(&format!(
        "python3 - <<'END'\n{PRELUDE}\n{script}\nz.close()\nEND"
    ))
}

#[track_caller]
fn unzipped(folder: &tempfile::TempDir) -> Converted {
    let zip = File::open(folder.path().join("f.zip")).unwrap();
    converted(Source::Zip(&zip), None).unwrap()
}

#[test]
fn a_zip_is_told_by_its_content() {
    let folder = made_by(
        "echo text >text.zip; zip -q code text.zip; mv code.zip code; mkfifo fifo; printf PK >short
         python3 -c 'import zipfile; zipfile.ZipFile(\"empty\", \"w\").close()'",
    );
    let names = ["code", "empty", "text.zip", "fifo", "short", ".", "absent"];
    let is_zip = |name: &&str| jumpjack_image::is_zip(&folder.path().join(name));
    let zips: Vec<_> = names.into_iter().filter(is_zip).collect();
    assert_eq!(zips, ["code", "empty"]);
}
