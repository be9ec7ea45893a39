//! Debian's etcd as the registry.

use std::thread;

use jumpjack_tests::output_of;
use jumpjack_tests::verified::{Attached, jumpjack};
use jumpjack_tests::volume::{
    BackupHost, attach, await_status, make_certificates, start_etcd, status, volume,
    with_room_for_etcd,
};

use crate::{BLOCK, assert_holds, fill, refuses, stop};

const ETCD: &str = "127.0.0.1:2379";

#[test]
fn another_host_takes_over_with_only_the_key_and_the_data_goes_on_without_etcd() {
    with_room_for_etcd(|stage| {
        let (flags, host) = (
            make_certificates(stage, "127.0.0.1"),
            BackupHost::new("backup"),
        );
        let etcd = start_etcd(stage, ETCD.parse().unwrap());
        // The first endpoint is down.
        let create = format!(
            "create db --size 2M --raw --data data --backup {} --registry https://127.0.0.1:1,https://{ETCD}",
            host.address
        );
        for lacking in [
            "--registry-ca ca.crt",
            "--registry-cert etcd.crt --registry-key etcd.key",
        ] {
            refuses(
                stage,
                &format!("volume {create} {lacking}"),
                "etcd does not answer",
            );
        }
        volume(stage, &format!("{create} {flags}"));
        let (backup, first) = (host.start(stage), attach(stage, ""));
        fill(&first, 1);

        drop(etcd);
        fill(&first, 2);
        assert_holds(&first, 2);
        assert_eq!(status(stage)["state"], "serving");
        refuses(stage, "volume attach db --socket s", "etcd does not answer");
        let _etcd = start_etcd(stage, ETCD.parse().unwrap());

        let elsewhere = |words: &str| {
            let mut command = jumpjack(stage, &format!("volume {words}"));
            command.env("XDG_STATE_HOME", stage.path("elsewhere"));
            command
        };
        output_of(&mut elsewhere(&format!(
            "join db --key state/jumpjack/volumes/db/key --data other {flags}"
        )));
        let mut client = first.client();
        client.write(0, &[7; BLOCK]).unwrap();
        let second = Attached::spawn(stage, elsewhere("attach db"));
        assert!(client.flush().is_err());
        assert_holds(&second, 2);
        let status = await_status(stage, "/state", "elsewhere");
        assert!(
            status["primary"].as_str().unwrap().ends_with("/other"),
            "{status}"
        );
        fill(&second, 3);
        stop(second);

        // After a clean stop, no member's memory is needed.
        drop((first, backup));
        let _backup = host.start(stage);
        assert_holds(&attach(stage, ""), 3);
    });
}

#[test]
fn a_lone_volumes_flush_waits_for_etcd() {
    with_room_for_etcd(|stage| {
        let etcd = start_etcd(stage, ETCD.parse().unwrap());
        volume(
            stage,
            &format!("create db --size 2M --raw --data data --registry http://{ETCD}"),
        );
        let attached = attach(stage, "");
        drop(etcd);
        let _etcd = thread::scope(|scope| {
            let socket = &attached.socket;
            let flush = scope.spawn(move || {
                let mut client = jumpjack_tests::NbdClient::connect(socket);
                client
                    .write(0, &vec![1; crate::SIZE])
                    .and_then(|()| client.flush())
                    .unwrap();
            });
            await_status(stage, "/state", "waiting");
            assert_holds(&attached, 1);
            assert!(!flush.is_finished());
            start_etcd(stage, ETCD.parse().unwrap())
        });
        drop(attached);
        assert_holds(&attach(stage, ""), 1);
    });
}
