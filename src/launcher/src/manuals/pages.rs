//! The man pages: what clap knows of a command, and its sections in `sections.toml`.

use std::collections::BTreeMap;
use std::io;

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use serde::Deserialize;

/// What a page says beyond the command's `--help`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sections {
    /// Each status, and its meaning.
    statuses: Vec<(String, String)>,
    /// What each example does, and its lines for a shell.
    examples: Vec<(String, String)>,
}

/// The file name and the text of the page of `program`, and of each command under it.
pub fn of(program: Command) -> io::Result<Vec<(String, String)>> {
    let sections = sections();
    let render = |command| {
        let (page, mut text) = (Man::new(command), Vec::new());
        page.render(&mut text)?;
        let (file, mut text) = (
            page.get_filename(),
            String::from_utf8_lossy(&text).into_owned(),
        );
        if let Some(sections) = sections.get(file.trim_end_matches(".1")) {
            let end = text.find(".SH VERSION\n").unwrap_or(text.len());
            text.insert_str(end, &sections.render());
        }
        Ok((file, text))
    };
    let mut program = program.disable_help_subcommand(true);
    program.build();
    family(&program).into_iter().map(render).collect()
}

/// By the page's name. They are kept as text, which costs the other commands nothing at their start.
fn sections() -> BTreeMap<String, Sections> {
    toml::from_str(include_str!("sections.toml")).expect("a test parses it")
}

fn family(command: &Command) -> Vec<Command> {
    let children = command.get_subcommands().filter(|it| !it.is_hide_set());
    children.flat_map(family).chain([command.clone()]).collect()
}

impl Sections {
    fn render(&self) -> String {
        let mut roff = Roff::new();
        roff.control("SH", ["EXIT STATUS"]);
        for (status, meaning) in &self.statuses {
            roff.control("TP", [])
                .text([bold(status)])
                .text([roman(meaning)]);
        }
        roff.control("SH", ["EXAMPLES"]);
        for (purpose, lines) in &self.examples {
            roff.control("PP", []).text([roman(purpose)]);
            roff.control("PP", [])
                .control("RS", ["4"])
                .control("EX", []);
            roff.text([roman(lines)]);
            roff.control("EE", []).control("RE", []);
        }
        roff.render()
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::Arguments;

    /// The commands in `lines` and their pipelines, without variables and redirections.
    fn commands(lines: &str) -> Vec<Vec<String>> {
        let mut commands = Vec::new();
        for line in lines.replace("\\\n", "").lines() {
            let mut words = shlex::split(line).expect(line);
            words.retain(|word| !word.starts_with(['<', '>']));
            words.drain(
                ..words
                    .iter()
                    .take_while(|it| it.starts_with("JUMPJACK_"))
                    .count(),
            );
            commands.extend(words.split(|it| it == "|" || it == "||").map(<[_]>::to_vec));
        }
        commands
    }

    #[test]
    fn every_page_has_statuses_and_an_example_of_its_own_command() {
        let pages = of(Arguments::command()).unwrap().into_iter();
        let mut names: Vec<_> = pages.map(|(file, _)| file.replace(".1", "")).collect();
        names.extend(["jumpjack-vmm".into(), "jumpjack-jailer".into()]);
        names.sort();
        assert_eq!(names, sections().into_keys().collect::<Vec<_>>());
        for (name, sections) in sections() {
            let mut shown = sections.examples.iter().flat_map(|it| commands(&it.1));
            assert!(shown.any(|it| it.join("-").starts_with(&name)), "{name}");
            assert!(sections.statuses.len() > 1, "{name}");
        }
    }

    #[test]
    fn every_example_of_the_launcher_parses() {
        let examples = sections().into_values().flat_map(|it| it.examples);
        let ours = examples.flat_map(|it| commands(&it.1));
        let ours: Vec<_> = ours.filter(|words| words[0] == "jumpjack").collect();
        assert!(!ours.is_empty());
        let refusal = |words| {
            Some(format!(
                "{words:?}: {}",
                Arguments::try_parse_from(words).err()?
            ))
        };
        let refusals: Vec<_> = ours.iter().filter_map(refusal).collect();
        assert!(refusals.is_empty(), "{}", refusals.concat());
    }

    #[test]
    fn every_example_fits_a_terminal() {
        /// Of 80 columns, man takes the rest for its margins and the indent.
        const COLUMNS: usize = 67;
        for (_, lines) in sections().into_values().flat_map(|it| it.examples) {
            assert!(lines.lines().all(|it| it.len() <= COLUMNS), "{lines}");
        }
    }
}
