//! The operations that create, update and delete a function.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::StatusCode;
use serde_json::json;

use super::description::configuration;
use super::invoke::split_name;
use super::parameters::{Changes, Parameters, required};
use super::refusal::Refusal;
use super::{Response, respond};
use crate::catalog::{Catalog, Denial, Entry, MAX_FUNCTIONS, Spec};
use crate::log::Level;
use crate::plan::{MAX_NAME, is_name};

/// A request that is well formed. Each `revision` is the one that the caller expects.
pub enum Change {
    Create {
        name: String,
        settings: Changes,
        tags: BTreeMap<String, String>,
        zip: Vec<u8>,
    },
    Code {
        entry: Arc<Entry>,
        revision: Option<String>,
        is_dry: bool,
        zip: Vec<u8>,
    },
    Configuration {
        entry: Arc<Entry>,
        revision: Option<String>,
        settings: Changes,
    },
    Delete(Arc<Entry>),
}

impl Change {
    /// Only a creation has no `entry`. A large body takes long.
    pub fn parse(operation: &str, entry: Option<Arc<Entry>>, body: &[u8]) -> Result<Self, Refusal> {
        let mut parameters = Parameters::parse(body)?;
        let Some(entry) = entry else {
            return Self::creation(parameters);
        };
        let revision = parameters.take("RevisionId")?;
        Ok(match operation {
            "DeleteFunction" => Self::Delete(entry),
            "UpdateFunctionCode" => Self::Code {
                entry,
                revision,
                is_dry: parameters.take("DryRun")? == Some(true),
                zip: parameters.into_zip()?,
            },
            _ => {
                let settings = parameters.changes()?;
                parameters.finish()?;
                Self::Configuration {
                    entry,
                    revision,
                    settings,
                }
            }
        })
    }

    fn creation(mut parameters: Parameters) -> Result<Self, Refusal> {
        let named: String = required("FunctionName", parameters.take("FunctionName")?)?;
        let name = match split_name(&named) {
            (name, None) if is_name(name) => name.into(),
            _ => {
                return Err(Refusal::bad_parameter(format!(
                    "FunctionName takes from 1 to {MAX_NAME} letters, digits, hyphens and underscores"
                )));
            }
        };
        let (settings, tags) = (parameters.changes()?, parameters.take("Tags")?);
        let code = required("Code", parameters.group("Code")?)?;
        parameters.finish()?;
        let zip = code.into_zip()?;
        required("Role", settings.role.as_ref())?;
        if !required("Runtime", settings.runtime.as_ref())?.starts_with("provided") {
            required("Handler", settings.handler.as_ref())?;
        }
        let tags = tags.unwrap_or_default();
        Ok(Self::Create {
            name,
            settings,
            tags,
            zip,
        })
    }

    pub async fn make(self, catalog: Arc<Catalog>) -> Result<Response, Refusal> {
        (self.try_make(&catalog).await).map_err(|denial| refusal(denial, &catalog))
    }

    async fn try_make(self, catalog: &Arc<Catalog>) -> Result<Response, Denial> {
        let (status, entry, record) = match self {
            Self::Create {
                name,
                settings,
                tags,
                zip,
            } => {
                catalog.check_creation(&name, settings.runtime.as_deref().unwrap_or_default())?;
                let upload = catalog.upload(zip).await?;
                let mut spec = Spec::new(upload.zip.clone());
                settings.apply(&mut spec);
                let (entry, record) = upload.settle(catalog.create(name, spec, tags).await)?;
                (StatusCode::CREATED, entry, record)
            }
            Self::Code {
                entry,
                revision,
                is_dry,
                zip,
            } => {
                let mut record = catalog.check_update(&entry, revision.as_deref())?;
                let upload = catalog.upload(zip).await?;
                if !is_dry {
                    let zip = upload.zip.clone();
                    let updated =
                        catalog.update(&entry, revision.as_deref(), |it| it.zip = zip.clone());
                    record = upload.settle(updated.await)?;
                }
                (StatusCode::OK, entry, record)
            }
            Self::Configuration {
                entry,
                revision,
                settings,
            } => {
                (settings.runtime.iter()).try_for_each(|it| catalog.check_runtime(it))?;
                let updated = catalog.update(&entry, revision.as_deref(), |it| settings.apply(it));
                let record = updated.await?;
                (StatusCode::OK, entry, record)
            }
            Self::Delete(entry) => {
                catalog.delete(entry).await?;
                return Ok(respond(StatusCode::NO_CONTENT, [], ""));
            }
        };
        let shown = configuration(&entry, Some(&record), true);
        Ok(respond(status, [], shown.to_string()))
    }
}

/// A client learns nothing of the host.
fn refusal(denial: Denial, catalog: &Catalog) -> Refusal {
    match denial {
        Denial::Invalid(message) => Refusal::bad_parameter(message),
        Denial::Conflict(message) => {
            Refusal::new(StatusCode::CONFLICT, "ResourceConflictException", message)
        }
        Denial::Stale => Refusal::new(
            StatusCode::PRECONDITION_FAILED,
            "PreconditionFailedException",
            "The RevisionId is not the function's latest; get that with GetFunction",
        ),
        Denial::Gone => Refusal::not_found("The function has been deleted"),
        Denial::TooMany => Refusal::new(
            StatusCode::BAD_REQUEST,
            "CodeStorageExceededException",
            format!("The server has {MAX_FUNCTIONS} deployed functions; delete one"),
        ),
        Denial::Draining => Refusal::unavailable("The server is shutting down"),
        Denial::Server(error) => {
            let details = json!({"cause": error.in_one_line()});
            catalog
                .host
                .log
                .write(Level::Warning, "store_failed", details);
            Refusal::internal("The server cannot use its store of functions; its log says why")
        }
    }
}
