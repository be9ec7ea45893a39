//! Zips that are damaged, hostile or too large.

use jumpjack_error::ErrorKind;

use super::*;

/// The error goes to a remote deployer.
#[track_caller]
fn assert_invalid(folder: &tempfile::TempDir, cause: &str) {
    let zip = File::open(folder.path().join("f.zip")).unwrap();
    let image = folder.path().join("image");
    let error = convert(Source::Zip(&zip), None, &image).expect_err(cause);
    fs::remove_file(image).unwrap();
    let report = error.report();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{report}");
    let is_clear = report.contains(cause) && error.way_out().is_some();
    assert!(is_clear, "{cause}: {report}");
    assert!(!report.contains(folder.path().to_str().unwrap()));
}

#[track_caller]
fn assert_all_invalid(cases: &[(&str, &str)]) {
    for (script, cause) in cases {
        assert_invalid(&by_python(script), cause);
    }
}

#[test]
fn a_zip_without_files_or_in_an_unknown_form_is_refused() {
    assert_all_invalid(&[
        ("", "the zip is empty"),
        ("add('folder/')", "the zip is empty"),
        ("rewrite(lambda _: b'')", "not a zip"),
        ("rewrite(lambda _: b'text' * 99)", "not a zip"),
        ("add('a').compress_type = 77", "unsupported method 77"),
    ]);
    for (flags, cause) in [("-P secret", "encrypted"), ("-Z bzip2", "BZIP2")] {
        let script = format!("seq 999 >a; zip -q {flags} f.zip a");
        assert_invalid(&made_by(&script), cause);
    }
}

#[test]
fn a_path_that_cannot_be_in_the_disk_is_refused() {
    assert_all_invalid(&[
        ("add('../a')", "could leave"),
        ("add('a/../b')", "could leave"),
        (r"add('..\\a', create_system=0)", "could leave"),
        ("add('a').filename = 'a\\0b'", "NUL"),
        ("add('.', 'text')", "needs a name"),
        ("add('n' * 256)", "limit of 255 bytes"),
        ("add('d/' * 100 + 'a')", "limit of 100 names"),
        ("add(('n' * 255 + '/') * 16)", "limit of 4095 bytes"),
        ("add('a'); add('a/b')", "not a folder"),
        ("add('a/b'); add('a')", "also has a folder"),
        ("add('a', 'text').filename = 'a/'", "has contents"),
        ("add('l', '/opt', 0o120777); add('l/a')", "not a folder"),
        ("add('l', '', 0o120777)", "from 1 to 4095"),
        ("add('l', 'a' * 4096, 0o120777)", "from 1 to 4095"),
        ("add('l', 'a\\0', 0o120777)", "NUL"),
    ]);
}

#[test]
fn a_list_that_does_not_match_the_data_is_refused() {
    assert_all_invalid(&[
        ("add('a', 'text').CRC ^= 1", "\"a\": its checksum"),
        ("add('a').CRC = 1", "checksum"),
        ("add('l', 'a', 0o120777).CRC ^= 1", "checksum"),
        ("add('a', 'text').file_size = 5", "less than the 5 bytes"),
        ("add('a', 'text').file_size = 0", "more than the 0 bytes"),
        (
            "add('bomb', bytes(9 << 20), compress_type=8).file_size = 9",
            "more than the 9 bytes",
        ),
        ("add('a', b'\\xff').compress_type = 8", "data is damaged"),
        (
            "add('a', 'text', compress_type=8).compress_size -= 1",
            "data is damaged",
        ),
        ("add('a', 'x'); add('b', 'x').header_offset = 0", "overlaps"),
        ("add('a').compress_size = 1; add('b')", "overlaps"),
        ("add('a').compress_size = 1", "overlaps"),
        ("add('a').header_offset = 1", "not where"),
        ("add('a').header_offset = 1 << 63", "not where"),
        (
            "add('a'); rewrite(lambda b: b[:-14] + b'\\2\\0\\2\\0' + b[-10:])",
            "declares 2 entries, and lists 1",
        ),
        (
            "add('a'); rewrite(lambda b: b.replace(b'PK\\1\\2', b'none'))",
            "list of entries is damaged",
        ),
    ]);
}

/// The inner zip is stored, so a cut after it leaves an end mark that is not the package's own.
#[test]
fn a_zip_that_is_cut_anywhere_is_refused() {
    let folder = made_by("echo a >a; zip -qX inner.zip a; zip -qX0 f.zip inner.zip a");
    let path = folder.path().join("f.zip");
    let whole = fs::read(&path).unwrap();
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        assert_invalid(&folder, "its end is cut off");
    }
}

#[test]
fn a_zip_beyond_a_limit_is_refused() {
    assert_all_invalid(&[
        (
            "add('a').file_size = 262144000; add('b', 'b')",
            "limit of 262144000 bytes",
        ),
        (
            "add('a', 'a'); add('b').file_size = (1 << 64) - 1",
            "limit of 262144000 bytes",
        ),
        ("z.filelist = [add('a')] * 200001", "limit of 200000 files"),
        (
            "for number in range(2001): add(f'{number}/' + 'd/' * 98 + 'a')",
            "limit of 200000 files",
        ),
        (
            "for number in range(8200): add(str(number), 'a' * 4095, 0o120777, compress_type=8)",
            "limit of 32 MiB",
        ),
        ("z.close(); os.truncate('f.zip', 513 << 20)", "512 MiB"),
    ]);
}
