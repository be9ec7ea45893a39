//! Static CPU templates. Which of them start depends on the host, so each test asks its processor.

use std::arch::x86_64::__cpuid;
use std::fs;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Api, Guest, Stage};
use serde_json::{Value, json};

use crate::head_start::settle;
use crate::snapshots::{loading, parent, restore, take};
use crate::tiny_guest::count;
use crate::{assert_fault, halting, on_stage, tiny, with, with_api};

const NAMES: [&str; 5] = ["C3", "T2", "T2S", "T2CL", "T2A"];

fn is_for_this_host(name: &str) -> bool {
    let names: &[_] = match __cpuid(1).eax {
        0x5_0654 => &["C3", "T2", "T2S"],
        0x5_0657 => &["C3", "T2", "T2S", "T2CL"],
        0x6_06a6 => &["C3", "T2", "T2CL"],
        0xa0_0f11 => &["T2A"],
        _ => &[],
    };
    names.contains(&name)
}

/// No host can use both makers' templates.
fn foreign() -> &'static str {
    if is_for_this_host("T2A") { "T2" } else { "T2A" }
}

fn machine(fields: Value) -> Value {
    with(json!({"vcpu_count": 1, "mem_size_mib": 64}), fields)
}

/// The template that both routes show.
#[track_caller]
fn shown(api: &Api) -> Option<Value> {
    let settings = api.get("/machine-config").ok();
    assert_eq!(api.get("/vm/config").ok()["machine-config"], settings);
    settings.get("cpu_template").cloned()
}

/// A guest that prints its processor's signature, a letter for each hexadecimal digit, and reboots.
fn signing(stage: &Stage) -> Guest<'_> {
    let code = [
        &b"\xb8\x01\0\0\0\x0f\xa2"[..], // mov eax, 1; cpuid
        b"\x89\xc3\x66\xba\xf8\x03",    // mov ebx, eax; mov dx, 0x3f8
        &b"\xc1\xc3\x04\x88\xd8\x24\x0f\x04a\xee".repeat(8), // rol ebx, 4; print 'a' + (bl & 15)
        b"\xb0\xfe\xe6\x64\xf4",
    ];
    stage.write("kernel", Sample::with_code(&code.concat()).prepared());
    halting(stage)
}

fn signature(console: &str) -> u32 {
    assert_eq!(console.len(), 8, "{console}");
    (console.bytes()).fold(0, |high, letter| high << 4 | u32::from(letter - b'a'))
}

#[test]
fn a_template_is_shown_and_stays_until_another_is_named() {
    with_api(|api| {
        assert_eq!(shown(api), None);
        for name in NAMES {
            let answer = api.put("/machine-config", machine(json!({"cpu_template": name})));
            answer.done();
            assert_eq!(answer.header("Deprecation"), Some("true"));
            assert_eq!(shown(api), Some(name.into()));
        }
        for silent in [json!({}), json!({"cpu_template": null})] {
            let answer = api.put("/machine-config", machine(silent));
            answer.done();
            assert_eq!(answer.header("Deprecation"), None);
        }
        api.patch("/machine-config", json!({"vcpu_count": 2}))
            .done();
        for (refused, cause) in [
            (json!({"cpu_template": "V1N1"}), "T2CL"),
            (json!({"cpu_template": "T2", "vcpu_count": 0}), "vCPUs"),
        ] {
            assert_fault(&api.patch("/machine-config", refused), cause);
        }
        let bad_bitmap = json!({"msr_modifiers": [{"addr": "0x10a", "bitmap": "2"}]});
        assert_fault(&api.put("/cpu-config", bad_bitmap), "bitmap");
        assert_eq!(shown(api), Some("T2A".into()));

        let answer = api.patch("/machine-config", json!({"cpu_template": "None"}));
        assert_eq!(answer.header("Deprecation"), Some("true"));
        assert_eq!(shown(api), None);
    });
}

#[test]
fn a_template_starts_only_on_its_hosts_and_there_changes_the_signature() {
    on_stage(|stage| {
        for name in NAMES {
            let outcome = signing(stage).machine("cpu_template", name).run();
            if is_for_this_host(name) {
                let expected = if name == "C3" { 0x3_06e4 } else { 0x3_06f2 };
                assert_eq!(signature(&outcome.console), expected, "{name}");
            } else {
                let is_named = outcome.log.contains(&format!("{name} is for"));
                assert!(outcome.status == Some(1) && is_named, "{outcome}");
            }
        }
    });
}

#[test]
fn of_a_static_and_a_custom_template_the_later_counts() {
    let stepping_9 = json!({"cpuid_modifiers": [{
        "leaf": "1", "subleaf": "0", "flags": 0,
        "modifiers": [{"register": "eax", "bitmap": "0b1001"}],
    }]});
    on_stage(|stage| {
        let (own, name) = (__cpuid(1).eax, foreign());
        let custom = own & !0xf | 9;
        for (last, expected) in [(json!({}), custom), (json!({"cpu_template": "None"}), own)] {
            let guest = signing(stage).with("cpu-config", stepping_9.clone());
            let monitor = guest.configure();
            let api = &monitor.api;
            // The VM that was made ahead has the custom template.
            settle(&monitor);
            api.patch("/machine-config", json!({"cpu_template": name}))
                .done();
            assert_fault(&api.action("InstanceStart"), &format!("{name} is for"));

            api.put("/cpu-config", stepping_9.clone()).done();
            assert_eq!(shown(api), None);
            settle(&monitor);
            api.put("/machine-config", machine(last)).done();
            api.action("InstanceStart").done();
            assert_eq!(signature(&monitor.wait().console), expected);
        }
        let both = signing(stage).machine("cpu_template", name);
        let outcome = both.with("cpu-config", stepping_9).run();
        assert_eq!(signature(&outcome.console), custom);
    });
}

/// Makes a full snapshot's state file say that its guest was started with the template `name`.
fn relabel(stage: &Stage, file: &str, name: &str) {
    let mut bytes = fs::read(stage.path(file)).unwrap();
    let position = usize::from_le_bytes(bytes[32..40].try_into().unwrap());
    let mut state: Value = serde_json::from_slice(&bytes.split_off(position)).unwrap();
    state["setup"]["machine-config"]["cpu_template"] = name.into();
    let body = state.to_string().into_bytes();
    bytes[20..24].copy_from_slice(&crc32fast::hash(&body).to_le_bytes());
    bytes[24..32].copy_from_slice(&body.len().to_le_bytes());
    stage.write(file, [bytes, body].concat());
}

#[test]
fn a_clone_shows_its_template_and_runs_on_a_host_that_it_is_not_for() {
    on_stage(|stage| {
        let own = NAMES.into_iter().find(|name| is_for_this_host(name));
        parent(tiny(stage).machine("cpu_template", own));
        let mut clone = restore(stage, loading("first"));
        assert_eq!(shown(&clone.api), own.map(Value::from));
        assert_eq!(count(&mut clone), "b2");

        take(&clone.api, "second");
        relabel(stage, "second.state", foreign());
        let mut clone = restore(stage, loading("second"));
        assert_eq!(shown(&clone.api), Some(foreign().into()));
        assert_eq!(count(&mut clone), "c3");
    });
}
