//! Guessing what a misspelt name was meant to be.

/// The one of `known` that `word` is most likely a misspelling of, if any is close.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Longer than any name, and the distance takes time by the square.
    const LONGEST: usize = 64;
    let plain = |name: &str| name.trim().to_lowercase().replace(['-', '_', ' '], "");
    let word = Some(plain(word)).filter(|word| word.len() <= LONGEST)?;
    let distance = |name: &'a str| {
        let other = plain(name);
        let edits = strsim::osa_distance(&word, &other);
        let is_part = word.len().min(other.len()) >= 4
            && (other.starts_with(&word) || word.starts_with(&other));
        (edits <= other.len() / 3 || is_part).then_some((edits, name))
    };
    Some(known.into_iter().filter_map(distance).min()?.1)
}

/// A suggestion for a complaint of serde's about an unknown field or variant.
pub fn suggestion_for(complaint: &str) -> Option<String> {
    let (_, rest) = (complaint.split_once("unknown field `"))
        .or_else(|| complaint.split_once("unknown variant `"))?;
    let (word, known) = rest.rsplit_once("`, expected ")?;
    let meant = closest(word, known.split('`').skip(1).step_by(2))?;
    Some(format!("did you mean \"{meant}\"?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_a_suggestion_and_another_word_does_not() {
        let known = ["mem_size_mib", "smt", "vcpu_count"];
        for word in [
            "mem_size_mb",
            "memSizeMib",
            "mem-size-mib",
            "mem_size",
            "mme_size_mib",
        ] {
            assert_eq!(closest(word, known), Some("mem_size_mib"), "{word}");
        }
        for word in ["", "kernel", "m"] {
            assert_eq!(closest(word, known), None, "{word}");
        }
    }
}
