//! Telling that a guest has run out of memory.
//!
//! Linux kills for memory only once it can free none, and it can always drop code that it has just
//! read. So a program that has used up its memory may spend all its time reading itself again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

const PAGES_PER_MIB: u64 = 256;
/// With more of its files in memory than this, a program that reads them again is merely busy.
const MIN_PAGE_CACHE: u64 = 4 * PAGES_PER_MIB;
const MIN_REFAULTS: u64 = PAGES_PER_MIB;
/// A shorter peak may pass.
const THRASHING_SECONDS: u32 = 3;

static HAS_THRASHED: AtomicBool = AtomicBool::new(false);

/// Whether the kernel has killed for memory, or [`await_thrashing`] has returned.
pub fn has_run_out() -> bool {
    HAS_THRASHED.load(Ordering::SeqCst) || count(&statistics(), "oom_kill") > 0
}

/// Waits until the guest thrashes.
pub fn await_thrashing() {
    let (mut thrashing_seconds, mut refaults_before) = (0, 0);
    while thrashing_seconds < THRASHING_SECONDS {
        thread::sleep(Duration::from_secs(1));
        let now = statistics();
        let cached = count(&now, "nr_active_file") + count(&now, "nr_inactive_file");
        let refaults = count(&now, "workingset_refault_file");
        if cached < MIN_PAGE_CACHE
            && refaults.saturating_sub(refaults_before) > cached.max(MIN_REFAULTS)
        {
            thrashing_seconds += 1;
        } else {
            thrashing_seconds = 0;
        }
        refaults_before = refaults;
    }
    HAS_THRASHED.store(true, Ordering::SeqCst);
}

fn statistics() -> String {
    fs::read_to_string("/proc/vmstat").unwrap_or_default()
}

/// Zero if this kernel does not keep it.
pub fn count(statistics: &str, name: &str) -> u64 {
    (statistics.lines())
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or_default()
}
