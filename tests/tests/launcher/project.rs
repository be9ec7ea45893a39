//! A real build, as a user would do it with Docker.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use jumpjack_tests::{checkout, output_of, with_network};

use crate::launch::CommandExt;
use crate::outside::{self, REMOTE, serve_dns, serve_tcp};
use crate::unprivileged::Way;

const HEADER: &str = "static inline int answer(void) { return 42; }\n";

/// It borrows the compiler, make and git of this host, whose `/usr` the guest is to mount.
fn make_root(root: &Path) {
    for it in ["etc", "opt"] {
        fs::create_dir_all(root.join(it)).unwrap();
    }
    for it in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{it}"), root.join(it)).unwrap();
    }
    fs::copy(crate::roots::busybox_program(), root.join("opt/wget")).unwrap();
    fs::write(root.join("etc/passwd"), "ada:x:1000:1000::/tmp:/bin/sh\n").unwrap();
    fs::write(root.join("etc/group"), "ada:x:1000:\nstaff:x:50:ada\n").unwrap();
}

fn git(source: &Path, words: &str) -> String {
    output_of(
        Command::new("git")
            .args(words.split(' '))
            .current_dir(source),
    )
}

#[test]
fn a_c_project_is_built_and_tested_by_an_ordinary_user_and_its_results_stay_on_the_host() {
    Way::Fallback.test(|folder| {
        let source = folder.join("source");
        make_root(&folder.join("root"));
        output_of(Command::new("cp").arg("-r").arg(checkout().join("tests/projects/c")).arg(&source));
        git(&source, "init --quiet");
        fs::write(folder.join("resolv.conf"), "nameserver 127.0.0.53\n").unwrap();
        with_network(|| {
            let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{HEADER}", HEADER.len());
            outside::make(|| serve_tcp(REMOTE, 80, answer));
            serve_dns("127.0.0.53", 53, "packages.test");
            let options = "--rootfs root -v /usr:/usr:ro -v source:/src -w /src -u 1000 -e CI=1 --network user";
            let mut command = Way::Fallback.run_in(folder);
            let outcome = command.args(options.split(' ')).args(["--", "make", "-s", "test"]).outcome();
            assert_eq!(outcome.expect_code(0).stdout, "CI=1 as 1000 in 1000 50\n42\n");

            assert_eq!(fs::read_to_string(source.join("mapped")).unwrap(), "42");
            assert_eq!(output_of(Command::new(source.join("check")).current_dir(folder)), "42\n");
            assert_eq!(git(&source, "show HEAD:answer.h"), HEADER);
            assert_eq!(source.join("planted").metadata().unwrap().mode() & 0o6000, 0);
            assert_eq!(git(&source, "fsck --strict"), "");
            let owners = ["check", "answer.h", ".git/index"].map(|it| source.join(it).metadata().unwrap().uid());
            assert_eq!(owners, [rustix::process::geteuid().as_raw(); 3]);
        });
    });
}
