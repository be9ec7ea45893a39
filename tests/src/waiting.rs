//! The one way in which tests wait.

use std::time::{Duration, Instant};

/// Far above any boot, even an emulated one on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// Tries until `attempt` gives something, or [`PATIENCE`] has run out. The pauses grow with the wait.
pub fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let (result, waited) = (attempt(), started.elapsed());
        if result.is_some() || waited > PATIENCE {
            return result;
        }
        std::thread::sleep(
            (waited / 4).clamp(Duration::from_micros(300), Duration::from_millis(200)),
        );
    }
}

/// As [`wait_for`], but fails the test if the time runs out.
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    let Some(result) = wait_for(attempt) else {
        panic!("gave up waiting until {what}");
    };
    result
}
