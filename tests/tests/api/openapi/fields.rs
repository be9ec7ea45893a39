//! The fields of the bodies. The server tells what it has when it refuses what it has not.

use std::collections::BTreeSet;

use jumpjack_tests::{Answer, Stage};
use serde_json::{Value, json};

use super::document::{DOCUMENT, Example, Phase, examples, members, on_example_stage, resolve};

/// A value somewhere in an example's body.
struct Place<'a> {
    example: &'a Example,
    pointer: String,
    schema: &'static Value,
}

impl Place<'_> {
    fn value(&self) -> &'static Value {
        self.example.body.pointer(&self.pointer).unwrap()
    }

    /// Sends the example with a change at this place, to a monitor that would have taken it.
    fn ask_changed(&self, stage: &Stage, change: impl FnOnce(&mut Value)) -> Answer {
        let mut body = self.example.body.clone();
        change(body.pointer_mut(&self.pointer).unwrap());
        let monitor = Phase::named(self.example.phase)
            .last()
            .unwrap()
            .monitor(stage);
        self.example.operation.ask(&monitor.api, &body)
    }
}

impl std::fmt::Display for Place<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{} at {:?}",
            self.example.operation.request, self.pointer
        )
    }
}

fn places(examples: &[Example]) -> Vec<Place<'_>> {
    let mut found: Vec<_> = (examples.iter().filter(|example| !example.body.is_null()))
        .map(|example| Place {
            example,
            pointer: String::new(),
            schema: resolve(&example.operation.body()["schema"]),
        })
        .collect();
    let mut next = 0;
    while let Some(place) = found.get(next) {
        let inner: Vec<_> = members(&place.schema["properties"])
            .chain([("0", &place.schema["items"])])
            .map(|(key, schema)| Place {
                example: place.example,
                pointer: format!("{}/{key}", place.pointer),
                schema: resolve(schema),
            })
            .filter(|inner| inner.example.body.pointer(&inner.pointer).is_some())
            .collect();
        found.extend(inner);
        next += 1;
    }
    found
}

fn names(list: &Value) -> BTreeSet<&str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect()
}

/// The names in "unknown field `x`, expected one of `a`, `b`".
fn expected_names(fault: &str) -> BTreeSet<&str> {
    let (_, list) = fault
        .split_once("`, expected ")
        .unwrap_or_else(|| panic!("no list in: {fault}"));
    list.split('`').skip(1).step_by(2).collect()
}

#[test]
fn every_documented_field_is_in_an_example() {
    let examples = examples();
    let places = places(&examples);
    for place in &places {
        for (field, schema) in members(&place.schema["properties"]) {
            let has_it = |other: &Place| {
                std::ptr::eq(other.schema, place.schema) && other.value().get(field).is_some()
            };
            assert!(
                schema["x-unsupported"] == true || places.iter().any(has_it),
                "{place}: {field}"
            );
        }
    }
}

#[test]
fn the_server_has_the_documented_fields_and_no_others() {
    on_example_stage(|stage| {
        for place in places(&examples())
            .iter()
            .filter(|place| place.schema["properties"].is_object())
        {
            let answer = place.ask_changed(stage, |object| object["made_up"] = json!(1));
            if place.schema["additionalProperties"] == false {
                let documented = members(&place.schema["properties"])
                    .map(|(name, _)| name)
                    .collect();
                assert_eq!(expected_names(&answer.fault()), documented, "{place}");
            } else {
                assert_eq!(answer.status, 204, "{place}: {answer:?}");
            }
        }
    });
}

#[test]
fn the_server_has_the_documented_choices_and_no_others() {
    on_example_stage(|stage| {
        for place in places(&examples())
            .iter()
            .filter(|place| place.schema["enum"].is_array())
        {
            let choose = |name: &str| place.ask_changed(stage, |value| *value = name.into());
            let documented = names(&place.schema["enum"]);
            let fault = choose("made_up").fault();
            if fault.contains("unknown variant") {
                assert_eq!(expected_names(&fault), documented, "{place}");
            } else {
                documented.into_iter().for_each(|name| choose(name).done());
            }
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_field_is_missed_only_if_it_is_required() {
    on_example_stage(|stage| {
        for place in places(&examples())
            .iter()
            .filter(|place| place.schema["properties"].is_object())
        {
            // The default address of the metadata service is not for tests.
            for (field, _) in members(place.value()).filter(|(field, _)| *field != "ipv4_address") {
                let answer = place.ask_changed(stage, |object| {
                    drop(object.as_object_mut().unwrap().remove(field))
                });
                let is_required = names(&place.schema["required"]).contains(field);
                let is_missed = answer.text.contains(&if is_required {
                    field.to_owned()
                } else {
                    format!("missing field `{field}`")
                });
                assert_eq!(is_missed, is_required, "{place}: {field}: {answer:?}");
            }
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_value_of_the_wrong_type_or_out_of_range_is_refused() {
    on_example_stage(|stage| {
        for place in places(&examples())
            .iter()
            .filter(|place| place.schema["type"].is_string())
        {
            let bound = |name: &str, step| Some(json!(place.schema[name].as_i64()? + step));
            for wrong in [Some(json!(0.5)), bound("minimum", -1), bound("maximum", 1)]
                .into_iter()
                .flatten()
            {
                let answer = place.ask_changed(stage, |value| *value = wrong.clone());
                assert_eq!(answer.status, 400, "{place}: {wrong}");
            }
        }
    });
}

#[test]
fn the_deprecation_header_comes_with_a_deprecated_field_and_only_then() {
    on_example_stage(|stage| {
        let examples = examples();
        let places = places(&examples);
        for body in places.iter().filter(|place| place.pointer.is_empty()) {
            let deprecated: Vec<_> = (members(&body.schema["properties"])
                .filter(|(_, schema)| schema["deprecated"] == true))
            .filter(|(field, _)| body.value().get(field).is_some())
            .collect();
            let answer = body.ask_changed(stage, |_| {});
            assert_eq!(
                answer.header("Deprecation"),
                deprecated.first().map(|_| "true"),
                "{body}: {deprecated:?}"
            );
        }
    });
}

#[test]
fn the_documented_defaults_are_those_that_the_server_reports() {
    on_example_stage(|stage| {
        let config = Phase::Configured.monitor(stage).api.get("/vm/config").ok();
        let given = jumpjack_tests::small::fully_equipped(crate::tiny(stage)).config;
        let mut checked = Vec::new();
        for (key, schema) in members(&DOCUMENT["components"]["schemas"]["Config"]["properties"]) {
            let first = |part: &Value| part[key].get(0).unwrap_or(&part[key]).clone();
            let schema = resolve(schema.get("items").unwrap_or(schema));
            for (field, property) in members(&schema["properties"]) {
                if let Some(default) = property.get("default")
                    && let Some(reported) = first(&config).get(field)
                    && first(&given).get(field).is_none()
                {
                    assert_eq!(reported, default, "{key}: {field}");
                    checked.push(field);
                }
            }
        }
        assert_eq!(checked.len(), 12, "{checked:?}");
    });
}
