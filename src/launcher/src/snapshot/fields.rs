//! The facts about a snapshot's file as typed fields, which docs/snapshots.md lists.

use serde::Serialize;
use serde_json::Value;

/// A field that this sort of file does not have is null or empty.
#[derive(Default, Serialize)]
pub struct Fields<'a> {
    file: &'a str,
    format: Option<u64>,
    snapshot: &'a str,
    kind: &'a str,
    diff_number: Option<u64>,
    origin: Option<&'a str>,
    follows: Vec<&'a str>,
    age_seconds: Option<u64>,
    vcpus: Option<u64>,
    memory_mib: Option<u64>,
    disk_kib: Option<u64>,
    journal_kib: Option<u64>,
    randomization: Option<&'a str>,
    drives: Vec<Device>,
    pmem: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    id: Value,
    path: Value,
}

/// Takes apart the lines of the text report, so that the two forms cannot disagree.
pub fn of<'a>(facts: &'a [(&str, String)]) -> Fields<'a> {
    let mut fields = Fields::default();
    for (subject, fact) in facts {
        let (head, rest) = fact.split_once(", ").unwrap_or((fact, ""));
        match *subject {
            "file" => (fields.file, fields.format) = (head, number(rest)),
            "snapshot" => {
                (fields.snapshot, fields.kind) = (head, kind(rest));
                if let Some((diff, origin)) = rest.split_once(" since ") {
                    (fields.diff_number, fields.origin) = (number(diff), Some(origin));
                }
            }
            "follows" => fields.follows.push(fact),
            "age" => fields.age_seconds = number(fact),
            "vCPUs" => fields.vcpus = number(fact),
            "memory" => (fields.memory_mib, fields.disk_kib) = (number(head), number(rest)),
            "journal" => fields.journal_kib = number(fact),
            "randomization" => fields.randomization = Some(fact),
            "drive" => fields.drives.extend(device(fact)),
            "pmem" => fields.pmem.extend(device(fact)),
            _ => {}
        }
    }
    fields
}

fn number(words: &str) -> Option<u64> {
    words.split(' ').find_map(|word| word.parse().ok())
}

fn kind(words: &str) -> &'static str {
    match words {
        "whole" => "whole",
        "a diff that needs no base" => "diff_without_base",
        _ if words.contains("diff") => "diff",
        _ => "unverified",
    }
}

/// From `ID at PATH`. Each is in JSON, and may itself hold those words.
fn device(fact: &str) -> Option<Device> {
    let mut values = serde_json::Deserializer::from_str(fact).into_iter();
    let id = values.next()?.ok()?;
    let path = fact[values.byte_offset()..].strip_prefix(" at ")?;
    let path = serde_json::from_str(path).ok()?;
    Some(Device { id, path })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_drive_may_have_any_path_or_none() {
        let facts = [r#""a" at "x\" at \"y, 3""#, r#""b" at null"#].map(|it| ("drive", it.into()));
        assert_eq!(
            json!(of(&facts).drives),
            json!([{"id": "a", "path": "x\" at \"y, 3"}, {"id": "b", "path": null}])
        );
    }
}
