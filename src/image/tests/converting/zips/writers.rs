//! Zips as people make them.

use super::*;

fn modes<const N: usize>(image: &Converted, paths: [&str; N]) -> [u16; N] {
    paths.map(|path| image.files.metadata(path).unwrap().mode())
}

#[test]
fn info_zip_gives_the_same_files_in_each_of_its_forms() {
    let numbers: String = (1..=90_000).map(|number| format!("{number}\n")).collect();
    for command in [
        "zip -qr ../f.zip .",
        "zip -qr0 ../f.zip .",
        "zip -qrD ../f.zip .",
        "zip -qr -fz ../f.zip .",
        "zip -qr - . | cat >../f.zip",
        "echo comment | zip -qrz ../f.zip .",
        "zip -qr ../g.zip .; echo '#!/bin/sh' | cat - ../g.zip >../f.zip",
    ] {
        let image = unzipped(&made_by(&format!(
            "mkdir -p code/lib; cd code; printf run >bootstrap; seq 90000 >lib/größe; touch empty; {command}"
        )));
        let large = format!("lib/größe={numbers}");
        let expected = ["bootstrap=run", "empty=", "lib/", &large];
        assert!(image.listing() == expected, "{command}");
    }
}

#[test]
fn anyone_can_read_all_and_only_the_right_to_run_is_kept() {
    let image = unzipped(&made_by(
        "umask 077; mkdir private; touch private/text program setuid; chmod 700 program; chmod 6777 setuid
         chmod 1700 private; touch -d @1700000001 program; zip -qr f.zip .",
    ));
    let folders = modes(&image, ["/", "/private", "/lost+found"]);
    assert_eq!(folders, [0o755; 3]);
    let files = modes(&image, ["/private/text", "/program", "/setuid"]);
    assert_eq!(files, [0o644, 0o755, 0o755]);
    let status = image.debug("stat program");
    assert!(status.contains("mtime: 0x6553f101"), "{status}");
}

#[test]
fn links_stay_links_wherever_they_point() {
    let far = "far/".repeat(100);
    let image = unzipped(&made_by(&format!(
        "mkdir lib; ln -s lib near; ln -s /opt/lib absolute; ln -s ../../up lib/up; ln -s loop loop
         ln -s {far} long; zip -qry f.zip ."
    )));
    let long = format!("long->{far}");
    let expected = [
        "absolute->/opt/lib",
        "lib/",
        "lib/up->../../up",
        &long,
        "loop->loop",
        "near->lib",
    ];
    assert_eq!(image.listing(), expected);
}

#[test]
fn a_file_with_no_mode_can_be_read_and_run() {
    let image = unzipped(&by_python(
        "z.writestr('bootstrap', 'a', zipfile.ZIP_DEFLATED)
add('none').external_attr = 0
add('untyped', mode=0o640)
add('private', mode=0o100600)
add('folder', mode=0o040700)",
    ));
    let paths = ["/bootstrap", "/none", "/untyped", "/private"];
    assert_eq!(modes(&image, paths), [0o755, 0o755, 0o644, 0o644]);
    assert!(image.files.metadata("/folder").unwrap().is_dir());
}

#[test]
fn a_zip_from_windows_has_backslashes_and_no_modes() {
    let image = unzipped(&by_python(
        r"add('bootstrap', 'a', mode=0o100666, create_system=0, date_time=(2020, 2, 29, 1, 2, 4))
add('lib\\sub\\b.dll', 'b', create_system=10, external_attr=0x21)
add('slash\\', create_system=0, external_attr=0x20)
add('marked', create_system=0, external_attr=0x10)
add('from\\unix', 'c')",
    ));
    let expected = [
        "bootstrap=a",
        "from\\unix=c",
        "lib/",
        "lib/sub/",
        "lib/sub/b.dll=b",
        "marked/",
        "slash/",
    ];
    assert_eq!(image.listing(), expected);
    assert_eq!(modes(&image, ["/bootstrap", "/lib/sub/b.dll"]), [0o755; 2]);
    assert!(image.debug("stat bootstrap").contains("mtime: 0x5e59b80c"));
}

#[test]
fn names_are_read_in_each_encoding() {
    let image = unzipped(&by_python(
        r"def second(of, name):
    return struct.pack('<HHBI', 0x7075, 5 + len(name.encode()), 1, zlib.crc32(of)) + name.encode()
add('日本語', 'flagged')
add('11', 'unflagged', create_system=0)
add('@@@', 'code page', create_system=0)
add('??', 'second', create_system=0, extra=second(b'??', 'яд'))
add('renamed', 'stale', extra=second(b'former', 'former'))
add('###', 'bytes')
rewrite(lambda b: b.replace(b'11un', b'\xc3\xb1un').replace(b'11PK', b'\xc3\xb1PK')
    .replace(b'@@@', b'\x80\xe1\xff').replace(b'###', b'\x80\xe1\xff'))",
    ));
    for (path, text) in [
        ("/日本語".as_bytes(), "flagged"),
        ("/ñ".as_bytes(), "unflagged"),
        ("/Çß\u{a0}".as_bytes(), "code page"),
        ("/яд".as_bytes(), "second"),
        (b"/renamed", "stale"),
        (b"/\x80\xe1\xff", "bytes"),
    ] {
        assert_eq!(image.files.read_to_string(path).unwrap(), text);
    }
}

/// Finder and Java's writers give sizes only after the data, and the latter deflate folders too.
#[test]
fn a_streamed_zip_from_macos_is_read() {
    let image = unzipped(&by_python(
        "z.close()
pipe = os.popen('cat >f.zip', 'w')
z = zipfile.ZipFile(pipe.buffer, 'w')
for name, text, mode in [('a/', '', 0o40755), ('a/b', 'b', 0o100644), ('__MACOSX/a/._b', 'fork', 0o100644), ('l', 'a', 0o120755)]:
    assert add(name, text, mode, create_system=19, compress_type=8).flag_bits & 8
with z.open('wide', 'w', force_zip64=True) as file:
    file.write(b'64')
z.close()
pipe.close()",
    ));
    let expected = [
        "__MACOSX/",
        "__MACOSX/a/",
        "__MACOSX/a/._b=fork",
        "a/",
        "a/b=b",
        "l->a",
        "wide=64",
    ];
    assert_eq!(image.listing(), expected);
}

#[test]
fn the_later_of_two_files_stays_and_no_path_leaves_the_root() {
    let image = unzipped(&by_python(
        "add('./'); add('a/b', 'old'); add('a/'); add('./a//b', 'new'); add('/etc/c', 'c')
add('link', 'a/b', mode=0o120777); add('link', 'file'); add('a/.wh.b', 'plain')",
    ));
    let expected = [
        "a/",
        "a/.wh.b=plain",
        "a/b=new",
        "etc/",
        "etc/c=c",
        "link=file",
    ];
    assert_eq!(image.listing(), expected);
}

#[test]
fn devices_and_fifos_become_plain_files() {
    let image = unzipped(&by_python(
        "add('block', mode=0o060666); add('char', mode=0o020666); add('piped', 'text', mode=0o010600)",
    ));
    for path in ["/block", "/char", "/piped"] {
        let kind = image.files.metadata(path).unwrap().file_type();
        assert!(kind.is_regular_file(), "{path}");
    }
    assert_eq!(image.listing(), ["block=", "char=", "piped=text"]);
}

#[test]
fn a_zip_at_the_limits_is_taken() {
    let image = unzipped(&by_python(
        "for number in range(66000): add(f'{number % 100}/{number}')
add('d/' * 99 + 'n' * 255, 'deep')
z.compression, z.compresslevel = zipfile.ZIP_DEFLATED, 1
with z.open('large', 'w') as file:
    for _ in range(249): file.write(bytes(1 << 20))
    file.write(bytes((1 << 20) - 4))",
    ));
    let deep = format!("/{}{}", "d/".repeat(99), "n".repeat(255));
    assert_eq!(image.files.read_to_string(deep.as_str()).unwrap(), "deep");
    assert_eq!(image.files.metadata("/large").unwrap().len(), 262_143_996);
    assert!(image.files.exists("/99/65999").unwrap());
}
