//! The tarball, the Debian package and `cargo install`, far from the checkout and without root; and the runtimes' roots.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_tests::{busybox_folder, checkout, kernel, output_of, programs};
use tempfile::TempDir;

const NOBODY: u32 = 65534;
const PROGRAMS: [&str; 3] = ["jumpjack", "jumpjack-vmm", "jumpjack-jailer"];
const LAYOUT: &str =
    "grep -m 1 ' _text$' /proc/kallsyms; grep -m 20 ' T __x64_sys_' /proc/kallsyms";

/// A home with nothing in it.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let home = TempDir::with_prefix("a newcomer").unwrap();
        fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
        for name in [".cache", "work"] {
            fs::create_dir(home.path().join(name)).unwrap();
            chown(home.path().join(name), Self::id(), Self::id()).unwrap();
        }
        Self(home)
    }

    fn id() -> Option<u32> {
        rustix::process::geteuid().is_root().then_some(NOBODY)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.path("work"))
            .env("HOME", self.path(""));
        command
            .env("PATH", "/usr/bin:/bin")
            .env_remove("XDG_CACHE_HOME");
        if let Some(id) = Self::id() {
            command.uid(id).gid(id);
        }
        command
    }

    #[track_caller]
    fn assert_randomizes(&self, prefix: &Path, options: &[PathBuf]) {
        let boot = || {
            let mut command = self.command(prefix.join("bin/jumpjack"));
            output_of(
                command
                    .arg("run")
                    .args(options)
                    .args(["--", "sh", "-c", LAYOUT]),
            )
        };
        let [first, second] = [boot(), boot()];
        let order =
            |layout: &str| -> Vec<_> { layout.lines().map(|line| line[19..].to_owned()).collect() };
        assert!(
            first.starts_with("ffffffff") && order(&first).len() == 21,
            "{first}"
        );
        assert_ne!(order(&first), order(&second));
    }

    /// Every flag of `--help` is in the man page and in each shell's completions.
    fn assert_documented(&self, prefix: &Path, zsh_folder: &str) {
        let share = prefix.join("share");
        let topics = [
            ("jumpjack", Some("run")),
            ("jumpjack-vmm", None),
            ("jumpjack-jailer", None),
        ];
        for (program, action) in topics {
            let help = output_of(
                self.command(prefix.join("bin").join(program))
                    .args(action)
                    .arg("--help"),
            );
            let page = [program]
                .into_iter()
                .chain(action)
                .collect::<Vec<_>>()
                .join("-");
            let page =
                output_of(Command::new("zcat").arg(share.join(format!("man/man1/{page}.1.gz"))));
            let completions = [
                format!("bash-completion/completions/{program}"),
                format!("zsh/{zsh_folder}/_{program}"),
                format!("fish/vendor_completions.d/{program}.fish"),
            ];
            let texts = completions.map(|file| fs::read_to_string(share.join(file)).unwrap());
            let flags = help
                .lines()
                .filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
            let flags: Vec<_> = flags.collect();
            assert!(flags.len() > 10, "{help}");
            for text in texts.into_iter().chain([page.replace("\\-", "-")]) {
                assert!(
                    flags.iter().all(|flag| text.contains(flag)),
                    "{flags:?}: {text}"
                );
            }
        }
        let complete = ". \"$1\"; COMP_WORDS=(jumpjack-vmm --allow); COMP_CWORD=1; \
                        $(complete -p jumpjack-vmm | grep -o '_jump[a-z_-]*') jumpjack-vmm --allow ''; echo $COMPREPLY";
        let script = share.join("bash-completion/completions/jumpjack-vmm");
        assert_eq!(
            output_of(
                self.command("bash")
                    .args(["-c", complete, "bash"])
                    .arg(script)
            ),
            "--allow-path\n"
        );

        let notice = |name| fs::read_to_string(share.join("doc/jumpjack").join(name)).unwrap();
        assert!(
            notice("copyright").contains("Linux 6.12.")
                && notice("THIRD-PARTY").contains("kvm-ioctls")
        );
        let virtiofsd = notice("THIRD-PARTY-virtiofsd");
        for words in [
            "= virtiofsd v1.",
            "= vhost-user-backend v",
            "Apache License",
        ] {
            assert!(virtiofsd.contains(words), "{words}");
        }
    }

    /// The doctor has run those copies to learn their versions.
    fn assert_has_helpers(&self, prefix: &Path) {
        let mut doctor = self.command(prefix.join("bin/jumpjack"));
        let report = output_of(doctor.arg("doctor"));
        for name in ["virtiofsd", "passt"] {
            let own = prefix.join("libexec/jumpjack").join(name);
            let line = format!("ok    {name:<13} {:?}", own.canonicalize().unwrap());
            assert!(report.contains(&line), "{report}");
        }
        let source = jumpjack_tests::names_in(prefix.join("share/doc/jumpjack/passt-source"));
        assert!(
            source.iter().any(|it| it.contains(".orig.tar")),
            "{source:?}"
        );
    }
}

#[test]
fn every_man_page_has_statuses_and_examples_with_real_flags() {
    let prefix = TempDir::new().unwrap();
    let mut manuals = Command::new(&programs().launcher);
    output_of(manuals.arg("manuals").arg(prefix.path()));
    let folder = prefix.path().join("share/man/man1");
    let pages = jumpjack_tests::names_in(&folder);
    assert!(pages.contains(&"jumpjack-kernel-inspect.1".into()));
    for name in pages {
        let page = fs::read_to_string(folder.join(&name)).unwrap();
        for start in ["\n.SH \"EXIT STATUS\"\n.TP\n", "\n.SH EXAMPLES\n.PP\n"] {
            assert_eq!(page.matches(start).count(), 1, "{name}: {start}");
        }
    }

    // The launcher's own tests parse its examples, but these two programs do without clap.
    let help = [&programs().monitor, &programs().jailer]
        .map(|program| output_of(Command::new(program).arg("--help")))
        .concat();
    for program in &PROGRAMS[1..] {
        let page = fs::read_to_string(folder.join(format!("{program}.1"))).unwrap();
        let page = page.replace("\\-", "-").replace("\\\\\n", "");
        let (_, examples) = page.split_once(".SH EXAMPLES").unwrap();
        let lines = examples.lines().filter(|line| line.starts_with(program));
        let words = lines.flat_map(str::split_whitespace);
        let flags: Vec<_> = words.filter(|word| word.starts_with("--")).collect();
        assert!(!flags.is_empty(), "{examples}");
        for flag in flags {
            assert!(help.contains(&format!("{flag} ")), "{program} {flag}");
        }
    }
}

#[test]
fn each_runtime_root_runs_handlers_against_a_mock_api() {
    output_of(Command::new("python3").arg(checkout().join("runtimes/check.py")));
}

/// A throw-away system for dpkg: BusyBox, with a systemd that only notes what it is asked.
struct System<'a> {
    user: &'a User,
    root: PathBuf,
}

impl<'a> System<'a> {
    fn new(user: &'a User, deb: &str) -> Self {
        // The host's records of what the package depends on let dpkg check those versions.
        let script = r#"cp -R "$1" "$2"; cd "$2"
            mkdir -p run/systemd/system var/lib/dpkg/info var/lib/dpkg/updates
            for name in $(dpkg-deb --field "$3" Depends | sed 's/([^)]*)//g; s/,//g'); do
                dpkg-query --status "$name:amd64"; echo; touch "var/lib/dpkg/info/$name:amd64.list"
            done >var/lib/dpkg/status
            echo 1 >var/lib/dpkg/info/format
            for name in systemctl deb-systemd-invoke; do
                printf '#!/bin/sh\necho "$*" >>/asked\n' >usr/bin/$name; chmod +x usr/bin/$name
            done"#;
        let root = user.path("system");
        let mut make = Command::new("sh");
        make.args(["-ec", script, "sh"]).arg(busybox_folder());
        output_of(make.arg(&root).arg(deb));
        if let Some(id) = User::id() {
            let owner = format!("{id}:{id}");
            output_of(Command::new("chown").args(["-hR", &owner]).arg(&root));
        }
        Self { user, root }
    }

    /// The root of a user namespace can change nothing of the host's.
    fn as_root(&self, program: &str) -> Command {
        let mut command = self.user.command("unshare");
        command.env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin");
        command.args(["--map-root-user", program]);
        command
    }

    fn run(&self, script: &str) -> String {
        let mut chroot = self.as_root("chroot");
        output_of(chroot.arg(&self.root).args(["sh", "-ec", script]))
    }

    fn dpkg(&self, arguments: &[&str]) -> String {
        let mut dpkg = self.as_root("dpkg");
        dpkg.arg("--root").arg(&self.root);
        output_of(dpkg.arg("--log=/dev/null").args(arguments))
    }

    /// What systemd has been asked since the last look.
    fn asked(&self) -> String {
        self.run("touch /asked; cat /asked; rm /asked")
    }
}

#[test]
fn the_debian_package_passes_lintian_and_is_installed_upgraded_and_purged() {
    const UNIT: &str = "jumpjack-serve.service";
    let user = User::new();
    let made =
        output_of(Command::new(checkout().join("scripts/package")).arg(user.path("downloads")));
    let [tarball, deb] = made.lines().collect::<Vec<_>>()[..] else {
        panic!("{made}")
    };
    let listed = output_of(user.command("tar").args(["-tf", tarball]));
    assert!(listed.contains(&format!("/lib/systemd/system/{UNIT}\n")));
    let mut lintian = user.command("lintian");
    lintian.args(["--fail-on", "error,warning", deb]);
    assert_eq!(output_of(&mut lintian), "");

    let system = System::new(&user, deb);
    let files = || system.run("find / ! -type d ! -path '/var/lib/dpkg/*' | sort");
    let before = files();
    system.dpkg(&["--install", deb]);
    let status = system.dpkg(&["--status", "jumpjack"]);
    assert!(status.contains("Status: install ok installed"), "{status}");
    assert_eq!(system.asked(), "--system daemon-reload\n");
    assert!(system.run("jumpjack --version").starts_with("jumpjack "));
    assert!(
        system
            .run("containerd-shim-jumpjack-v2 -v")
            .starts_with("containerd-shim-jumpjack-v2 ")
    );
    let mut crun = user.command(system.root.join("usr/libexec/jumpjack/crun"));
    // Even for this it makes its state folder, and /run is not the user's.
    crun.arg("--root").arg(user.path("work"));
    assert!(output_of(crun.arg("--version")).contains("+SECCOMP"));
    let mut build = user.command(system.root.join("usr/share/jumpjack/runtimes/build"));
    assert!(output_of(build.arg("--help")).contains("python3.13"));

    let analyze = |arguments: &[&str]| {
        let mut analyze = user.command("systemd-analyze");
        analyze.arg("--root").arg(&system.root).args(arguments);
        let output = analyze.arg(UNIT).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    system.run("printf '[Unit]\\nDefaultDependencies=no\\n' >/lib/systemd/system/sysinit.target");
    assert_eq!(analyze(&["verify", "--man=no"]), "");
    analyze(&["security", "--offline=true", "--threshold=45"]);

    // What an operator and a running service leave behind.
    system.run(&format!(
        "rm /lib/systemd/system/sysinit.target
        wants=/etc/systemd/system/multi-user.target.wants
        mkdir -p $wants /etc/jumpjack /var/lib/jumpjack /var/cache/jumpjack
        ln -s /lib/systemd/system/{UNIT} $wants
        cp /usr/share/jumpjack/serve.toml /etc/jumpjack
        touch /var/lib/jumpjack/store /var/cache/jumpjack/image"
    ));
    let in_use = files();
    system.dpkg(&["--install", deb]);
    assert_eq!(
        system.asked(),
        format!("--system daemon-reload\ntry-restart {UNIT}\n")
    );
    assert_eq!(files(), in_use);
    assert_eq!(system.dpkg(&["--verify", "jumpjack"]), "");

    system.dpkg(&["--remove", "jumpjack"]);
    assert_eq!(
        system.asked(),
        format!("stop {UNIT}\n--system daemon-reload\n")
    );
    system.run("test -e /var/lib/jumpjack/store; test ! -e /usr/bin/jumpjack");
    system.dpkg(&["--purge", "jumpjack"]);
    system.run("rm /etc/jumpjack/serve.toml");
    assert_eq!(files(), before);
}

/// The tracked files as they are now, in one commit. Cargo cannot fetch from a shallow checkout.
fn repository() -> PathBuf {
    let script = "rm -rf target/repository; mkdir -p target/repository
        git ls-files -z | tar --null -T - -c | tar -C target/repository -x; cd target/repository
        git init -q; git add -f .; git -c user.name=test -c user.email=test@localhost commit -q --no-gpg-sign -m Files";
    output_of(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(checkout()),
    );
    checkout().join("target/repository")
}

/// One user tries all three, so that the emulated host's kernel is fetched once.
#[test]
#[ignore = "scripts/test --long runs it"]
fn each_way_of_installing_boots_randomized_guests() {
    let user = User::new();
    let made =
        output_of(Command::new(checkout().join("scripts/package")).arg(user.path("downloads")));
    let [tarball, deb] = made.lines().collect::<Vec<_>>()[..] else {
        panic!("{made}")
    };

    output_of(user.command("tar").args(["-xf", tarball]));
    let name = Path::new(tarball.trim_end_matches(".tar.gz"))
        .file_name()
        .unwrap();
    output_of(user.command("dpkg-deb").args(["--extract", deb, "deb"]));
    assert_eq!(
        output_of(user.command("dpkg-deb").args(["--field", deb, "Package"])),
        "jumpjack\n"
    );
    let depends = output_of(user.command("dpkg-deb").args(["--field", deb, "Depends"]));
    for package in ["libc6", "libseccomp2", "libcap-ng0"] {
        let mut words = depends.split([' ', ',', '\n']);
        assert!(words.any(|word| word == package), "{depends}");
    }
    let unpacked = [
        (user.path("work").join(name), "site-functions"),
        (user.path("work/deb/usr"), "vendor-completions"),
    ];
    for (prefix, zsh_folder) in unpacked {
        user.assert_documented(&prefix, zsh_folder);
        user.assert_has_helpers(&prefix);
        user.assert_randomizes(&prefix, &[]);
        for (name, program) in [
            ("firecracker", "jumpjack-vmm"),
            ("jailer", "jumpjack-jailer"),
        ] {
            let file = prefix.join("lib/jumpjack").join(name);
            assert!(file.symlink_metadata().unwrap().is_file());
            let version = |program| output_of(user.command(program).arg("--version"));
            assert_eq!(version(file), version(prefix.join("bin").join(program)));
        }
        let mut doctor = user.command(prefix.join("bin/jumpjack"));
        let report = output_of(doctor.args(["doctor", "--self-test"]));
        assert!(report.ends_with("Every check passed.\n"), "{report}");
    }

    // This builds without the checkout's settings and so with dynamic linking.
    let mut install = Command::new(env!("CARGO"));
    install.args([
        "install",
        "--locked",
        "--git",
        &format!("file://{}", repository().display()),
    ]);
    // The optimized build is what the packages above hold, and a second one would take minutes.
    install
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16");
    install.args(PROGRAMS).arg("--root").arg(user.path("cargo"));
    output_of(
        install
            .arg("--target-dir")
            .arg(checkout().join("target/installed"))
            .current_dir(user.path("")),
    );
    fs::copy(kernel("microvm"), user.path("kernel")).unwrap();
    output_of(
        Command::new("cp")
            .arg("-R")
            .arg(busybox_folder())
            .arg(user.path("root")),
    );
    output_of(
        Command::new("chmod")
            .args(["-R", "go+rX"])
            .args(["cargo", "kernel", "root"].map(|name| user.path(name))),
    );
    let options = [
        "--kernel".into(),
        user.path("kernel"),
        "--rootfs".into(),
        user.path("root"),
    ];
    user.assert_randomizes(&user.path("cargo"), &options);
}
