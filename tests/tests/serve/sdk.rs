//! boto3, with the server started as a user starts it: where KVM cannot boot Linux, it falls back by itself.

use jumpjack_tests::{Server, Stage, names_in, python_example};

use crate::{SECRET, TOKEN, assert_refusal, check_with_boto3, go_function};

#[test]
fn boto3_signs_calls_to_python_on_awslambdaric_and_go_from_an_oci_image() {
    Stage::here(|stage| {
        go_function(stage);
        python_example(stage);
        let config = format!(
            "kernel = 'kernel'\ndefaults.timeout = '10m'\nauth = {{ keys.DUMMY = '{SECRET}', tokens = ['{TOKEN}'] }}\n\
             [functions.python]\nimage = 'python'\n[functions.go]\nimage = 'go'\n"
        );
        stage.write("serve.toml", config);
        let mut server = Server::start(stage, "--config serve.toml");

        for script in ["check.py", "streams.py", "operations.py"] {
            check_with_boto3(stage, &server, script);
        }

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
