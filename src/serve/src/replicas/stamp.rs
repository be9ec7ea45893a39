//! Giving a call the time and the random bytes that all of its replicas share.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Map, Value, json};

use super::vote::Input;
use crate::call::Request;

const CONTEXT: &str = "Lambda-Runtime-Client-Context: ";

/// Its time is no earlier than `last`. Both go into the client context, which every runtime passes on.
pub fn stamp(request: &Request, last: Duration) -> Input {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let time = last.max(Duration::from_millis(now.try_into().unwrap_or(0)));
    let mut random = [0; 32];
    (rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()))
        .expect("Linux gives 256 bytes at once");
    let (given, others): (Vec<_>, Vec<_>) = request
        .headers
        .split_inclusive("\r\n")
        .partition(|it| it.starts_with(CONTEXT));
    let given = given
        .first()
        .and_then(|it| serde_json::from_str(&it[CONTEXT.len()..]).ok());
    let mut context: Map<String, Value> = given.unwrap_or_default();
    // Go reads a key in any case, so a caller could else choose them under another spelling.
    let is_custom = |key: &str| key.to_uppercase() == "CUSTOM";
    let mut custom = context
        .remove("custom")
        .filter(Value::is_object)
        .unwrap_or(json!({}));
    context.retain(|key, _| !is_custom(key));
    (custom["jumpjack-time-ms"], custom["jumpjack-random"]) = (
        time.as_millis().to_string().into(),
        hex::encode(random).into(),
    );
    context.insert("custom".into(), custom);
    let headers = format!(
        "{}{CONTEXT}{}\r\n",
        others.concat(),
        crate::json_text::escaped(&context, |it| it > '~')
    );
    // A copy, so that the log holds none of its connection's buffer.
    Input {
        id: request.id.clone(),
        time,
        headers,
        event: request.event.to_vec().into(),
    }
}
