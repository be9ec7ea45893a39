//! Reading a request's body, within its own limit and the server's room.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;

use super::refusal::Refusal;
use crate::budget::{Budget, Reservation};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Many clients hear no refusal until they have sent it all. So this much is read, and dropped.
const MAX_DISCARDED: usize = 128 << 20;

pub async fn read(
    body: &mut Incoming,
    (limit, operation): (usize, &str),
    budget: &Budget,
) -> Result<(Bytes, Reservation), Refusal> {
    let (mut bytes, mut held) = (Vec::new(), budget.take(0));
    let read = async {
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                Refusal::bad_content(format!("Could not read the request body: {error}"))
            })?;
            let data = frame.into_data().unwrap_or_default();
            if bytes.len() + data.len() > limit {
                let message = format!(
                    "Request must be smaller than {limit} bytes for the {operation} operation"
                );
                return Err(Refusal::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "RequestTooLargeException",
                    message,
                ));
            }
            if !held.grow(data.len()) {
                return Err(Refusal::over_budget());
            }
            bytes.extend_from_slice(&data);
        }
        Ok(())
    };
    let too_slow = |_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            "RequestTimeoutException",
            "The request body did not arrive in time",
        )
    };
    tokio::time::timeout(TIMEOUT, read)
        .await
        .map_err(too_slow)??;
    bytes.shrink_to_fit();
    Ok((bytes.into(), held))
}

pub async fn discard(mut body: Incoming) {
    let mut left = MAX_DISCARDED;
    let discard = async {
        while let (1.., Some(Ok(frame))) = (left, body.frame().await) {
            left = left.saturating_sub(frame.data_ref().map_or(0, Bytes::len));
        }
    };
    let _ = tokio::time::timeout(TIMEOUT, discard).await;
}
