//! Seeds that come from the API's description, a stored snapshot and small samples.

use std::io::Read;

use serde_json::{Value, json};

/// The method, the path and the body of each example.
fn operations() -> Vec<(String, String, Value)> {
    let document: Value =
        serde_json::from_str(include_str!("../../docs/openapi.json")).expect("it is JSON");
    let mut found = Vec::new();
    for (path, methods) in document["paths"].as_object().expect("it has paths") {
        for (method, operation) in methods
            .as_object()
            .expect("an object")
            .iter()
            .filter(|(_, it)| it.is_object())
        {
            let examples =
                operation["requestBody"]["content"]["application/json"]["examples"].as_object();
            let bodies = examples
                .into_iter()
                .flatten()
                .map(|(_, example)| &example["value"]);
            for body in bodies.chain(examples.is_none().then_some(&Value::Null)) {
                let id = body["drive_id"]
                    .as_str()
                    .or(body["iface_id"].as_str())
                    .unwrap_or("a");
                let path = path
                    .split_once('{')
                    .map_or(path.clone(), |(start, _)| format!("{start}{id}"));
                found.push((method.to_uppercase(), path, body.clone()));
            }
        }
    }
    found
}

pub fn requests() -> Vec<Vec<u8>> {
    let request = |(method, path, body): (String, String, Value)| {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let length = body.len();
        format!(
            "{method} {path} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n{body}GET /vm/config HTTP/1.0\r\n\r\n"
        )
    };
    operations()
        .into_iter()
        .map(request)
        .map(String::into_bytes)
        .collect()
}

/// For each part, a file with only that and a kernel; and one in UTF-16.
pub fn config_files() -> Vec<Vec<u8>> {
    let least = json!({"boot-source": {"kernel_image_path": "kernel"}});
    let with_part = |(method, path, body): (String, String, Value)| {
        let mut file = least.clone();
        match path[1..]
            .replace("mmds/", "mmds-")
            .split('/')
            .collect::<Vec<_>>()[..]
        {
            [key] => file[key] = body,
            [key, _] => file[key] = json!([body]),
            _ => {}
        }
        (method == "PUT").then(|| file.to_string().into_bytes())
    };
    let wide = format!("\u{feff}{least}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    operations()
        .into_iter()
        .filter_map(with_part)
        .chain([wide])
        .collect()
}

pub fn state_files() -> Vec<Vec<u8>> {
    let packed = &include_bytes!("../../tests/tests/api/snapshot-format-1.tar.gz")[..];
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(packed));
    let mut entries = archive.entries().expect("it is sound").flatten();
    let state = entries.find(|entry| entry.path_bytes().ends_with(b"state"));
    let mut bytes = Vec::new();
    state
        .expect("it has a state file")
        .read_to_end(&mut bytes)
        .expect("it is sound");
    jumpjack_machine::fuzzing::state_file_seeds(&bytes)
}

pub fn pvh_kernels() -> Vec<Vec<u8>> {
    vec![jumpjack_rando::sample::pvh_kernel(
        b"\xf4",
        0,
        1 << 20,
        1 << 20,
    )]
}

/// Any bytes are moves, so these need only differ.
pub fn moves() -> Vec<Vec<u8>> {
    let noise = |start: u64| {
        let states = std::iter::successors(Some(start), |state| {
            Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1))
        });
        states
            .skip(2)
            .take(400)
            .map(|state| state.to_be_bytes()[0])
            .collect()
    };
    (1..=16).map(noise).collect()
}
