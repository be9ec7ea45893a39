//! Whether another thread would find a core to run on.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use rustix::thread::sched_getaffinity;

/// The file that counts the host's runnable threads, and the count of its cores.
static HOST: OnceLock<Option<(File, usize)>> = OnceLock::new();

fn host() -> Option<&'static (File, usize)> {
    let open = || {
        let online = fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
        Some((File::open("/proc/loadavg").ok()?, count_listed(&online)?))
    };
    HOST.get_or_init(open).as_ref()
}

/// Opens what [`spare_cores`] reads, for a process that is about to give up opening files.
pub fn watch_cores() {
    host();
}

/// How many threads beside the caller are worth starting now. None are while threads queue for the
/// host's cores, since a helper then only adds to the work. A jail hides that, and counts as idle.
pub fn spare_cores() -> usize {
    let others = sched_getaffinity(None).map_or(0, |cores| cores.count() as usize - 1);
    let is_crowded = |(file, cores): &(File, usize)| {
        let mut line = [0; 64];
        let length = file.read_at(&mut line, 0).unwrap_or(0);
        count_runnable(&String::from_utf8_lossy(&line[..length])).is_some_and(|it| it > *cores)
    };
    if others > 0 && host().is_some_and(is_crowded) {
        0
    } else {
        others
    }
}

/// For a list such as `0-3,8`.
fn count_listed(list: &str) -> Option<usize> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    list.trim().split(',').map(count).sum()
}

fn count_runnable(loadavg: &str) -> Option<usize> {
    loadavg.split([' ', '/']).nth(3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linuxs_two_files_are_read() {
        assert_eq!(
            [count_listed("0\n"), count_listed("0-3,8,10-11\n")],
            [Some(1), Some(7)]
        );
        assert_eq!(count_runnable("0.52 1.58 2.59 21/407 17169\n"), Some(21));
        assert!(host().is_some_and(|(_, cores)| *cores > 0));
    }
}
