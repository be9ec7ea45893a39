//! Reading the file, and setting up the monitor that its examples expect.

use std::sync::LazyLock;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::small::fully_equipped;
use jumpjack_tests::{Answer, Api, Monitor, Stage, VhostBackEnd, checkout};
use serde_json::{Value, json};

use crate::tiny_guest::{START_DRIVER, order};
use crate::{ask, snapshots, tiny};

pub static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let text = std::fs::read(checkout().join("docs/openapi.json")).unwrap();
    serde_json::from_slice(&text).unwrap()
});

pub fn members(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let members = object.as_object().into_iter().flatten();
    members.map(|(name, value)| (name.as_str(), value))
}

/// What a `$ref` leads to, or `node` itself.
pub fn resolve(node: &Value) -> &Value {
    node["$ref"].as_str().map_or(node, |target| {
        DOCUMENT
            .pointer(&target[1..])
            .unwrap_or_else(|| panic!("there is no {target}"))
    })
}

#[derive(Clone)]
pub struct Operation {
    /// Such as `PUT /drives/root`.
    pub request: String,
    pub node: &'static Value,
}

pub fn operations() -> Vec<Operation> {
    let mut all = Vec::new();
    for (template, item) in members(&DOCUMENT["paths"]) {
        let path = match template.split_once('{') {
            Some((start, _)) => format!(
                "{start}{}",
                item["parameters"][0]["example"].as_str().unwrap()
            ),
            None => template.to_owned(),
        };
        all.extend(
            members(item)
                .filter(|(key, _)| *key != "parameters")
                .map(|(method, node)| Operation {
                    request: format!("{} {path}", method.to_uppercase()),
                    node,
                }),
        );
    }
    all
}

/// A request that the file says is taken in `phase`.
pub struct Example {
    pub operation: Operation,
    pub body: &'static Value,
    pub phase: &'static str,
}

pub fn examples() -> Vec<Example> {
    let mut all = Vec::new();
    for operation in operations() {
        let mut listed: Vec<_> = members(&operation.body()["examples"])
            .map(|(_, example)| example)
            .collect();
        if listed.is_empty() {
            listed.push(&Value::Null);
        }
        all.extend(listed.into_iter().map(|example| {
            Example {
                operation: operation.clone(),
                body: &example["value"],
                phase: example["x-phase"]
                    .as_str()
                    .or(operation.node["x-phase"].as_str())
                    .unwrap(),
            }
        }));
    }
    all
}

impl Operation {
    pub fn body(&self) -> &'static Value {
        &self.node["requestBody"]["content"]["application/json"]
    }

    /// Sends a request, whose answer must be one that the file describes.
    #[track_caller]
    pub fn ask(&self, api: &Api, body: &Value) -> Answer {
        let answer = ask(api, &self.request, body);
        let response = resolve(&self.node["responses"][answer.status.to_string()]);
        assert!(response.is_object(), "{}: {answer:?}", self.request);
        match response.pointer("/content/application~1json/schema") {
            Some(schema) => assert_conforms(&answer.json(), schema),
            None => assert_eq!(answer.text, ""),
        }
        answer
    }
}

#[track_caller]
pub fn assert_conforms(value: &Value, schema: &Value) {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.set_default_draft(boon::Draft::V4);
    compiler
        .add_resource("urn:schema", as_json_schema(schema))
        .unwrap();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    if let Err(error) = schemas.validate(value, index) {
        panic!("{value}: {error}");
    }
}

/// OpenAPI 3.0 says `nullable` where JSON Schema has a list of types.
fn as_json_schema(node: &Value) -> Value {
    match resolve(node) {
        Value::Array(items) => items.iter().map(as_json_schema).collect(),
        schema @ Value::Object(_) => members(schema)
            .map(|(key, value)| match key {
                "type" if schema["nullable"] == true => (key, json!([value, "null"])),
                _ => (key, as_json_schema(value)),
            })
            .collect(),
        plain => plain.clone(),
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    Unconfigured,
    Configured,
    Running,
    Paused,
}

impl Phase {
    pub const ALL: [Self; 4] = [
        Self::Unconfigured,
        Self::Configured,
        Self::Running,
        Self::Paused,
    ];

    /// Those that an `x-phase` stands for.
    pub fn named(name: &str) -> &'static [Self] {
        match name {
            "unconfigured" => &Self::ALL[..1],
            "before-boot" => &Self::ALL[..2],
            "after-boot" => &Self::ALL[2..],
            "paused" => &Self::ALL[3..],
            "any" => &Self::ALL,
            // These monitors have no PCI.
            "hot-plug" => &[],
            _ => panic!("{name} is not a phase"),
        }
    }

    /// A monitor in this phase that has every device, if it has any.
    pub fn monitor(self, stage: &Stage) -> Monitor<'_> {
        // A monitor that is killed leaves them behind.
        for socket in ["vsock", "clone.vsock"] {
            let _ = std::fs::remove_file(stage.path(socket));
        }
        let mut monitor = match self {
            Self::Unconfigured => return Monitor::start(stage, &[]),
            _ => fully_equipped(tiny(stage))
                .with("mmds", json!({}))
                .configure(),
        };
        if self != Self::Configured {
            monitor.api.action("InstanceStart").done();
            order(&mut monitor, START_DRIVER);
        }
        if self == Self::Paused {
            monitor.api.pause();
        }
        monitor
    }
}

/// A network and a stage with the files that the examples name.
pub fn on_example_stage(work: impl FnOnce(&Stage)) {
    crate::on_network(|stage| {
        stage.write("vmlinux", Sample::new().elf());
        stage.write("vmlinux.relocs", Sample::new().table());
        stage.write("initrd", "an initrd");
        stage.blank_disk("served", 1);
        let _back_end = VhostBackEnd::start(&stage.path("served"), true);
        // The examples go no further than the handshake, for which any back end will do.
        stage.blank_disk("work", 1);
        let _folder = VhostBackEnd::start(&stage.path("work"), true);
        snapshots::take(&Phase::Running.monitor(stage).api, "first");
        work(stage);
    });
}
