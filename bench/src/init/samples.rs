//! Repeated timings of one operation, as rows of LEBench's CSV.

use std::time::Duration;

const CLOSE_SAMPLES: usize = 5;
const CLOSE: f64 = 1.05;

/// A `kbest` row and an `average` row, in seconds.
pub fn rows(name: &str, mut samples: Vec<Duration>) -> String {
    samples.sort();
    let average = samples
        .iter()
        .sum::<Duration>()
        .div_f64(samples.len() as f64);
    [("kbest", k_best(&samples)), ("average", average)]
        .map(|(kind, time)| format!("{name} {kind}:,{:.9},\n", time.as_secs_f64()))
        .concat()
}

/// The lowest sample that four others come within 5% of; failing that, the lowest.
fn k_best(ascending: &[Duration]) -> Duration {
    let mut groups = ascending.windows(CLOSE_SAMPLES);
    let group = groups.find(|group| group[CLOSE_SAMPLES - 1] <= group[0].mul_f64(CLOSE));
    group.unwrap_or(ascending)[0]
}
