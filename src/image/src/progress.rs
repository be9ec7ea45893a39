//! Telling the user, on standard error, how far a pull or a conversion is. A quick one shows nothing.

use std::io::{self, Read, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use jumpjack_base::lock;
use jumpjack_error::printable;

const BAR_DELAY: Duration = Duration::from_millis(500);
const BAR_PERIOD: Duration = Duration::from_millis(100);
/// Off a terminal there is one line at each of these times, in seconds from the start.
const LINE_TIMES: [u64; 5] = [5, 30, 120, 600, 1800];

#[derive(Clone, Default)]
struct Stage {
    doing: String,
    done: u64,
    total: Option<u64>,
}

/// How far a piece of work is. The default one shows nothing.
#[derive(Default)]
pub struct Progress {
    stage: Arc<Mutex<Stage>>,
    /// A thread shows it, so that it appears while the work waits too. It ends when the channel closes.
    display: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// Shows the work on the image `name` until it is dropped.
    pub fn shown(name: &str) -> Self {
        let (stage, (sender, end)) = (Arc::default(), mpsc::channel());
        let display = Display {
            name: printable(name),
            stage: Arc::clone(&stage),
            end,
        };
        // The work is worth doing unseen.
        let thread = thread::Builder::new().spawn(|| display.run()).ok();
        let display = thread.map(|thread| (sender, thread));
        Self { stage, display }
    }

    /// Begins a stage of `total` bytes.
    pub fn begin(&self, doing: impl Into<String>, total: Option<u64>) {
        let (doing, done) = (doing.into(), 0);
        *lock(&self.stage) = Stage { doing, done, total };
    }

    pub(crate) fn done(&self) -> u64 {
        lock(&self.stage).done
    }

    pub(crate) fn reach(&self, done: u64) {
        lock(&self.stage).done = done;
    }

    /// Counts `bytes` more of the stage as done.
    pub fn advance(&self, bytes: usize) {
        lock(&self.stage).done += bytes as u64;
    }

    /// Advances by what is read from `source`.
    pub fn counting<'a>(&'a self, source: impl Read + 'a) -> impl Read + 'a {
        Counting(source, self)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.display.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

struct Counting<'a, R>(R, &'a Progress);

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.advance(count))
    }
}

struct Display {
    name: String,
    stage: Arc<Mutex<Stage>>,
    end: Receiver<()>,
}

impl Display {
    fn run(self) {
        match ProgressDrawTarget::stderr() {
            terminal if !terminal.is_hidden() => self.draw_bar(terminal),
            _ => self.write_lines(),
        }
    }

    /// Gives nothing if the work ends first.
    fn stage_after(&self, wait: Duration) -> Option<Stage> {
        let goes_on = self.end.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
        goes_on.then(|| lock(&self.stage).clone())
    }

    fn draw_bar(&self, terminal: ProgressDrawTarget) {
        let Some(mut stage) = self.stage_after(BAR_DELAY) else {
            return;
        };
        let bar = ProgressBar::with_draw_target(None, terminal);
        loop {
            let template = match stage.total {
                Some(_) => "{prefix} [{bar:20}] {wide_msg}",
                None => "{prefix} {spinner} {wide_msg}",
            };
            let style = ProgressStyle::with_template(template).expect("both are valid");
            bar.set_style(style.progress_chars("=> ").tick_chars("|/-\\ "));
            bar.set_prefix(stage.doing.clone());
            bar.update(|state| {
                state.set_len(stage.total.unwrap_or(0));
                state.set_pos(stage.done);
            });
            bar.set_message(format!("{}  {}", stage.amount(), self.name));
            match self.stage_after(BAR_PERIOD) {
                Some(next) => stage = next,
                None => return bar.finish_and_clear(),
            }
        }
    }

    fn write_lines(&self) {
        let start = Instant::now();
        for time in LINE_TIMES.map(Duration::from_secs) {
            let Some(stage) = self.stage_after(time.saturating_sub(start.elapsed())) else {
                return;
            };
            let line = format!(
                "jumpjack: {}: {}, {}",
                self.name,
                stage.doing,
                stage.amount()
            );
            // Nobody may be reading, and that is no reason to stop the work.
            let _ = writeln!(io::stderr(), "{}", line.trim_end_matches([',', ' ']));
        }
    }
}

impl Stage {
    fn amount(&self) -> String {
        match (self.done, self.total) {
            (done, Some(total)) => format!("{} of {}", HumanBytes(done), HumanBytes(total)),
            (0, None) => String::new(),
            (done, None) => HumanBytes(done).to_string(),
        }
    }
}
