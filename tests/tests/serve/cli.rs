//! The AWS CLI, with the examples' zips on the runtimes that runtimes/build makes.

use std::fs;

use jumpjack_tests::{Server, Stage, checkout, kernel, names_in, output_of, runtime_root};
use serde_json::Value;

use crate::{SECRET, TOKEN, aws_python, check_with_boto3, shell, text, under_load};

fn aws(stage: &Stage, server: &Server, words: &str) -> Value {
    let mut command = aws_python(stage);
    (command.args("-m awscli --cli-read-timeout 600 lambda".split(' ')))
        .args(words.split(' '))
        .env("AWS_ENDPOINT_URL", format!("http://{}", server.address));
    let output = output_of(&mut command);
    serde_json::from_str(if output.is_empty() { "null" } else { &output }).unwrap()
}

fn greeting(stage: &Stage, server: &Server) -> String {
    let answer = aws(
        stage,
        server,
        r#"invoke --function-name hello --payload {"name":"Ada"} out"#,
    );
    let payload: Value = serde_json::from_slice(&fs::read(stage.path("out")).unwrap()).unwrap();
    assert!(answer["FunctionError"].is_null(), "{payload}");
    text(&payload["greeting"]).into()
}

/// Creates, calls, updates under load, restarts, and deletes. The second version ends with `addition`.
fn life(
    runtime: &str,
    (folder, file): (&str, &str),
    addition: &str,
    before_the_end: fn(&Stage, &Server),
) {
    Stage::here(|stage| {
        runtime_root(runtime);
        stage.link("kernel", kernel("microvm"));
        let source =
            fs::read_to_string(checkout().join("examples").join(folder).join(file)).unwrap();
        for (zip, source) in [
            ("1.zip", source.clone()),
            ("2.zip", source.replace("Hello", "Hi") + addition),
        ] {
            stage.write(file, source);
            shell(stage, &format!("zip -q {zip} {file}"));
        }
        let config = format!(
            "kernel = 'kernel'\ndefaults.concurrency = 1\nauth = {{ keys.DUMMY = '{SECRET}', tokens = ['{TOKEN}'] }}"
        );
        stage.write("serve.toml", config);
        let mut server = Server::start(stage, "--config serve.toml");
        let on_hello = |server: &Server, words: &str| {
            aws(stage, server, &format!("{words} --function-name hello"))
        };

        let create = format!(
            "create-function --runtime {runtime} --handler app.handler --zip-file fileb://1.zip \
             --role arn:aws:iam::000000000000:role/any --timeout 600 --memory-size 256"
        );
        let created = on_hello(&server, &create);
        assert_eq!(
            created["CodeSize"],
            stage.path("1.zip").metadata().unwrap().len()
        );
        on_hello(&server, "wait function-active-v2");
        assert_eq!(greeting(stage, &server), "Hello, Ada!");

        let seen = under_load(&server.address, ("hello", "greeting"), || {
            on_hello(&server, "update-function-code --zip-file fileb://2.zip");
            on_hello(&server, "wait function-updated-v2");
        });
        assert_eq!(seen, [["Hello, world!", "Hi, world!"]; 2]);
        on_hello(
            &server,
            "update-function-configuration --description Greets",
        );
        on_hello(&server, "wait function-updated");
        let before = on_hello(&server, "get-function-configuration");
        assert!(before["Description"] == "Greets" && before["CodeSha256"] != created["CodeSha256"]);

        server.stop();
        let mut server = Server::start(stage, "--config serve.toml");
        assert_eq!(on_hello(&server, "get-function")["Configuration"], before);
        assert_eq!(
            aws(stage, &server, "list-functions")["Functions"][0],
            before
        );
        assert_eq!(greeting(stage, &server), "Hi, Ada!");
        before_the_end(stage, &server);

        on_hello(&server, "delete-function");
        assert_eq!(
            aws(stage, &server, "list-functions")["Functions"],
            serde_json::json!([])
        );
        let store = server.events("listening")[0]["store"].clone();
        assert!(!names_in(text(&store)).contains(&"hello.json".into()));
    });
}

#[test]
fn a_python_zip_is_created_called_updated_under_load_kept_over_a_restart_and_deleted() {
    life("python3.13", ("python", "app.py"), "", |_, _| ());
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_python_zip_can_import_boto3() {
    life(
        "python3.13",
        ("python", "app.py"),
        "import boto3\n",
        |_, _| (),
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_nodejs_zip_has_the_same_life_and_streams() {
    life("nodejs22.x", ("nodejs", "app.mjs"), "", |stage, server| {
        aws(
            stage,
            server,
            "update-function-configuration --function-name hello --handler app.stream",
        );
        aws(
            stage,
            server,
            "wait function-updated-v2 --function-name hello",
        );
        check_with_boto3(stage, server, "countdown.py");
    });
}
