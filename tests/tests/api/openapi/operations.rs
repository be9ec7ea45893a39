//! Routes, phases, statuses and answers.

use std::collections::BTreeSet;

use jumpjack_tests::{Monitor, checkout};
use serde_json::{Value, json};

use super::document::{Phase, assert_conforms, examples, on_example_stage, operations};
use crate::{ask, assert_fault, halting, on_stage};

#[test]
fn every_example_is_taken_in_its_phases_and_refused_in_the_others() {
    on_example_stage(|stage| {
        for example in examples() {
            let (operation, allowed) = (&example.operation, Phase::named(example.phase));
            if !example.body.is_null() {
                assert_conforms(example.body, &operation.body()["schema"]);
            }
            for phase in Phase::ALL {
                // An empty machine lacks the devices that some examples name.
                if phase == Phase::Unconfigured && allowed.contains(&Phase::Configured) {
                    continue;
                }
                let answer = operation.ask(&phase.monitor(stage).api, example.body);
                let message = format!(
                    "{} {} in {phase:?}: {answer:?}",
                    operation.request, example.body
                );
                assert_eq!(answer.status < 300, allowed.contains(&phase), "{message}");
                if allowed.is_empty()
                    && Phase::named("after-boot").contains(&phase)
                    && !operation.request.ends_with("root")
                {
                    assert_fault(&answer, "--enable-pci");
                }
            }
        }
    });
}

#[test]
fn an_empty_machines_answers_conform_too() {
    on_example_stage(|stage| {
        let monitor = Phase::Unconfigured.monitor(stage);
        for operation in operations()
            .iter()
            .filter(|operation| operation.request.starts_with("GET "))
        {
            operation.ask(&monitor.api, &Value::Null);
        }
    });
}

#[test]
fn the_answers_to_too_much_are_documented() {
    on_stage(|stage| {
        let monitor = Monitor::start(stage, &["--mmds-size-limit", "10"]);
        monitor.api.put("/mmds", json!({})).done();
        for operation in operations() {
            if operation.node["responses"]["413"].is_object() {
                let statuses = [20, 60_000].map(|bytes| {
                    operation
                        .ask(&monitor.api, &json!("x".repeat(bytes)))
                        .status
                });
                assert_eq!(statuses, [413, 400]);
            }
        }
    });
}

/// The paths that the router's patterns, such as `["drives", id]`, spell.
fn paths_in_the_router() -> BTreeSet<String> {
    let source = std::fs::read_to_string(checkout().join("src/api/src/routes.rs")).unwrap();
    let segment = |part: &str| match part.trim() {
        "id" => "root".to_owned(),
        literal => literal.trim_matches('"').to_owned(),
    };
    let patterns = source.split('[').filter_map(|rest| rest.split_once(']'));
    patterns
        .map(|(pattern, _)| {
            pattern
                .split(',')
                .map(|part| format!("/{}", segment(part)))
                .collect()
        })
        .filter(|path: &String| !path.contains(char::is_whitespace))
        .collect()
}

#[test]
fn the_server_has_the_documented_routes_and_no_others() {
    let documented: BTreeSet<_> = (operations().into_iter())
        .map(|operation| {
            operation
                .request
                .replace("eth0", "root")
                .replace("pmem0", "root")
                .replace("folders/work", "folders/root")
        })
        .collect();
    on_stage(|stage| {
        let monitor = halting(stage).launch();
        let served: BTreeSet<_> = (paths_in_the_router().iter())
            .flat_map(|path| {
                ["GET", "PUT", "PATCH", "POST", "DELETE"].map(|method| format!("{method} {path}"))
            })
            .filter(|request| {
                let answer = ask(&monitor.api, request, &Value::Null).text;
                !answer.contains("there is no route")
            })
            .collect();
        assert_eq!(served, documented);
    });
}
