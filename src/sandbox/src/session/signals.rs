//! The signals that would end this process, and that a session passes on instead.

use std::future::poll_fn;
use std::task::Poll;

use jumpjack_error::{Context, Result};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{Signal, signal};

pub struct Signals(Vec<(u8, Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let numbers = [SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM].into_iter();
        // A server has its own use for SIGHUP.
        let passes_hangups = !is_under_nohup() && !crate::terminal::is_server();
        let numbers = numbers.chain(passes_hangups.then_some(SIGHUP));
        let caught = numbers.map(|number| Ok((number.to_le_bytes()[0], signal(number.into())?)));
        (caught.collect::<Result<_>>().map(Self)).context(|| "cannot catch signals")
    }

    /// The number of the next one.
    pub async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let mut all = self.0.iter_mut();
            let arrived =
                all.find_map(|(number, it)| it.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Keeps what `start` gives until a signal comes that would have ended this process.
pub fn await_stop<T>(start: impl FnOnce() -> Result<T>) -> Result<()> {
    let runtime = crate::runtime()?;
    let mut signals = runtime.block_on(async { Signals::catch() })?;
    let _started = start()?;
    runtime.block_on(signals.next());
    Ok(())
}

#[expect(unsafe_code, reason = "rustix cannot read a signal's action")]
fn is_under_nohup() -> bool {
    // SAFETY: all zeros is a valid sigaction, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
