//! boto3, with the server started as a user starts it: where KVM cannot boot Linux, it falls back by itself.

use std::process::Command;

use jumpjack_tests::{Server, Stage, checkout, names_in, output_of, python_example};

use crate::{assert_refusal, go_function};

const SECRET: &str = "a-dummy-secret-for-tests";
const TOKEN: &str = "a-dummy-token-for-tests";

#[test]
fn boto3_signs_calls_to_python_on_awslambdaric_and_go_from_an_oci_image() {
    Stage::here(|stage| {
        go_function(stage);
        python_example(stage);
        let folder = checkout().join("tests/clients/boto3");
        let find_python =
            ". scripts/lib/common.sh; python_with tests/clients/boto3/requirements.txt";
        let python = output_of(
            Command::new("bash")
                .args(["-ec", find_python])
                .current_dir(checkout()),
        );
        let config = format!(
            "kernel = 'kernel'\ndefaults.timeout = '10m'\nauth = {{ keys.DUMMY = '{SECRET}', tokens = ['{TOKEN}'] }}\n\
             [functions.python]\nimage = 'python'\n[functions.go]\nimage = 'go'\n"
        );
        stage.write("serve.toml", config);
        let mut server = Server::start(stage, "--config serve.toml");

        let mut boto3 = Command::new(python.trim());
        boto3
            .arg(folder.join("check.py"))
            .arg(format!("http://{}", server.address));
        boto3
            .env_clear()
            .env("HOME", stage.folder())
            .env("AWS_EC2_METADATA_DISABLED", "true");
        boto3
            .env("AWS_ACCESS_KEY_ID", "DUMMY")
            .env("AWS_SECRET_ACCESS_KEY", SECRET);
        assert_eq!(output_of(&mut boto3), "checked\n");

        let get = |path: &str, headers: &str| {
            server
                .client()
                .request(&format!("GET {path}"), headers, b"")
        };
        assert_eq!(get("/health", "").status, 200);
        assert_refusal(
            &get("/metrics", ""),
            403,
            "MissingAuthenticationTokenException",
        );
        assert_refusal(
            &get("/metrics", &format!("Authorization: Bearer {SECRET}\r\n")),
            403,
            "UnrecognizedClientException",
        );
        assert_eq!(
            get("/metrics", &format!("Authorization: Bearer {TOKEN}\r\n")).status,
            200
        );
        let old = "X-Amz-Date: 20200101T000000Z\r\nAuthorization: AWS4-HMAC-SHA256 \
                   Credential=DUMMY/20200101/x/lambda/aws4_request, SignedHeaders=host, Signature=0\r\n";
        assert!(get("/metrics", old).text.contains("expired"));

        server.stop();
        let printed: Vec<_> = server
            .events("output")
            .iter()
            .map(|line| line["text"].clone())
            .collect();
        assert!(
            printed.contains(&"later".into()) && !printed.contains(&"dry".into()),
            "{printed:?}"
        );
        let outcome = server.running.outcome();
        assert!(
            ![SECRET, TOKEN]
                .iter()
                .any(|secret| outcome.to_string().contains(secret))
        );
        assert!(names_in(stage.local("state")).is_empty());
    });
}
