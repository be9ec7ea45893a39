//! Bad input, and a data folder that is hostile.

use std::fs;

use jumpjack_tests::volume::{attach, copy_in, volume};
use jumpjack_tests::{Stage, names_in, shell};

use crate::{fill_and_stop, refuses, with_volume};

#[test]
fn a_volume_that_cannot_be_made_leaves_nothing() {
    Stage::here(|stage| {
        shell(stage, "mkdir data; mkfifo fifo; touch empty");
        for (words, cause) in [
            ("--size 5T --data data", "from 1M to 4T"),
            ("--size 4M --data data", "its journal needs"),
            ("--size 8M --data .", "is not trusted, but holds"),
            ("--size 8M --data empty", "give a folder"),
            ("--size 8M --data data --from fifo", "neither a file nor"),
            (
                "--size 8M --data data --backup backup.example:1",
                "--registry",
            ),
            (
                "--size 8M --data data --registry http://etcd.example:2379",
                "use https",
            ),
            (
                "--size 8M --data data --registry etcd.example:2379",
                "neither http nor",
            ),
            (
                "--size 8M --data data --registry https://127.0.0.1:1 --registry-ca empty",
                "holds no certificate",
            ),
        ] {
            refuses(stage, &format!("volume create db {words}"), cause);
            assert!(names_in(stage.path("data")).is_empty(), "{words}");
            assert_eq!(
                shell(stage, "ls -A state/jumpjack/volumes 2>/dev/null || true"),
                "",
                "{words}"
            );
        }
    });
}

#[test]
fn nothing_replaces_a_volume_its_key_or_another_file() {
    with_volume(|stage, []| {
        fill_and_stop(stage, 1);
        let script = "cp state/*/volumes/db/key key; cp key data/key; sed 's/\"format\": 1/\"format\": 2/' key >later
            sed 's/\"secret\": \"./\"secret\": \"x/' key >typo";
        shell(stage, script);
        let _attached = attach(stage, "");
        for (words, cause) in [
            (
                "volume create db --size 8M --data data",
                "has one of that name",
            ),
            (
                "volume join db --key key --data other",
                "has one of that name",
            ),
            (
                "volume join other --key key --data other",
                "is the key of volume \"db\"",
            ),
            (
                "volume backup db --key data/key --data data --listen 127.0.0.1:0",
                "is not trusted, but holds",
            ),
            (
                "volume backup db --key later --data other --listen 127.0.0.1:0",
                "it has format 2",
            ),
            (
                "volume backup db --key typo --data other --listen 127.0.0.1:0",
                "no volume's key: see line 5",
            ),
            (
                "volume backup db --data data --listen 127.0.0.1:0",
                "another member is using",
            ),
            (
                "volume backup db --data other --listen nowhere",
                "cannot listen",
            ),
            ("volume recover db --output key", "exists"),
            ("volume recover db --output data/out", "is not encrypted"),
            ("volume recover db --output out", "another member is using"),
            (
                "volume recover db --accept-rollback",
                "another member is using",
            ),
            (
                "volume members db --remove 127.0.0.1:1",
                "none of its backups",
            ),
            ("volume status dbb", "there is no volume \"dbb\""),
        ] {
            refuses(stage, words, cause);
        }
        assert!(volume(stage, "status db").contains("serving"));
    });
}

#[test]
fn a_copy_that_is_a_link_or_a_fifo_is_not_written_to() {
    with_volume(|stage, []| {
        let copy = copy_in(stage, "data").display().to_string();
        stage.write("victim", "precious");
        for plant in ["ln -s ../victim", "ln victim", "mkfifo"] {
            shell(stage, &format!("rm {copy}; {plant} {copy}"));
            for words in [
                "attach db --socket s",
                "backup db --data data --listen 127.0.0.1:0",
                "recover db --accept-rollback",
            ] {
                refuses(
                    stage,
                    &format!("volume {words}"),
                    "it is a link, or no regular file",
                );
            }
        }
        assert_eq!(fs::read(stage.path("victim")).unwrap(), b"precious");
    });
}
