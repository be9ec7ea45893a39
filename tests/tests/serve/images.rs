//! Each kind of image, under `serve` and under `run`.

use std::fs;
use std::process::Command;

use jumpjack_tests::{
    Running, Server, Stage, busybox_folder, debian_kernel, kernel, output_of, programs, with_kvm,
};
use serde_json::json;

use crate::{function_error, shell, success, text};

/// A runtime in the shell, with a connection for each request. It asks twice, and first answers a stranger.
const BOOTSTRAP: &str = r#"#!/bin/sh
api=http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime
[ "$_HANDLER" != broken ] || exec wget -qO- --post-data '{"errorType": "Runtime.Broken", "errorMessage": "no handler"}' $api/init/error
while wget -qO /dev/null $api/invocation/next; do
    id=$(wget -SqO /tmp/event $api/invocation/next 2>&1 | sed -n 's/.*Aws-Request-Id: //p')
    wget -qO- --post-data 1 $api/invocation/stranger/response 2>/dev/null && exit 1
    disk=$(head -c 1 /disk-in-disguise 2>&1)
    wget -qO /dev/null --post-data "{\"by\": \"$0\", \"event\": $(cat /tmp/event), \"disk\": \"$disk\"}" $api/invocation/$id/response
done
"#;

/// The folder `root` has no mount points. `root.tar.gz` has a device too, and `root.ext4` a second bootstrap.
fn shell_function(stage: &Stage) {
    stage.write("bootstrap", BOOTSTRAP);
    let busybox = busybox_folder().join("bin/busybox");
    let script = format!(
        "mkdir -p root/bin root/var/task; cp {busybox:?} root/bin; install bootstrap root/var/task
         for name in sh wget sed cat head; do ln -s busybox root/bin/$name; done; chmod -R a+rX root
         cp -R root both; install -D bootstrap both/var/runtime/bootstrap; /sbin/mke2fs -q -t ext4 -d both root.ext4 16M
         tar -C root -cf root.tar .
         python3 -c 'import tarfile as t; i = t.TarInfo(\"disk-in-disguise\"); i.type, i.mode, i.devmajor = t.BLKTYPE, 0o666, 254
with t.open(\"root.tar\", \"a\") as a: a.addfile(i)'
         gzip root.tar"
    );
    shell(stage, &script);
    stage.link("kernel", kernel("microvm"));
}

#[test]
fn a_folder_a_tar_and_an_ext4_file_start_their_bootstraps() {
    with_kvm(shell_function, |stage| {
        stage.write(
            "serve.toml",
            "functions.broken = { image = 'root', handler = 'broken', warm = 0 }",
        );
        let flags = "--kernel kernel --config serve.toml --function folder=root --function tar=root.tar.gz --function ext4=root.ext4";
        let server = Server::start(stage, &format!("{flags} --timeout 10m"));
        for (function, folder, disk) in [
            ("folder", "task", "No such file"),
            ("tar", "task", "Permission denied"),
            ("ext4", "task", "No such file"),
        ] {
            let answer = success(server.client().invoke(function, &json!([1])));
            assert_eq!(
                (text(&answer["by"]), &answer["event"]),
                (&*format!("/var/{folder}/bootstrap"), &json!([1]))
            );
            assert!(text(&answer["disk"]).contains(disk), "{answer}");
        }
        assert_eq!(
            function_error(server.client().invoke("broken", &json!({}))),
            "Runtime.Broken: no handler"
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debians_kernel_serves_with_its_modules_and_runs_no_helper_of_the_images() {
    Stage::here(|stage| {
        shell_function(stage);
        stage.link("debian", debian_kernel("6.12"));
        // Running a file of no known format has Linux run modprobe, as root.
        let trap = r"mkdir root/sbin; printf '#!/bin/sh\necho root >/tmp/helper\n' >root/sbin/modprobe
            printf '\377\377\377\377' >root/odd; chmod 755 root/sbin root/sbin/modprobe root/odd
            sed -i '2i /odd; [ ! -e /tmp/helper ] || exit 9' root/var/task/bootstrap";
        shell(stage, trap);
        let mut server = Server::start(
            stage,
            "--kernel debian/vmlinuz --modules debian/modules --function f=root --timeout 10m",
        );
        success(server.client().invoke("f", &json!({})));
        assert_eq!(server.events("sandbox_ready")[0]["randomization"], "kaslr");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn an_image_that_cannot_run_fails_the_start_with_its_cause() {
    let set_up = |stage: &Stage| {
        shell_function(stage);
        shell(
            stage,
            "mkdir empty; cp -R root private; chmod 700 private/var/task/bootstrap; head -c 100000 root.ext4 >cut.ext4",
        );
        stage.write("ends.toml", "defaults.command = ['sh', '-c', 'exit 4']");
    };
    with_kvm(set_up, |stage| {
        for (flags, cause) in [
            (
                "empty",
                "none of /var/task/bootstrap, /opt/bootstrap, /var/runtime/bootstrap",
            ),
            ("private", "chmod -R a+rX"),
            ("cut.ext4", "the root image is damaged"),
            ("root --config ends.toml", "exit status 4"),
            ("root --handler broken", "Runtime.Broken"),
        ] {
            let outcome = Running::spawn(
                stage,
                "",
                &mut Server::command(stage, &format!("--kernel kernel --function f={flags}")),
            )
            .wait();
            let is_clear = outcome
                .log
                .starts_with("error: cannot start the function \"f\"")
                && outcome.log.contains(cause);
            assert!(outcome.status == Some(1) && is_clear, "{outcome}");
        }
    });
}

#[test]
fn run_takes_a_container_image_with_its_environment_and_converts_equal_content_once() {
    Stage::here(|stage| {
        shell_function(stage);
        let script = "umoci init --layout oci; umoci new --image oci:base; umoci insert --rootless --image oci:base root /
            umoci config --image oci:base --tag app --config.env FROM=image; tar -C oci -cf oci.tar .; cp oci.tar copy.tar; cp -a root twin";
        shell(stage, script);
        let run = |image: &str| {
            let mut command = Command::new(&programs().launcher);
            command.args([
                "run",
                "--kernel",
                "kernel",
                "--rootfs",
                image,
                "--",
                "sh",
                "-c",
                "echo $FROM >/new; cat /new",
            ]);
            output_of(command.current_dir(stage.folder()))
        };
        assert_eq!([run("oci.tar:app"), run("root.tar.gz")], ["image\n", "\n"]);

        // The images are converted in the order of the names, and the last stops the start.
        let convert = |functions: &str| {
            let mut command = Server::command(
                stage,
                &format!("--kernel kernel {functions} --function z=absent"),
            );
            let outcome = Running::spawn(
                stage,
                "",
                command.env("XDG_CACHE_HOME", stage.path("cache")),
            )
            .wait();
            assert!(outcome.log.contains("\"absent\""), "{outcome}");
            shell(stage, "find cache -name disk.ext4 -printf '%p %i\n' | sort")
        };
        let first = convert("--function a=oci.tar:app --function b=root");
        assert_eq!(first.lines().count(), 2);
        assert_eq!(
            convert("--function a=copy.tar:app --function b=twin"),
            first
        );
        fs::write(stage.path("twin/bin/new"), "").unwrap();
        assert_eq!(
            convert("--function a=copy.tar:base --function b=twin")
                .lines()
                .count(),
            4
        );
    });
}
