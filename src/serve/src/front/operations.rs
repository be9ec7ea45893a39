//! The names of Lambda's operations, so that one which is not served can be refused by its name.

/// A name, a method and a path on each line. A `*` is one segment.
const OPERATIONS: &str = include_str!("operations.txt");

pub fn find(method: &str, path: &[&str], query: Option<&str>) -> Option<&'static str> {
    let matching = OPERATIONS.lines().filter_map(|line| {
        let (name, route) = line.split_once(' ')?;
        let route = route.strip_prefix(method)?.strip_prefix(" /")?;
        let (route, pair) = route.split_once('?').unwrap_or((route, ""));
        let is_same = route.split('/').count() == path.len()
            && (route.split('/').zip(path)).all(|(ours, &given)| ours == "*" || ours == given);
        let has_pair = pair.is_empty() || query?.split('&').any(|it| it == pair);
        (is_same && has_pair).then_some((!pair.is_empty(), name))
    });
    // Two may differ only in that one has a query.
    matching.max().map(|(_, name)| name)
}
