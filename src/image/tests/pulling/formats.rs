//! What each tool writes.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Scene;
use crate::proxy::Answer;
use crate::registry::Registry;
use crate::user::User;

#[test]
fn images_of_umoci_skopeo_and_podman_arrive_with_their_files_and_settings() {
    let registry = Registry::start();
    registry.script(
        r#"image umoci a b; umoci config --image layout:umoci --config.cmd umoci; push umoci
        image skopeo c; umoci config --image layout:skopeo --config.cmd skopeo; push skopeo --format v2s2
        image zstd d; umoci config --image layout:zstd --config.cmd zstd; push zstd --dest-compress-format zstd
        echo "in e" >e; tar -cf root.tar --owner 0 --group 0 e
        podman=(podman --root "$PWD/store" --runroot "$PWD/run" --tmpdir "$PWD/tmp" --storage-driver vfs
            --events-backend none --cgroup-manager cgroupfs)
        # Without root, Podman leaves a process behind that holds its user namespace.
        trap '[ ! -e tmp/pause.pid ] || kill "$(<tmp/pause.pid)"' EXIT
        "${podman[@]}" import --quiet --change 'CMD ["podman"]' root.tar localhost/made
        "${podman[@]}" push --quiet --tls-verify=false localhost/made "$HOST/app:podman""#,
    );
    let user = User::new();
    for (tag, files) in [
        ("umoci", "ab"),
        ("skopeo", "c"),
        ("zstd", "d"),
        ("podman", "e"),
    ] {
        let image = user.pull("missing", &registry.name(tag));
        assert_eq!(image.settings.cmd, [tag]);
        for file in files.chars() {
            let text = format!("in {file}\n");
            assert_eq!(image.read(&format!("/{file}")), text.as_bytes());
        }
    }
}

#[test]
fn a_digest_a_host_name_and_no_tag_all_name_an_image() {
    let scene = Scene::new();
    let digest = scene
        .registry
        .script("umoci tag --image layout:v1 latest; push latest --digestfile digest; cat digest");
    let bare = format!("docker://{}/app", scene.registry.host);
    scene.assert_pulls("missing", &format!("{bare}@{digest}"));
    scene.assert_pulls("immutable", &bare.replace("127.0.0.1", "localhost"));
    scene.assert_pulls("missing", &bare);
    scene.assert_pulls("never", &format!("{bare}:latest"));
}

#[test]
fn of_an_index_only_our_platform_is_fetched() {
    let scene = Scene::new();
    let digest = (scene.registry).script("push v1 --digestfile digest; cat digest");
    let serve_index = |platforms: &[(&str, &str)]| {
        let entry = |&(architecture, variant): &(&str, &str)| -> Value {
            let digest = match (architecture, variant) {
                ("amd64", "") => digest.clone(),
                _ => format!("sha256:{}", hex::encode(Sha256::digest("absent"))),
            };
            let platform = json!({"os": "linux", "architecture": architecture, "variant": variant});
            json!({"digest": digest, "platform": platform})
        };
        let index = json!({"manifests": platforms.iter().map(entry).collect::<Vec<_>>()});
        (scene.proxy).answer_for("/manifests/v1", move |_| {
            Answer::new("200 OK", index.to_string())
        });
    };
    serve_index(&[("arm64", "v8")]);
    (scene.user).fail(
        "missing",
        &scene.name,
        "built for linux/arm64, not linux/amd64",
    );
    serve_index(&[("arm64", "v8"), ("amd64", "v3"), ("amd64", "")]);
    scene.assert_pulls("missing", &scene.name);
}
