//! `--log-format json`, by which a program learns how the monitor ended.

use jumpjack_tests::{Outcome, Running};
use serde_json::{Value, json};

use crate::tiny_guest::{REBOOT, TRIPLE_FAULT, press};
use crate::{on_stage, tiny};

const JSON: &str = "--log-format json";

/// Every line must be a record, and the last one must have the process's status.
#[track_caller]
fn ending_of(outcome: &Outcome) -> Value {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{outcome}"));
    let mut records: Vec<Value> = outcome.log.lines().map(parse).collect();
    let ending = records.pop().unwrap();
    assert!(
        records
            .iter()
            .all(|it| it["type"] == "log" && it["level"].is_string()),
        "{outcome}"
    );
    assert!(
        ending["type"] == "ending" && ending["status"] == json!(outcome.status),
        "{outcome}"
    );
    ending
}

#[test]
fn the_last_record_says_what_the_guest_did() {
    on_stage(|stage| {
        let endings = [REBOOT, TRIPLE_FAULT].map(|key| {
            let mut monitor = tiny(stage).flags(JSON).launch();
            press(&mut monitor, key);
            ending_of(&monitor.wait())
        });
        assert_eq!(
            endings[0],
            json!({"type": "ending", "status": 0, "guest": "reboot", "error": null})
        );
        assert_eq!(endings[1]["error"]["kind"], "guest");
    });
}

#[test]
fn each_failure_has_its_kind_and_its_way_out() {
    on_stage(|stage| {
        let guest = || tiny(stage).flags(JSON);
        let holder = guest().drive("disk", json!({})).launch();
        let mut outcomes = vec![
            (
                Running::start(stage, &["--log-format", "json", "--no-such\nflag"]).wait(),
                "invalid",
            ),
            (
                guest().boot("kernel_image_path", "absent").run(),
                "not_found",
            ),
            (guest().boot("kernel_image_path", "disk").run(), "invalid"),
            (guest().machine("vcpu_count", 99).run(), "invalid"),
            (
                guest()
                    .drive("nbd://absent.invalid", json!({"drive_id": "a"}))
                    .run(),
                "unsupported",
            ),
            (guest().drive("disk", json!({})).run(), "busy"),
        ];
        // SAFETY: the call takes no pointers.
        unsafe { libc::kill(holder.pid().cast_signed(), libc::SIGHUP) };
        outcomes.push((holder.wait(), "signal"));
        for (outcome, kind) in outcomes {
            let error = &ending_of(&outcome)["error"];
            assert!(
                error["kind"] == kind && error["help"].is_string(),
                "{kind}: {outcome}"
            );
        }
    });
}
