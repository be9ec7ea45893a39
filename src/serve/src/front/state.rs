//! `GET /state/NAME` and `PUT /state/NAME`: a replicated function's state, as a tar.

use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;

use super::auth::Proof;
use super::functions::slowly;
use super::refusal::Refusal;
use super::{Front, Peer, Response, body, parameter, respond};
use crate::call::Fault;
use crate::replicas::{StateRequest, archive};

impl Front {
    pub(super) async fn state(
        &self,
        name: &str,
        (head, peer): (&Parts, Option<Peer>),
        body: &mut Incoming,
        proof: Proof,
    ) -> Result<Response, Refusal> {
        self.check_owner(head, peer)?;
        // Where every credential may deploy, a caller could else go around the vote.
        let credentials = &self.catalog.config().credentials;
        if !(credentials.is_empty() || proof.is_deployer && credentials.deployers.is_some()) {
            return Err(Refusal::forbidden(
                "AccessDeniedException",
                "A function's state is for the credentials that [auth] names as deployers",
            ));
        }
        let entry = self.find(name, head)?.0;
        let limit = entry
            .deployment()
            .current()
            .function
            .replication
            .map(|it| it.state_limit);
        let limit = limit.ok_or_else(|| {
            Refusal::not_found("The function has no state, since it has no tolerate")
        })?;
        let (budget, deployment) = (&self.catalog.host.budget, entry.deployment());
        // One at a time, since each takes as much memory as a state.
        let _turn = deployment.transfer.lock().await;
        if head.method == "PUT" {
            let (tar, _reservation) =
                body::read(body, (archive::max_size(limit), "ImportState"), budget).await?;
            let unpack = move || {
                proof.check_body(&tar)?;
                archive::unpack(&tar, limit).map_err(|it| {
                    Refusal::bad_content(format!(
                        "The tar cannot be the state: {}",
                        it.in_one_line()
                    ))
                })
            };
            let state = slowly(unpack).await?.into();
            entry
                .pool()
                .ask(|reply| StateRequest::Import(state, reply))
                .await
                .map_err(refusal)?;
            return Ok(respond(StatusCode::NO_CONTENT, [], ""));
        }
        proof.check_body(b"")?;
        if deployment.is_backed_up() {
            return Err(Refusal::over_budget());
        }
        let request = match parameter(head, "at").as_deref() {
            None => StateRequest::Export,
            Some("checkpoint") => StateRequest::Checkpoint,
            Some(_) => return Err(Refusal::bad_parameter("at can only be checkpoint")),
        };
        let state = entry.pool().ask(request).await.map_err(refusal)?;
        let tar = slowly(move || archive::pack(&state))
            .await
            .map_err(|it| Refusal::of_server(it.into()))?;
        Ok(respond(
            StatusCode::OK,
            [("content-type", "application/x-tar".into())],
            deployment.counted(tar.into()),
        ))
    }
}

/// Its caller may see the log too.
fn refusal(fault: Fault) -> Refusal {
    match fault {
        Fault::Setup(error) => Refusal::internal(&error.in_one_line()),
        fault => {
            let message = format!(
                "{}; ?at=checkpoint gives the last state that was agreed on",
                fault.cause()
            );
            Refusal::new(StatusCode::CONFLICT, "ResourceConflictException", message)
        }
    }
}
