//! The README's chart: our time beside each peer's.

use std::fmt::Write;

const LINE: usize = 20;
const LABELS: f64 = 290.0;
const LONGEST_BAR: f64 = 330.0;

/// A label, and a time in ms.
type Bar = (String, f64);

pub struct Group {
    pub title: String,
    pub ours: Bar,
    pub peers: Vec<Bar>,
}

/// Each group has a scale of its own, from zero.
pub fn draw(groups: &[Group]) -> String {
    let (mut body, mut y) = (String::new(), LINE);
    let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    for Group { title, ours, peers } in groups {
        let _ = writeln!(
            body,
            r#"<text x="10" y="{y}" font-weight="bold">{}</text>"#,
            escaped(title)
        );
        let longest = peers.iter().map(|it| it.1).fold(ours.1, f64::max);
        let ours = (format!("jumpjack, {}", ours.0), ours.1, "#1b7f5c");
        let peers = peers
            .iter()
            .map(|(label, ms)| (label.clone(), *ms, "#9aa0a6"));
        for (label, ms, colour) in [ours].into_iter().chain(peers) {
            y += LINE;
            let (label, width, top) = (escaped(&label), LONGEST_BAR * ms / longest, y - 12);
            let _ = writeln!(
                body,
                r#"<text x="20" y="{y}">{label}</text><rect x="{LABELS}" y="{top}" width="{width:.1}" height="15" fill="{colour}"/><text x="{:.1}" y="{y}">{ms:.1} ms</text>"#,
                LABELS + width + 6.0
            );
        }
        y += 3 * LINE / 2;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
{body}<text x="10" y="{y}" fill="#5f6368">Native medians, to the guest's first instruction. The peers do not randomize. Each group has its own scale.</text>
</svg>
"##,
        y + LINE / 2
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_to_scale_and_names_stay_text() {
        let chart = draw(&[Group {
            title: "a".into(),
            ours: ("kaslr".into(), 1.0),
            peers: vec![("<b> & c".into(), 4.0)],
        }]);
        for part in [r#"width="82.5""#, r#"width="330.0""#, "&lt;b> &amp; c"] {
            assert!(chart.contains(part), "{chart}");
        }
    }
}
