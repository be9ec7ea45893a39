//! Lambda's operations on functions.

use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use serde_json::json;

use super::auth::Proof;
use super::changes::Change;
use super::description::configuration;
use super::parameters::MAX_SETTINGS;
use super::refusal::Refusal;
use super::{Front, Response, body, parameter, respond};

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
        let body = slowly(move || proof.check_body(&body).map(|()| body)).await?;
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
        let change = slowly(move || Change::parse(operation, entry, &body)).await?;
        let catalog = self.catalog.clone();
        // A task of its own, since a client that hangs up must not leave a change half made.
        let change = tokio::spawn(async move {
            let _reservation = reservation;
            change.make(catalog).await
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

/// For work on a whole zip, which would hold up calls.
pub(super) async fn slowly<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    (tokio::task::spawn_blocking(work).await).expect("it does not panic")
}
