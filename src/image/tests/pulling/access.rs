//! Credentials, tokens and TLS.

use jumpjack_error::ErrorKind;
use serde_json::json;

use crate::Scene;
use crate::proxy::{Answer, Proxy};

const PASSWORD: &str = "sesame-7";
const HTPASSWD: &str = "ada:$2y$04$jumpjackjumpjackjumpjeRJC593Jk00xsgLQNUg9k7XFaDWlx9MO";
/// The user and the password, in Base64.
const LOGIN: &str = "YWRhOnNlc2FtZS03";
const TLS: [(&str, &str); 2] = [
    ("REGISTRY_HTTP_TLS_CERTIFICATE", "server.crt"),
    ("REGISTRY_HTTP_TLS_KEY", "server.key"),
];

fn config(host: &str, login: &str) -> String {
    format!("{:#}\n", json!({"auths": {host: {"auth": login}}}))
}

fn with_a_password() -> (Scene, String) {
    let mut scene = Scene::new();
    scene
        .registry
        .script(&format!("echo '{HTPASSWD}' >htpasswd"));
    scene.registry.restart(&[
        ("REGISTRY_AUTH_HTPASSWD_REALM", "tests"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", "htpasswd"),
    ]);
    let name = scene.registry.name("v1");
    (scene, name)
}

/// Gives the registry a certificate, and returns that of its authority.
fn certify(scene: &Scene) -> String {
    scene.registry.script(
        "new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1.key -out $1.crt -subj /CN=$1 ${@:2}; }
        new ca
        new server -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        cat ca.crt",
    )
}

#[test]
fn dockers_and_podmans_stored_passwords_are_used_and_never_shown() {
    let (mut scene, name) = with_a_password();
    let host = scene.registry.host.clone();
    let error = scene
        .user
        .fail("always", &name, "denies access without credentials");
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(error.report().contains(&format!("`docker login {host}`")));

    let good = config(&host, LOGIN);
    for (text, cause) in [
        (&*config(&host, "YWRhOm5v"), "with the credentials from"),
        (&good[..good.len() - 3], "config.json\": it is not JSON"),
    ] {
        scene.user.write(".docker/config.json", text);
        let report = scene.user.fail("always", &name, cause).report();
        assert!(
            !report.contains("YWRh") && !report.contains(PASSWORD),
            "{report}"
        );
    }
    let from_windows = format!("\u{feff}{}", good.replace('\n', "\r\n"));
    let file = scene.user.write("elsewhere/config.json", &from_windows);
    scene.user.set("DOCKER_CONFIG", file.parent().unwrap());
    scene.assert_pulls("always", &name);

    scene.user.write("elsewhere/config.json", "{}");
    let podmans = scene.registry.script(&format!(
        "skopeo login --tls-verify=false --authfile auth.json -u ada -p {PASSWORD} $HOST >&2; cat auth.json"
    ));
    scene.user.write(".config/containers/auth.json", &podmans);
    scene.assert_pulls("always", &name);

    let mut grep = std::process::Command::new("grep");
    grep.args(["-r", "-e", PASSWORD, "-e", LOGIN])
        .arg(scene.user.cache());
    assert_eq!(grep.status().unwrap().code(), Some(1));
}

#[test]
fn a_credential_helper_is_asked_and_its_failure_is_named() {
    let (scene, name) = with_a_password();
    let (user, host) = (&scene.user, &scene.registry.host);
    user.write(".docker/config.json", r#"{"credsStore": "own"}"#);
    user.fail("always", &name, "its credential helper cannot be run");
    let helper = |script: &str| {
        let text = format!("#!/bin/sh\ntest \"$1 $(cat)\" = 'get {host}' && {script}");
        user.write("docker-credential-own", &text);
    };
    helper("echo credentials not found in native keychain; exit 1");
    user.fail("always", &name, "without credentials");
    helper(&format!("echo {PASSWORD}; exit 1"));
    let error = user.fail("always", &name, "docker-credential-own failed");
    assert!(!error.report().contains(PASSWORD));
    helper(&format!(
        "echo '{}'",
        json!({"Username": "ada", "Secret": PASSWORD})
    ));
    scene.assert_pulls("always", &name);
}

#[test]
fn a_token_is_fetched_and_does_not_follow_redirects_to_another_host() {
    let scene = Scene::new();
    let storage = Proxy::before(&scene.registry);
    let (own, other) = (scene.proxy.host.clone(), storage.host.clone());
    let redirect = |to: String| Answer::new(&format!("307 Moved\r\nLocation: {to}"), "");
    storage.answer_for("/first/", move |it| {
        redirect(it.path.replace("/first/", "/"))
    });
    scene
        .proxy
        .answer(move |request| match request.header("authorization") {
            login
                if request
                    .path
                    .starts_with("/token?scope=repository%3Aapp%3Apull") =>
            {
                match login == Some(&format!("Basic {LOGIN}")) {
                    true => Answer::new("200 OK", r#"{"token": "ticket"}"#),
                    false => Answer::new("401 No", ""),
                }
            }
            Some("Bearer ticket") if request.path.contains("/blobs/") => {
                redirect(format!("http://{other}/first{}", request.path))
            }
            Some("Bearer ticket") => request.forward(),
            _ => Answer::new(
                &format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\""),
                "",
            ),
        });
    scene
        .user
        .fail("missing", &scene.name, "without credentials");
    (scene.user).write(".docker/config.json", &config(&scene.proxy.host, LOGIN));
    scene.assert_pulls("missing", &scene.name);
    let requests = storage.take("");
    let shown: Vec<_> = requests
        .iter()
        .map(|it| it.header("authorization"))
        .collect();
    assert_eq!(shown, [None; 6]);
}

#[test]
fn a_certificate_counts_only_if_its_authority_is_trusted() {
    let mut scene = Scene::new();
    let authority = certify(&scene);
    scene.registry.restart(&TLS);
    let name = scene.registry.name("v1");
    let error = scene.user.fail("missing", &name, "UnknownIssuer");
    assert!(error.report().contains("SSL_CERT_FILE"));
    let file = scene.user.write("ca.crt", "");
    scene.user.set("SSL_CERT_FILE", file);
    scene
        .user
        .fail("missing", &name, "trusts no certificate authority");
    scene.user.write("ca.crt", &authority);
    let by_another_name = name.replace("127.0.0.1", "localhost");
    scene
        .user
        .fail("missing", &by_another_name, "not valid for name");
    // The loopback is reached directly.
    scene.user.set("HTTPS_PROXY", &scene.proxy.host);
    scene.assert_pulls("missing", &name);
}

#[test]
fn a_registry_with_tls_cannot_lead_on_to_plain_http() {
    let mut scene = Scene::new();
    let authority = scene.user.write("ca.crt", &certify(&scene));
    scene.user.set("SSL_CERT_FILE", authority);
    let plain = format!("http://{}", scene.proxy.host);
    let token = format!("{{realm: '{plain}', service: s, issuer: i, rootcertbundle: ca.crt}}");
    let redirect = format!("{{storage: [{{name: redirect, options: {{baseurl: '{plain}'}}}}]}}");
    for setting in [
        ("REGISTRY_AUTH_TOKEN", &*token),
        ("REGISTRY_MIDDLEWARE", &redirect),
    ] {
        scene.registry.restart(&[TLS[0], TLS[1], setting]);
        (scene.user).write(".docker/config.json", &config(&scene.registry.host, LOGIN));
        (scene.user).fail("missing", &scene.registry.name("v1"), "plain HTTP");
        assert!(scene.proxy.take("").is_empty());
    }
}
