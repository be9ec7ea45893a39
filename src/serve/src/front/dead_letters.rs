//! `GET /dead-letters/NAME` and `DELETE /dead-letters/NAME/REQUEST`.

use hyper::StatusCode;
use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use super::refusal::Refusal;
use super::{Front, Peer, Response, header, parameter, respond};

impl Front {
    pub(super) async fn list_dead_letters(
        &self,
        name: &str,
        head: &Parts,
    ) -> Result<Response, Refusal> {
        let events = self.find(name, head)?.0.events.clone();
        let parse = |text: &str| {
            let (accepted, request) = text.split_once('.')?;
            Some((accepted.parse().ok()?, request.into()))
        };
        let after = parameter(head, "after").map_or(Some((0, String::new())), |it| parse(&it));
        let after = after.ok_or_else(|| Refusal::bad_parameter("after takes a page's next"))?;
        let deployment = &events.pool.deployment;
        if deployment.is_backed_up() {
            return Err(Refusal::over_budget());
        }
        let page = events
            .dead_letters(after)
            .await
            .map_err(Refusal::of_server)?;
        let page = deployment.counted(page.to_string().into());
        Ok(respond(StatusCode::OK, [], page))
    }

    pub(super) async fn delete_dead_letter(
        &self,
        (name, request): (&str, &str),
        head: &Parts,
    ) -> Result<Response, Refusal> {
        let (events, request) = (self.find(name, head)?.0.events.clone(), request.to_owned());
        // A task of its own keeps the count right if the client hangs up.
        let deleted = tokio::spawn(async move { events.delete_dead_letter(request).await });
        match (deleted.await.expect("it does not panic")).map_err(Refusal::of_server)? {
            true => Ok(respond(StatusCode::NO_CONTENT, [], "")),
            false => Err(Refusal::not_found("The function has no such dead letter")),
        }
    }

    /// Without credentials, others' events are for the server's own user. That leaves out a web page
    /// whose name is made to lead to the loopback, which can read from it and sends no `Origin`.
    pub(super) fn check_owner(&self, head: &Parts, peer: Option<Peer>) -> Result<(), Refusal> {
        let named = header(head, "host").and_then(|it| it.parse::<Authority>().ok());
        let is_local = named.is_some_and(|named| {
            let host = named.host().trim_matches(['[', ']']);
            host == "localhost" || host.parse::<std::net::IpAddr>().is_ok()
        });
        if !self.catalog.config().credentials.is_empty()
            || (is_local && peer.is_some_and(Peer::is_owner))
        {
            return Ok(());
        }
        Err(Refusal::forbidden(
            "AccessDeniedException",
            "Without authentication, dead letters and states are for the server's own user, who calls it by its address or as localhost",
        ))
    }
}
