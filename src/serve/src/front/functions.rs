//! Lambda's operations on functions.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::auth::Proof;
use super::description::configuration;
use super::invoke::split_name;
use super::parameters::{MAX_SETTINGS, Parameters, required};
use super::refusal::Refusal;
use super::{Front, Response, body, parameter, respond};
use crate::catalog::{Catalog, Denial, Entry, MAX_FUNCTIONS, Spec, stamp};
use crate::log::Level;
use crate::plan::{MAX_NAME, is_name};

/// Lambda's limits. The first is a zip of 50 MiB in Base64, and a little more.
const MAX_UPLOAD: usize = 70_167_211;
const MAX_PAGE: usize = 50;

const READS: [&str; 3] = ["GetFunction", "GetFunctionConfiguration", "ListFunctions"];
const WRITES: [&str; 4] = [
    "CreateFunction",
    "UpdateFunctionCode",
    "UpdateFunctionConfiguration",
    "DeleteFunction",
];

impl Front {
    /// `named` is the function in the path, if there is one.
    pub(super) async fn manage(
        &self,
        operation: &'static str,
        named: &str,
        head: &Parts,
        body: &mut Incoming,
        proof: Proof,
    ) -> Result<Response, Refusal> {
        if !READS.contains(&operation) && !WRITES.contains(&operation) {
            let message = format!(
                "This server does not support {operation}; it has Invoke, InvokeWithResponseStream, {}",
                [&READS[..], &WRITES].concat().join(", ")
            );
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                "UnsupportedOperationException",
                message,
            ));
        }
        let is_deployer = proof.is_deployer;
        if !is_deployer && WRITES.contains(&operation) {
            return Err(Refusal::forbidden(
                "AccessDeniedException",
                format!(
                    "{operation} needs a credential from [auth] in the server's config file, and one that is among its deployers if it names any"
                ),
            ));
        }
        let has_zip = matches!(operation, "CreateFunction" | "UpdateFunctionCode");
        let limit = if has_zip { MAX_UPLOAD } else { MAX_SETTINGS };
        let (body, reservation) =
            body::read(body, (limit, operation), &self.catalog.host.budget).await?;
        block_in_place(|| proof.check_body(&body))?;
        let entry = match operation {
            "ListFunctions" => return self.list(head, is_deployer),
            "CreateFunction" => None,
            _ => Some(self.find(named, head)?.0),
        };
        if let Some(entry) = entry.as_ref().filter(|_| READS.contains(&operation)) {
            let record = entry.record();
            let mut shown = configuration(entry, record.as_ref(), is_deployer);
            if operation == "GetFunction" {
                let tags = record.filter(|_| is_deployer).map(|it| it.tags);
                shown =
                    json!({"Configuration": shown, "Code": {}, "Tags": tags.unwrap_or_default()});
            }
            return Ok(respond(StatusCode::OK, [], shown.to_string()));
        }
        let changer = Changer(self.catalog.clone());
        // A task of its own, since a client that hangs up must not leave a change half made.
        let change = tokio::spawn(async move {
            let _reservation = reservation;
            changer.change(operation, entry, body).await
        });
        change.await.expect("it does not panic")
    }

    fn list(&self, head: &Parts, is_deployer: bool) -> Result<Response, Refusal> {
        let most = parameter(head, "MaxItems").map_or(Ok(MAX_PAGE), |it| it.parse());
        let most = (most.ok().filter(|&it| it > 0))
            .ok_or_else(|| Refusal::bad_parameter("MaxItems must be a number above 0"))?;
        let after = parameter(head, "Marker").unwrap_or_default();
        let mut entries = self.catalog.entries();
        entries.retain(|it| it.deployment().name > after);
        let (page, rest) = entries.split_at(most.min(MAX_PAGE).min(entries.len()));
        let shown = page
            .iter()
            .map(|it| configuration(it, it.record().as_ref(), is_deployer));
        let mut answer = json!({"Functions": shown.collect::<Vec<_>>()});
        if let Some(last) = page.last().filter(|_| !rest.is_empty()) {
            answer["NextMarker"] = last.deployment().name.as_str().into();
        }
        Ok(respond(StatusCode::OK, [], answer.to_string()))
    }
}

struct Changer(Arc<Catalog>);

impl Changer {
    async fn change(
        &self,
        operation: &str,
        entry: Option<Arc<Entry>>,
        body: Bytes,
    ) -> Result<Response, Refusal> {
        let parameters = block_in_place(|| Parameters::parse(&body))?;
        let (status, shown) = match (operation, entry) {
            (_, None) => (StatusCode::CREATED, self.create(parameters).await?),
            ("DeleteFunction", Some(entry)) => {
                self.told(self.0.delete(entry).await)?;
                return Ok(respond(StatusCode::NO_CONTENT, [], ""));
            }
            ("UpdateFunctionCode", Some(entry)) => {
                (StatusCode::OK, self.update_code(&entry, parameters).await?)
            }
            (_, Some(entry)) => (
                StatusCode::OK,
                self.update_configuration(&entry, parameters).await?,
            ),
        };
        Ok(respond(status, [], shown.to_string()))
    }

    async fn create(&self, mut parameters: Parameters<'_>) -> Result<Value, Refusal> {
        let named: String = required("FunctionName", parameters.take("FunctionName")?)?;
        let name = match split_name(&named) {
            (name, None) if is_name(name) => name,
            _ => {
                return Err(Refusal::bad_parameter(format!(
                    "FunctionName takes from 1 to {MAX_NAME} letters, digits, hyphens and underscores"
                )));
            }
        };
        let (changes, tags) = (parameters.changes()?, parameters.take("Tags")?);
        let code = required("Code", parameters.group("Code")?)?;
        parameters.finish()?;
        let zip = block_in_place(|| code.into_zip())?;
        let runtime = required("Runtime", changes.runtime.clone())?;
        let role = required("Role", changes.role.clone())?;
        let handler = match runtime.starts_with("provided") {
            true => changes.handler.clone().unwrap_or_default(),
            false => required("Handler", changes.handler.clone())?,
        };
        self.told(self.0.check_creation(name, &runtime))?;
        let upload = self.told(self.0.upload(zip).await)?;
        let (revision, modified) = stamp();
        let mut spec = Spec {
            revision,
            modified,
            zip: upload.zip.clone(),
            runtime,
            handler,
            role,
            description: String::new(),
            timeout_s: 3,
            memory_mib: 128,
            scratch_mib: 512,
            environment: Default::default(),
        };
        changes.apply(&mut spec);
        let created = self.0.create(name.into(), spec, tags.unwrap_or_default());
        let entry = self.told(upload.settle(created.await))?;
        Ok(configuration(&entry, entry.record().as_ref(), true))
    }

    async fn update_code(
        &self,
        entry: &Arc<Entry>,
        mut parameters: Parameters<'_>,
    ) -> Result<Value, Refusal> {
        let revision: Option<String> = parameters.take("RevisionId")?;
        let is_dry = parameters.take("DryRun")? == Some(true);
        let zip = block_in_place(|| parameters.into_zip())?;
        let mut record = self.told(self.0.check_update(entry, revision.as_deref()))?;
        let upload = self.told(self.0.upload(zip).await)?;
        if !is_dry {
            let zip = upload.zip.clone();
            let updated = self
                .0
                .update(entry, revision.as_deref(), |it| it.zip = zip.clone());
            record = self.told(upload.settle(updated.await))?;
        }
        Ok(configuration(entry, Some(&record), true))
    }

    async fn update_configuration(
        &self,
        entry: &Arc<Entry>,
        mut parameters: Parameters<'_>,
    ) -> Result<Value, Refusal> {
        let revision: Option<String> = parameters.take("RevisionId")?;
        let changes = parameters.changes()?;
        parameters.finish()?;
        self.told(
            changes
                .runtime
                .iter()
                .try_for_each(|it| self.0.check_runtime(it)),
        )?;
        let updated = self
            .0
            .update(entry, revision.as_deref(), |it| changes.apply(it));
        Ok(configuration(entry, Some(&self.told(updated.await)?), true))
    }

    /// A client learns nothing of the host.
    fn told<T>(&self, result: Result<T, Denial>) -> Result<T, Refusal> {
        result.map_err(|denial| match denial {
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
                self.0
                    .host
                    .log
                    .write(Level::Warning, "store_failed", details);
                Refusal::internal("The server cannot use its store of functions; its log says why")
            }
        })
    }
}
