//! Limits on the answers that the client reads whole: manifests, tokens and errors.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use jumpjack_error::{Error, ErrorKind, Result};

/// Far above any honest answer, so that what other threads allocate meanwhile does not reach it.
const MAX_GROWTH_MIB: u64 = 128;
const PAGES_PER_MIB: u64 = 256;

/// Gives up on an answer that takes longer than `deadline`, or has no end. The client sets no limit on
/// an answer's size and does not show it, so the growth of this process stands in for that.
pub async fn within_limits<T>(deadline: Duration, answer: impl Future<Output = T>) -> Result<T> {
    let (mut answer, before) = (pin!(answer), resident_mib());
    let watched = poll_fn(|context| {
        if resident_mib() > before + MAX_GROWTH_MIB {
            let error = Error::new("the registry's answer is far too large")
                .with_kind(ErrorKind::Invalid)
                .help(crate::failure::IS_IT_A_REGISTRY);
            return Poll::Ready(Err(error));
        }
        answer.as_mut().poll(context).map(Ok)
    });
    (tokio::time::timeout(deadline, watched).await).unwrap_or_else(|_| {
        Err(Error::new("the registry answers too slowly")
            .with_kind(ErrorKind::TimedOut)
            .help(crate::failure::TRY_AGAIN))
    })
}

/// Without `/proc` it is 0, and only the deadline holds.
fn resident_mib() -> u64 {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = sizes.split(' ').nth(1).and_then(|it| it.parse().ok());
    pages.unwrap_or(0) / PAGES_PER_MIB
}
