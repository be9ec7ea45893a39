//! Repeated measurements, and what to make of them.

/// Measures the cases in turn, so that a slow spell of the machine falls on all of them. Each round
/// begins one further on, since in a virtual machine the first to touch fresh memory pays for it. Returns each case's results, less the warm-ups.
pub fn interleave<C, T>(
    cases: &[C],
    warm_ups: usize,
    rounds: usize,
    mut measure: impl FnMut(&C, usize) -> T,
) -> Vec<Vec<T>> {
    let mut results: Vec<_> = cases.iter().map(|_| Vec::new()).collect();
    for round in 0..warm_ups + rounds {
        for index in (round..round + cases.len()).map(|turn| turn % cases.len()) {
            let result = measure(&cases[index], round);
            if round >= warm_ups {
                results[index].push(result);
            }
        }
    }
    results
}

/// Shown as `median (low to high)`, with the precision asked for.
pub struct Spread {
    pub median: f64,
    pub quartiles: [f64; 2],
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let count = values.len();
        Self {
            median: values[count / 2],
            quartiles: [values[count / 4], values[3 * count / 4]],
        }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ([low, high], digits) = (self.quartiles, formatter.precision().unwrap_or(1));
        let median = self.median;
        write!(
            formatter,
            "{median:>6.digits$} ({low:.digits$} to {high:.digits$})"
        )
    }
}

/// What follows a figure that has a target.
pub fn verdict(target: f64, is_met: bool) -> String {
    format!(
        " (target {target}: {})",
        if is_met { "met" } else { "MISSED" }
    )
}

/// In seconds.
pub fn timed(work: impl FnOnce()) -> f64 {
    let start = std::time::Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn at_most(label: &str, figure: f64, target: f64) -> bool {
    println!(
        "  {label}: {figure:.2}{}",
        verdict(target, figure <= target)
    );
    figure <= target
}

pub fn at_least(label: &str, figure: f64, target: f64) -> bool {
    println!(
        "  {label}: {figure:.2}{}",
        verdict(target, figure >= target)
    );
    figure >= target
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cases_take_turns_and_warm_ups_are_dropped() {
        let mut clock = 0..;
        let results = interleave(&['a', 'b'], 1, 2, |_, _| clock.next().unwrap());
        assert_eq!(results, [[3, 4], [2, 5]]);
    }
}
