//! The two examples, by their own config file.

use jumpjack_tests::{Server, Stage, build_go, checkout, kernel, shell, with_kvm};
use serde_json::{Value, json};

use crate::{function_error, success};

fn set_up(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    for name in ["objects", "filter"] {
        build_go(
            &format!("examples/replicated/{name}"),
            &stage.path(&format!("images/{name}/var/task/bootstrap")),
        );
    }
    let script = r#"hex() { od -An -v -tx1 | tr -d ' \n'; }
        openssl genpkey -algorithm ed25519 -out owner; openssl pkey -in owner -pubout -outform DER | tail -c 32 | hex >key
        for signed in 1:old 2:new; do printf $signed >text; openssl pkeyutl -sign -inkey owner -rawin -in text | hex >$signed; done"#;
    shell(
        stage,
        &format!(
            "cp {}/examples/replicated/serve.toml .; {script}",
            checkout().display()
        ),
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_store_keeps_the_latest_signed_version_and_the_filter_its_connections_through_a_kill() {
    with_kvm(set_up, |stage| {
        let start = || Server::start(stage, "--config serve.toml --kernel kernel");
        let read = |name: &str| std::fs::read_to_string(stage.path(name)).unwrap();
        let object = |version: u8, value: &str, signed: &str| json!({"key": read("key"), "version": version, "value": value, "signature": read(signed)});
        let judge = |server: &Server, [from, to]: [&str; 2], flag: &str| {
            let packet = json!({"protocol": "tcp", "from": from, "to": to, "flag": flag});
            success(server.client().invoke("filter", &packet))["pass"] == true
        };
        let (out, back) = (
            ["10.0.0.1:5000", "192.0.2.1:443"],
            ["192.0.2.1:443", "10.0.0.1:5000"],
        );

        let server = start();
        let store = |event: Value| server.client().invoke("objects", &event);
        assert_eq!(success(store(json!({"key": read("key")}))), Value::Null);
        success(store(object(2, "new", "2:new")));
        assert!(
            function_error(store(object(1, "old", "1:old")))
                .contains("version 2 is stored already")
        );
        assert!(function_error(store(object(3, "forged", "2:new"))).contains("signature"));
        assert_eq!(
            [(back, "syn"), (out, ""), (out, "syn")].map(|it| judge(&server, it.0, it.1)),
            [false, false, true]
        );

        drop(server);
        let server = start();
        assert_eq!(
            ["", "rst", ""].map(|flag| judge(&server, back, flag)),
            [true, true, false]
        );
        assert_eq!(
            success(
                server
                    .client()
                    .invoke("objects", &json!({"key": read("key")}))
            ),
            object(2, "new", "2:new")
        );
    });
}
