//! Debian's docker-registry on the loopback. The launcher's tests use this file too.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// The package is only unpacked, because installing it would start a server on every address.
const FIND: &str = r#". scripts/lib/common.sh
command -v docker-registry || { folder=$(unpacked_package docker-registry) && echo "$folder/usr/bin/docker-registry"; }"#;

/// `image TAG FILE...` makes an image with a layer for each file, and `push TAG [OPTION]...` pushes it as `app:TAG`.
const HELPERS: &str = r#"
image() {
    local tag=$1 file
    shift
    [ -e layout ] || umoci init --layout layout
    umoci new --image "layout:$tag"
    for file; do
        [ -e "$file" ] || echo "in $file" >"$file"
        tar -cf layer.tar "$file"
        umoci raw add-layer --image "layout:$tag" layer.tar
    done
}
push() { skopeo --insecure-policy copy --quiet --dest-tls-verify=false "${@:2}" "oci:layout:$1" "docker://$HOST/app:$1"; }
"#;

static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let checkout = folders.find(|it| it.join("Cargo.lock").exists()).unwrap();
    output(
        Command::new("bash")
            .args(["-c", FIND])
            .current_dir(checkout),
    )
});

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub struct Registry {
    /// `127.0.0.1:PORT`.
    pub host: String,
    /// Where it and the scripts run. Its blobs are in `storage`.
    pub folder: TempDir,
    server: Option<Child>,
}

impl Registry {
    pub fn start() -> Self {
        let mut registry = Self {
            host: String::new(),
            folder: TempDir::new().unwrap(),
            server: None,
        };
        registry.restart(&[]);
        registry
    }

    /// It keeps its images, and gets another port. `settings` are its environment.
    pub fn restart(&mut self, settings: &[(&str, &str)]) {
        self.stop();
        let at = |name| self.folder.path().join(name);
        let config = "{version: 0.1, http: {addr: '127.0.0.1:0'}, storage: {filesystem: {rootdirectory: storage}}}";
        fs::write(at("config.yml"), config).unwrap();
        let (mut command, log) = (Command::new(&*PROGRAM), File::create(at("log")).unwrap());
        (command.args(["serve", "config.yml"])).current_dir(&self.folder);
        command.env_clear().envs(settings.iter().copied());
        command.stdout(log.try_clone().unwrap()).stderr(log);
        self.server = Some(command.spawn().unwrap());
        let deadline = Instant::now() + Duration::from_secs(60);
        self.host = loop {
            let log = fs::read_to_string(at("log")).unwrap();
            let rest = log.split_once("listening on ").map(|it| it.1);
            if let Some((host, _)) = rest.and_then(|rest| rest.split_once(['"', ','])) {
                break host.into();
            }
            assert!(Instant::now() < deadline, "it did not start: {log}");
            std::thread::sleep(Duration::from_millis(20));
        };
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }

    /// Runs a script that may use [`HELPERS`] and `$HOST`, and gives its output.
    pub fn script(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-ec", &format!("{HELPERS}{script}")]);
        bash.env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        bash.envs(["HOME", "XDG_RUNTIME_DIR"].map(|name| (name, self.folder.path())));
        output(bash.env("HOST", &self.host).current_dir(&self.folder))
    }

    pub fn name(&self, tag: &str) -> String {
        format!("docker://{}/app:{tag}", self.host)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.stop();
    }
}
