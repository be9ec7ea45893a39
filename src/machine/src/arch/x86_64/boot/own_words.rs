//! The words of `boot_args` that speak to the monitor, for platforms that can send it nothing else.
//! Linux takes them for the parameters of an absent module, and ignores them.

use jumpjack_error::{Context, Error, Result, closest};
use jumpjack_rando::{CommandLine, Mode};

const PREFIX: &str = "jumpjack.";
const RANDOMIZATION: &str = "randomization";
const EXPOSE_SYMBOLS: &str = "expose_symbols";

pub(super) struct OwnWords {
    pub least_randomization: Mode,
    pub expose_symbols: bool,
}

impl OwnWords {
    /// They count even after `--`, and a near miss is an error: a demand must not pass unheard.
    pub fn of(line: &CommandLine) -> Result<Self> {
        let mut words = Self {
            least_randomization: Mode::None,
            expose_symbols: false,
        };
        for (name, value) in line.all_parameters() {
            if let Some(own) = name.strip_prefix(PREFIX) {
                (words.take(own, value)).context(|| format!("{name} in boot_args"))?;
            }
        }
        Ok(words)
    }

    fn take(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        match (name, value) {
            (RANDOMIZATION, Some("auto")) => {}
            (RANDOMIZATION, mode) => {
                let mode = mode.unwrap_or_default().parse()?;
                self.least_randomization = self.least_randomization.max(mode);
            }
            (EXPOSE_SYMBOLS, None | Some("1" | "true")) => self.expose_symbols = true,
            (EXPOSE_SYMBOLS, Some("0" | "false")) => self.expose_symbols = false,
            (EXPOSE_SYMBOLS, Some(other)) => {
                let error = Error::new(format!("it cannot be \"{other}\""));
                return Err(error.help("give the word without a value"));
            }
            _ => {
                if let Some(meant) = closest(name, [RANDOMIZATION, EXPOSE_SYMBOLS]) {
                    let help = format!("did you mean {PREFIX}{meant}?");
                    return Err(Error::new("it is not known").help(help));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<(Mode, bool)> {
        OwnWords::of(&CommandLine::new(line)).map(|it| (it.least_randomization, it.expose_symbols))
    }

    #[test]
    fn the_strongest_demand_counts_wherever_it_stands() {
        for (line, words) in [
            ("quiet jumpjack.loader=x", (Mode::None, false)),
            ("jumpjack.expose_symbols", (Mode::None, true)),
            (
                "a -- jumpjack.randomization=\"kaslr\"",
                (Mode::Kaslr, false),
            ),
            (
                "jumpjack.randomization=fgkaslr jumpjack.randomization=none",
                (Mode::Fgkaslr, false),
            ),
        ] {
            assert_eq!(read(line), Ok(words), "{line}");
        }
    }

    #[test]
    fn a_mistyped_word_is_refused() {
        for word in [
            "randomisation=kaslr",
            "randomization",
            "randomization=yes",
            "expose-symbols",
            "expose_symbols=maybe",
        ] {
            assert!(read(&format!("{PREFIX}{word}")).is_err(), "{word}");
        }
    }
}
