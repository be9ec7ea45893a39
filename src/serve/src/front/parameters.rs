//! The bodies of the requests that create and update a function. Their limits are Lambda's.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::refusal::Refusal;
use crate::catalog::Spec;
use crate::plan::Variables;

/// Of all in a request but its zip.
pub const MAX_SETTINGS: usize = 64 << 10;
const MAX_ENVIRONMENT: usize = 4096;
const RESERVED: [&str; 18] = [
    "_HANDLER",
    "_X_AMZN_TRACE_ID",
    "AWS_ACCESS_KEY",
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_EXECUTION_ENV",
    "AWS_LAMBDA_FUNCTION_MEMORY_SIZE",
    "AWS_LAMBDA_FUNCTION_NAME",
    "AWS_LAMBDA_FUNCTION_VERSION",
    "AWS_LAMBDA_INITIALIZATION_TYPE",
    "AWS_LAMBDA_LOG_GROUP_NAME",
    "AWS_LAMBDA_LOG_STREAM_NAME",
    "AWS_LAMBDA_RUNTIME_API",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "LAMBDA_RUNTIME_DIR",
    "LAMBDA_TASK_ROOT",
];

/// Those that have yet to be read.
pub struct Parameters<'a>(BTreeMap<String, &'a RawValue>);

/// The settings that a request gives.
pub struct Changes {
    pub runtime: Option<String>,
    pub handler: Option<String>,
    pub role: Option<String>,
    description: Option<String>,
    timeout_s: Option<u32>,
    memory_mib: Option<u32>,
    scratch_mib: Option<u32>,
    environment: Option<Variables>,
}

fn malformed(cause: serde_json::Error) -> Refusal {
    Refusal::bad_content(format!("Could not parse request body into json: {cause}"))
}

impl<'a> Parameters<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, Refusal> {
        /// Reading only this takes no memory, whatever else the body holds.
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Outline<'a> {
            #[serde(borrow)]
            zip_file: Option<&'a RawValue>,
            code: Option<Box<Outline<'a>>>,
        }
        let body = if body.is_empty() { b"{}" } else { body };
        let outline: Outline = serde_json::from_slice(body).map_err(malformed)?;
        let zip = outline.code.map_or(outline.zip_file, |it| it.zip_file);
        let zip = zip.map(RawValue::get).filter(|it| it.starts_with('"'));
        if body.len() - zip.map_or(0, str::len) > MAX_SETTINGS {
            return Err(Refusal::bad_parameter(format!(
                "The parameters beside ZipFile must take at most {MAX_SETTINGS} bytes"
            )));
        }
        let mut all = serde_json::from_slice::<BTreeMap<_, &RawValue>>(body).map_err(malformed)?;
        all.retain(|_, value| value.get() != "null");
        Ok(Self(all))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.remove(name).map(|it| serde_json::from_str(it.get()));
        // The cause would show the value, which may be a secret.
        (value.transpose())
            .map_err(|_| Refusal::bad_parameter(format!("{name} has the wrong type")))
    }

    /// The parameters inside this one.
    pub fn group(&mut self, name: &str) -> Result<Option<Self>, Refusal> {
        let group = self
            .0
            .remove(name)
            .map(|it| serde_json::from_str(it.get()).map(Self));
        (group.transpose()).map_err(|_| Refusal::bad_parameter(format!("{name} must be an object")))
    }

    /// The zip. Nothing else may be left to read, since that would name a bucket or a registry.
    pub fn into_zip(mut self) -> Result<Vec<u8>, Refusal> {
        let text = self.take::<String>("ZipFile")?;
        self.finish()?;
        (BASE64_STANDARD.decode(required("ZipFile", text)?))
            .map_err(|_| Refusal::bad_parameter("ZipFile must be in Base64"))
    }

    /// Refuses any that is left, unless it asks for what the server does anyway.
    pub fn finish(self) -> Result<(), Refusal> {
        let is_usual = |name: &str, value: Value| match name {
            "PackageType" => value == "Zip",
            "Architectures" => value == json!(["x86_64"]),
            "TracingConfig" if value == json!({"Mode": "PassThrough"}) => true,
            "SnapStart" if value == json!({"ApplyOn": "None"}) => true,
            "LoggingConfig" if value == json!({"LogFormat": "Text"}) => true,
            _ => is_nothing(&value),
        };
        for (name, value) in self.0 {
            if !serde_json::from_str(value.get()).is_ok_and(|it| is_usual(&name, it)) {
                return Err(Refusal::bad_parameter(format!(
                    "The parameter {name} is not supported with that value; this server runs the ZipFile of a function, on x86_64, and has only its $LATEST version"
                )));
            }
        }
        Ok(())
    }

    pub fn changes(&mut self) -> Result<Changes, Refusal> {
        let scratch_mib =
            self.only_member("EphemeralStorage", |it| it.number("Size", 512..=10_240))?;
        let environment = self.only_member("Environment", |it| it.variables().map(Some))?;
        let handler = self.text("Handler", 128)?;
        if handler
            .as_ref()
            .is_some_and(|it| it.contains(char::is_whitespace))
        {
            return Err(Refusal::bad_parameter("Handler cannot have a blank"));
        }
        Ok(Changes {
            runtime: self.text("Runtime", 64)?,
            handler,
            role: self.text("Role", 2048)?,
            description: self.text("Description", 256)?,
            timeout_s: self.number("Timeout", 1..=5400)?,
            memory_mib: self.number("MemorySize", 128..=32_768)?,
            scratch_mib,
            environment,
        })
    }

    fn only_member<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<Option<T>, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        let Some(mut group) = self.group(name)? else {
            return Ok(None);
        };
        let value = read(&mut group)?;
        group.finish().map(|()| value)
    }

    fn text(&mut self, name: &str, most: usize) -> Result<Option<String>, Refusal> {
        match self.take::<String>(name)? {
            Some(text) if text.chars().count() > most || text.contains('\0') => {
                Err(Refusal::bad_parameter(format!(
                    "{name} takes at most {most} characters, and no NUL"
                )))
            }
            text => Ok(text),
        }
    }

    fn number(&mut self, name: &str, range: RangeInclusive<u32>) -> Result<Option<u32>, Refusal> {
        let check = |number: i64| {
            (u32::try_from(number).ok().filter(|it| range.contains(it))).ok_or_else(|| {
                let (least, most) = (range.start(), range.end());
                Refusal::bad_parameter(format!(
                    "{name} must be from {least} to {most}, not {number}"
                ))
            })
        };
        self.take(name)?.map(check).transpose()
    }

    fn variables(&mut self) -> Result<Variables, Refusal> {
        let variables: Variables = self.take("Variables")?.unwrap_or_default();
        let size: usize = variables.iter().map(|it| it.0.len() + it.1.len()).sum();
        if size > MAX_ENVIRONMENT {
            return Err(Refusal::bad_parameter(format!(
                "The variables take {size} bytes, and the limit is {MAX_ENVIRONMENT}"
            )));
        }
        for (name, value) in &variables {
            let is_word = name.starts_with(|it: char| it.is_ascii_alphabetic())
                && name
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || it == '_');
            let fault = match () {
                () if RESERVED.contains(&&**name) => "is reserved",
                () if !is_word => "must be named with a letter, and then letters, digits and _",
                () if value.contains('\0') => "holds a NUL",
                () => continue,
            };
            return Err(Refusal::bad_parameter(format!(
                "The variable {name:?} {fault}"
            )));
        }
        Ok(variables)
    }
}

/// As tools write a setting that is off.
fn is_nothing(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_nothing),
        _ => false,
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Refusal> {
    value.ok_or_else(|| Refusal::bad_parameter(format!("The parameter {name} is required")))
}

impl Changes {
    pub fn apply(&self, spec: &mut Spec) {
        fn set<T: Clone>(place: &mut T, value: &Option<T>) {
            value.iter().for_each(|it| place.clone_from(it));
        }
        set(&mut spec.runtime, &self.runtime);
        set(&mut spec.handler, &self.handler);
        set(&mut spec.role, &self.role);
        set(&mut spec.description, &self.description);
        set(&mut spec.timeout_s, &self.timeout_s);
        set(&mut spec.memory_mib, &self.memory_mib);
        set(&mut spec.scratch_mib, &self.scratch_mib);
        set(&mut spec.environment, &self.environment);
    }
}
