//! Limits: as files of a cgroup in the guest, and as the size of a microVM.

use std::collections::BTreeMap;

use jumpjack_error::Result;
use serde::{Deserialize, Serialize};

use super::refusal;

const DEFAULT_PERIOD: i64 = 100_000;
const SHARES_PER_CPU: i64 = 1024;

/// Only `unified` reaches the guest. The rest is either put into that, or is about the host's
/// processors, disks, devices and swap, of which the guest has none.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    #[serde(skip_serializing)]
    memory: Memory,
    #[serde(skip_serializing)]
    cpu: Cpu,
    #[serde(skip_serializing)]
    pids: Limit,
    #[serde(skip_serializing)]
    hugepage_limits: Vec<Limit>,
    pub(super) unified: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
struct Memory {
    limit: Option<i64>,
    reservation: Option<i64>,
}

#[derive(Clone, Default, Deserialize)]
struct Cpu {
    shares: Option<i64>,
    quota: Option<i64>,
    period: Option<i64>,
}

#[derive(Clone, Default, Deserialize)]
struct Limit {
    limit: Option<i64>,
}

impl Resources {
    /// A number of zero is not set, and one below zero lifts the limit.
    pub fn files(&self) -> Result<BTreeMap<String, String>> {
        if self.hugepage_limits.iter().any(|it| it.limit > Some(0)) {
            return Err(refusal("huge pages", "leave them out of its resources"));
        }
        let limit = |number: Option<i64>| match number? {
            0 => None,
            ..0 => Some("max".to_owned()),
            number => Some(number.to_string()),
        };
        let period = self
            .cpu
            .period
            .filter(|&it| it > 0)
            .unwrap_or(DEFAULT_PERIOD);
        // The range of shares, laid onto that of weights.
        let weight = |shares: i64| 1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142;
        let named = [
            ("memory.max", limit(self.memory.limit)),
            ("memory.low", limit(self.memory.reservation)),
            ("pids.max", limit(self.pids.limit)),
            (
                "cpu.max",
                limit(self.cpu.quota).map(|it| format!("{it} {period}")),
            ),
            (
                "cpu.weight",
                limit(self.cpu.shares.filter(|&it| it > 0).map(weight)),
            ),
        ];
        let mut files: BTreeMap<_, _> = (named.into_iter())
            .filter_map(|(file, value)| Some((file.to_owned(), value?)))
            .collect();
        for (file, value) in &self.unified {
            match file.split_once('.') {
                Some(("memory", name)) if name.starts_with("swap.") => {}
                Some(("memory" | "cpu" | "pids", name)) if !name.contains('/') => {
                    files.insert(file.clone(), value.clone());
                }
                _ => {
                    let way_out = "limit only its memory, its CPU time and its processes";
                    return Err(refusal(format_args!("the limit {file:?}"), way_out));
                }
            }
        }
        Ok(files)
    }

    pub fn demand(&self) -> Demand {
        let period = self.cpu.period.unwrap_or(DEFAULT_PERIOD);
        Demand::new(
            self.memory.limit,
            self.cpu.quota.map(|it| (it, period)),
            self.cpu.shares,
        )
    }
}

/// What the containers of a microVM may use together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Demand {
    pub memory_mib: Option<u64>,
    /// By their limit, rounded up.
    pub cpus: Option<u64>,
    /// By their request, rounded up.
    pub least_cpus: u64,
}

impl Demand {
    pub fn new(memory: Option<i64>, quota: Option<(i64, i64)>, shares: Option<i64>) -> Self {
        let ratio = |(a, b): (i64, i64)| {
            (a > 0 && b > 0).then(|| a.cast_unsigned().div_ceil(b.cast_unsigned()))
        };
        Self {
            memory_mib: memory.and_then(|it| ratio((it, 1 << 20))),
            cpus: quota.and_then(ratio),
            least_cpus: shares
                .and_then(|it| ratio((it, SHARES_PER_CPU)))
                .unwrap_or(1),
        }
    }
}
