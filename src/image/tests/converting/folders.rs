//! Root folders, and sparse files from a folder and from GNU tar.

use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::*;

#[test]
fn a_folder_keeps_its_links_modes_and_attributes_but_not_its_own_mode() {
    let folder = made_by(
        "chmod 700 .; mkdir -p a/b z; printf text >a/b/c; ln a/b/c z/hard; ln -s /a soft; touch .wh.a
         chmod 4711 a/b/c; mkfifo pipe; touch -d @4000000000 .wh.a",
    );
    let flags = rustix::fs::XattrFlags::empty();
    rustix::fs::setxattr(folder.path().join("z"), "user.note", b"kept", flags).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(folder.path().join("socket")).unwrap();
    let image = converted(Source::Root(folder.path()), None).unwrap();
    let mode = |path| image.files.metadata(path).unwrap().mode();
    assert_eq!(["/", "/soft/b/c"].map(mode), [0o755, 0o4711]);
    assert_eq!(image.files.read_to_string("/z/hard").unwrap(), "text");
    for (request, fact) in [
        ("stat z/hard", "Links: 2"),
        ("stat .wh.a", "2096"),
        ("stat z", "user.note (4) = \"kept\""),
        ("stat pipe", "FIFO"),
        ("stat socket", "socket"),
        ("stat .wh.a", "regular"),
    ] {
        assert!(
            image.debug(request).contains(fact),
            "{}",
            image.debug(request)
        );
    }
}

/// It is far above the limit on an image, and has too many parts for a tree of one level.
#[test]
fn a_sparse_file_costs_what_it_holds() {
    const PARTS: u64 = 1500;
    const STEP: u64 = 1 << 28;
    let folder = made_by("mkdir root");
    let file = fs::File::create(folder.path().join("root/sparse")).unwrap();
    for part in 1..=PARTS {
        file.write_all_at(&part.to_be_bytes(), part * STEP - 4)
            .unwrap();
    }
    file.set_len((PARTS + 1) * STEP).unwrap();
    let mut images = vec![converted(Source::Root(&folder.path().join("root")), None)];
    for form in [
        "--format=gnu",
        "--sparse-version=0.0",
        "--sparse-version=0.1",
        "--sparse-version=1.0",
    ] {
        let mut tar = Command::new("tar");
        tar.args(["-C", "root", "--sparse", "-c"])
            .current_dir(&folder);
        tar.args((form != "--format=gnu").then_some("--format=pax"));
        images.push(archive(
            &tar.args([form, "sparse"]).output().unwrap().stdout,
        ));
    }
    for image in images.into_iter().map(Result::unwrap) {
        let disk = image.folder.path().join("image").metadata().unwrap();
        assert!(disk.size() < 32 << 20, "{disk:?}");
        let mut file = image.files.open("/sparse").unwrap();
        assert_eq!(file.metadata().len(), (PARTS + 1) * STEP);
        for part in [1, 2] {
            let mut bytes = [1; 16];
            file.seek_to(part * STEP - 8).unwrap();
            file.read_exact(&mut bytes).unwrap();
            assert_eq!(u128::from_be_bytes(bytes), u128::from(part) << 32);
        }
        let block = image.debug(&format!("bmap sparse {}", PARTS * STEP / 4096));
        let (disk, mut bytes) = (fs::File::open(image.folder.path().join("image")), [0; 4]);
        let position = block.trim().parse::<u64>().unwrap() * 4096;
        disk.unwrap().read_exact_at(&mut bytes, position).unwrap();
        assert_eq!(u64::from(u32::from_be_bytes(bytes)), PARTS);
    }
}
