//! The reader and its export, with real clients and a real web server.

use std::fs;

use jumpjack_tests::verified::{Attached, empty_cache, jumpjack};
use jumpjack_tests::{Nginx, eventually, status_field};

use crate::{assert_refused, in_folder, shell, with_app};

#[test]
fn libnbd_and_qemu_read_it_from_nginx_and_cannot_write() {
    with_app(|stage, disk| {
        let nginx = Nginx::start(stage, false);
        let attached = Attached::start(stage, &format!("verified:http://{}/app", nginx.address));
        let script = format!(
            "uri='{}'; nbdinfo --list $uri; nbdinfo --is read-only $uri
            nbdcopy $uri - | cmp - app.ext4; nbdcopy --request-size=33554432 $uri large; cmp large app.ext4
            qemu-img compare -f raw -F raw $uri app.ext4
            if qemu-io -f raw -c 'write 0 512' $uri; then exit 1; fi",
            attached.uri()
        );
        assert!(shell(stage, &script).contains(&format!("export-size: {}", disk.len())));
        assert_eq!(
            attached.client().read(4090, 4100).unwrap(),
            disk[4090..8190]
        );
    });
}

#[test]
fn https_needs_a_certificate_that_this_host_trusts() {
    with_app(|stage, disk| {
        shell(stage, "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            for ca in ca stranger; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
            openssl req -x509 $key -subj /CN=store -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
                -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE");
        let nginx = Nginx::start(stage, true);
        let trusting = |action: &str, authority: &str| {
            let image = format!("verified:https://localhost:{}/app", nginx.address.port());
            let mut command = jumpjack(stage, &format!("image {action} {image} --trust key.pub"));
            command
                .env("SSL_CERT_FILE", stage.path(authority))
                .env_remove("SSL_CERT_DIR");
            command
        };
        assert_refused(&mut trusting("pull", "stranger.crt"), "certificate");
        assert!(
            Attached::spawn(stage, trusting("attach", "ca.crt"))
                .client()
                .read_all()
                .unwrap()
                == disk
        );
    });
}

#[test]
fn the_reader_is_confined_and_starts_again_on_the_same_socket() {
    with_app(|stage, disk| {
        let mut attached = Attached::start(stage, &in_folder(stage, "app"));
        for _ in 0..3 {
            assert!(attached.client().read_all().unwrap() == disk);
            let reader = attached.reader();
            assert_eq!(
                ["Seccomp", "NoNewPrivs"].map(|it| status_field(reader, it)),
                ["2", "1"]
            );
            let capabilities = u64::from_str_radix(&status_field(reader, "CapPrm"), 16).unwrap();
            assert_eq!(capabilities & !2, 0);
            empty_cache(stage);
            shell(stage, &format!("kill -9 {reader}"));
            eventually("another runs", || {
                (attached.reader() != reader).then_some(())
            });
        }
        attached.await_message("its reader starts again: it ended (signal: 9");

        // Only Landlock keeps it from following this link.
        assert!(attached.client().read(0, 512).is_some());
        shell(
            stage,
            "mv store/app/1/disk.blocks outside; ln -s $PWD/outside store/app/1/disk.blocks",
        );
        assert_eq!(
            attached.client().read_all().is_none(),
            jumpjack_sandbox::has_landlock()
        );
    });
}

#[test]
fn a_socket_that_was_left_is_replaced_and_nothing_else_is() {
    with_app(|stage, disk| {
        let image = in_folder(stage, "app");
        let attach = |socket: &str| {
            jumpjack(
                stage,
                &format!("image attach {image} --trust key.pub --socket {socket}"),
            )
        };
        let mut first = Attached::start(stage, &image);
        let socket = first.socket.display().to_string();
        assert_eq!(shell(stage, &format!("stat -c %a {socket}")), "600\n");
        for taken in [&socket, "app.ext4"] {
            assert_refused(&mut attach(taken), "another server or a file has that name");
        }
        assert!(fs::read(stage.path("app.ext4")).unwrap() == disk);
        first.running.child.kill().unwrap();
        eventually("its reader has ended", || {
            std::os::unix::net::UnixStream::connect(&socket).err()
        });
        first.running = jumpjack_tests::Running::spawn(stage, "second.", &mut attach(&socket));
        first.await_message(" is on ");
        assert!(first.client().read_all().unwrap() == disk);
    });
}
