//! Layers, layouts and what `docker save` writes.

use crate::*;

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
    let variant = |name: &str| {
        let platform = json!({"os": "linux", "architecture": "amd64", "variant": name});
        image(&format!("variant={name}"), "platform", platform)
    };
    let foreign = json!({"digest": "blake3:00", "platform": {"architecture": "arm64"}});
    let variants = [variant("v4"), foreign, variant("v2"), variant("v3")];
    let nested = layout.blob(json!({"manifests": variants}).to_string());
    assert_eq!(
        [chosen(&variants, None), chosen(&[nested], None)],
        ["variant=v2"; 2]
    );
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
    let with_last = |last: &[u8]| {
        let layers = [layers[0].clone(), layers[1].clone(), packed("gzip", last)];
        layout.convert(&[layout.image(&layers, config.clone())], None)
    };
    assert_refused(with_last(&layers[1][..1536]), "layer 3 of 3");
    assert_refused(with_last(&[[0; 1024], [1; 1024]].concat()), "not a tar");
    with_last(&layers[1]).unwrap();
    // As Docker on an Arm machine saves an image of several platforms.
    let arm = json!([{"Config": "arm.json", "Layers": []}]).to_string();
    fs::write(layout.0.path().join("manifest.json"), arm).unwrap();
    fs::write(
        layout.0.path().join("arm.json"),
        r#"{"architecture": "arm64"}"#,
    )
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
