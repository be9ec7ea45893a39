//! Telling that a guest has run out of memory.
//!
//! Linux kills for memory only once it can free none, and it can always drop code that it has just
//! read. So a program that has used up its memory may spend all its time reading itself again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

const PAGES_PER_MIB: u64 = 256;
/// With more of its files in memory than this, a program that reads them again is merely busy.
const SCANT_CACHE: u64 = 4 * PAGES_PER_MIB;
const LEAST_REREAD: u64 = PAGES_PER_MIB;
/// A shorter peak may pass.
const STARVED_SECONDS: u32 = 3;

static HAS_STARVED: AtomicBool = AtomicBool::new(false);

/// Whether the kernel has killed for memory, or [`await_starvation`] has returned.
pub fn has_run_out() -> bool {
    HAS_STARVED.load(Ordering::SeqCst) || count(&statistics(), "oom_kill") > 0
}

/// Waits until the guest thrashes.
pub fn await_starvation() {
    let (mut starved_seconds, mut reread_before) = (0, 0);
    while starved_seconds < STARVED_SECONDS {
        thread::sleep(Duration::from_secs(1));
        let now = statistics();
        let cached = count(&now, "nr_active_file") + count(&now, "nr_inactive_file");
        let reread = count(&now, "workingset_refault_file");
        if cached < SCANT_CACHE && reread.saturating_sub(reread_before) > cached.max(LEAST_REREAD) {
            starved_seconds += 1;
        } else {
            starved_seconds = 0;
        }
        reread_before = reread;
    }
    HAS_STARVED.store(true, Ordering::SeqCst);
}

fn statistics() -> String {
    fs::read_to_string("/proc/vmstat").unwrap_or_default()
}

/// Zero if this kernel does not keep it.
fn count(statistics: &str, name: &str) -> u64 {
    (statistics.lines())
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or_default()
}
