//! A function's zip in a user's cache. It needs no registry.

use std::process::Command;

use crate::*;

/// Zips a `bootstrap` that holds `text` into the user's home.
fn zip(user: &User, name: &str, text: &str) -> String {
    let bootstrap = user.write("bootstrap", text);
    let script = r#"touch -d @1700000000 bootstrap; zip -qX0 "$0" bootstrap; chmod 644 "$0""#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, name]);
    let status = shell.current_dir(bootstrap.parent().unwrap()).status();
    assert!(status.unwrap().success());
    name.into()
}

#[test]
fn a_zip_is_converted_once_for_each_content() {
    let user = User::new();
    let first = user.pull("zip", &zip(&user, "a.zip", "one"));
    assert_eq!(first.read("/bootstrap"), b"one");
    assert!(first.disk.metadata().unwrap().permissions().readonly());
    let copy = user.pull("zip", &zip(&user, "b.zip", "one"));
    assert_eq!(copy.disk, first.disk);
    let changed = user.pull("zip", &zip(&user, "a.zip", "other"));
    assert_eq!(changed.read("/bootstrap"), b"other");
    user.fail("missing", "a.zip", "it is a zip file");
}

#[test]
fn a_refused_zip_leaves_nothing_and_its_error_names_no_file_of_the_host() {
    let user = User::new();
    user.write("upload.zip", "PK\x03\x04 and no more");
    let error = user.fail("zip", "upload.zip", "cut off");
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(!error.report().contains("upload") && !error.report().contains('/'));
    assert_eq!(user.cached(), [""; 0]);
}

#[test]
fn a_fault_of_the_host_is_not_blamed_on_the_zip() {
    let user = User::new();
    let kind = |name: &str| user.watch("zip", name).0.err().unwrap().kind();
    assert_eq!(kind("absent.zip"), ErrorKind::NotFound);
    assert_eq!(kind("."), ErrorKind::Other);
    user.write(".cache", "a file in the place of the cache");
    assert_eq!(kind(&zip(&user, "a.zip", "one")), ErrorKind::Other);
}
