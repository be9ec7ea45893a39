//! What a monitor or QEMU prints: the guest's console, and the process's own log.

use std::collections::VecDeque;

use jumpjack_error::printable;
use jumpjack_error::report::{Ending, Record};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

/// Enough for a panic with its registers and call trace.
const TAIL_LINES: usize = 50;
/// Longer lines are split.
const MAX_CONSOLE_LINE: u64 = 4096;
const MAX_RECORD: u64 = 64 << 10;
/// A sound monitor logs far less in its life. One that was taken over finds the pipe closed.
const MAX_LOG: u64 = 1 << 20;

/// The last lines of an output, safe to print.
#[derive(Default)]
pub struct Tail(pub VecDeque<String>);

impl Tail {
    fn push(&mut self, line: &str) {
        if self.0.len() == TAIL_LINES {
            self.0.pop_front();
        }
        self.0.push_back(printable(line));
    }
}

async fn each_line(source: impl AsyncRead + Unpin, limit: u64, mut take: impl FnMut(&str)) {
    let (mut source, mut line) = (BufReader::new(source), Vec::new());
    while let Ok(1..) = (&mut source).take(limit).read_until(b'\n', &mut line).await {
        match String::from_utf8_lossy(&line).trim_end() {
            "" => {}
            text => take(text),
        }
        line.clear();
    }
}

pub async fn read_console(source: impl AsyncRead + Unpin) -> Tail {
    let mut tail = Tail::default();
    each_line(source, MAX_CONSOLE_LINE, |line| tail.push(line)).await;
    tail
}

/// Reads the records of a monitor or a jailer. A line that is none, such as a panic's, counts as a message.
pub async fn read_log(
    source: impl AsyncRead + Unpin,
    mut on_message: impl FnMut(&str),
) -> (Tail, Option<Ending>) {
    let (mut tail, mut ending) = (Tail::default(), None);
    let mut pass = |message: &str| {
        on_message(message);
        tail.push(message);
    };
    each_line(
        source.take(MAX_LOG),
        MAX_RECORD,
        |line| match serde_json::from_str(line) {
            Ok(Record::Ending(last)) => ending = Some(last),
            Ok(Record::Log { message, .. }) => pass(&message),
            Err(_) => pass(line),
        },
    )
    .await;
    (tail, ending)
}

#[cfg(test)]
mod tests {
    use jumpjack_error::{Error, ErrorKind};

    use super::*;

    #[tokio::test]
    async fn a_flood_without_line_ends_leaves_a_bounded_tail() {
        let Tail(lines) = read_console(tokio::io::repeat(b'x').take(1 << 20)).await;
        assert_eq!(lines.len(), TAIL_LINES);
        assert!(lines.iter().all(|it| it.len() as u64 == MAX_CONSOLE_LINE));
    }

    #[tokio::test]
    async fn a_guest_cannot_drive_the_terminal() {
        let Tail(lines) = read_console(&b"a\x1b[2J\rb\xff\r\n\r\n"[..]).await;
        assert_eq!(lines, ["a\\u{1b}[2J\\rb\u{fffd}"]);
    }

    #[tokio::test]
    async fn only_a_record_gives_the_ending_and_its_error_keeps_its_kind() {
        let ending = Ending::failure(Error::new("taken").with_kind(ErrorKind::Busy), 1);
        let text = Record::Ending(ending.clone()).to_line() + "error: only text\n";
        let (Tail(lines), found) = read_log(text.as_bytes(), |_| ()).await;
        assert_eq!(found, Some(ending));
        assert_eq!(lines, ["error: only text"]);
    }
}
