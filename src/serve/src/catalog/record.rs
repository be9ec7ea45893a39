//! What is stored of a deployed function. docs/deploying.md has the format.

use std::collections::BTreeMap;
use std::path::Path;

use jumpjack_error::{Error, Result};
use jumpjack_sandbox::ScratchSize;
use serde::{Deserialize, Serialize};

use crate::call::Fault;
use crate::plan::{Code, Config, Function, Variables};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// It tells this function from an earlier one of its name.
    pub id: String,
    pub tags: BTreeMap<String, String>,
    /// What serves.
    pub current: Spec,
    /// An update that is under way. The first of these that starts becomes `current`.
    pub next: Vec<Spec>,
    /// Whether `current` has ever started.
    pub has_worked: bool,
    /// Of the last update.
    pub failure: Option<Failure>,
}

/// What a deployer chooses. Nothing in it names a file of the host.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub revision: String,
    /// In Lambda's form.
    pub modified: String,
    pub zip: Zip,
    pub runtime: String,
    pub handler: String,
    pub role: String,
    pub description: String,
    pub timeout_s: u32,
    pub memory_mib: u32,
    pub scratch_mib: u32,
    pub environment: Variables,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Zip {
    /// In the store. The server chooses it.
    pub file: String,
    pub size: usize,
    /// In Base64.
    pub sha256: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    /// One of Lambda's reason codes.
    pub code: String,
    pub reason: String,
    /// What was tried last.
    pub spec: Spec,
}

impl Record {
    /// What Lambda's tools are shown: an update from when it is accepted until it has failed.
    pub fn latest(&self) -> &Spec {
        self.next.first().unwrap_or(&self.current)
    }

    pub fn zips(&self) -> impl Iterator<Item = &str> {
        let failed = self.failure.iter().map(|it| &it.spec);
        let specs = self.next.iter().chain([&self.current]).chain(failed);
        specs.map(|it| &*it.zip.file)
    }

    /// Lambda's tools change the code and the settings in two steps, and a new handler's name needs
    /// both. So a change that fails by itself is also tried on top of the one that failed before it.
    pub fn begin_update(&mut self, change: impl Fn(&mut Spec)) {
        let failed = self.failure.take().map(|it| it.spec);
        let (revision, modified) = stamp();
        self.next = [self.current.clone()].into_iter().chain(failed).collect();
        for spec in &mut self.next {
            change(spec);
            (spec.revision, spec.modified) = (revision.clone(), modified.clone());
        }
        self.next.dedup();
    }
}

/// For a new revision: its id, and the time.
fn stamp() -> (String, String) {
    let time = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
    (uuid::Uuid::new_v4().to_string(), time.replace('Z', "+0000"))
}

impl Spec {
    /// With Lambda's defaults.
    pub fn new(zip: Zip) -> Self {
        let (revision, modified) = stamp();
        Self {
            revision,
            modified,
            zip,
            runtime: String::new(),
            handler: String::new(),
            role: String::new(),
            description: String::new(),
            timeout_s: 3,
            memory_mib: 128,
            scratch_mib: 512,
            environment: Variables::new(),
        }
    }

    /// On the operator's template. If it comes with an error, it has no root.
    pub fn function(&self, name: &str, config: &Config, store: &Path) -> (Function, Result<()>) {
        let own = config.templates.iter().find(|it| it.name == name);
        let mut function = Function {
            name: name.into(),
            code: Some(Code::Zip(store.join(&self.zip.file))),
            timeout: std::time::Duration::from_secs(self.timeout_s.into()),
            memory_mib: self.memory_mib,
            scratch: ScratchSize::nearest(self.scratch_mib),
            ..own.unwrap_or(&config.template).clone()
        };
        let operators = std::mem::replace(&mut function.environment, self.environment.clone());
        let role = self
            .role
            .rsplit('/')
            .next()
            .and_then(|it| config.roles.get(it));
        (function.environment).extend(
            operators
                .into_iter()
                .chain(role.cloned().unwrap_or_default()),
        );
        (function.environment).insert("_HANDLER".into(), self.handler.clone());
        let runtime = config.runtimes.get(&self.runtime);
        let runs = runtime.map(|it| function.run_on(&self.runtime, it));
        (
            function,
            runs.ok_or_else(|| no_runtime(&self.runtime, config)),
        )
    }
}

/// It names nothing of the host.
pub fn no_runtime(name: &str, config: &Config) -> Error {
    let known: Vec<_> = config.runtimes.keys().map(String::as_str).collect();
    Error::new(format!("The server has no runtime {name:?}, only [{}]", known.join(", ")))
        .help("its operator can build one with runtimes/build, or name an image under [runtimes], and then send it SIGHUP")
}

impl Failure {
    /// A deployer learns nothing of the host.
    pub fn of(spec: Spec, fault: &Fault) -> Self {
        let code = match fault {
            Fault::Setup(_) => "InternalError",
            Fault::Overran(_) => "FunctionError.InitTimeout",
            Fault::OutOfMemory => "FunctionError.InitResourceExhausted",
            _ => "FunctionError.RuntimeInitError",
        };
        let reason = match fault {
            Fault::Setup(_) => "The server could not start a sandbox; its log says why".into(),
            _ => fault.cause(),
        };
        let code = code.into();
        Self { code, reason, spec }
    }
}
