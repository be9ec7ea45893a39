//! The host's requests and init's reports.

use std::ffi::OsString;

use jumpjack_error::Error;
use serde::{Deserialize, Serialize};

use super::{ContainerId, Control, Launch, Message, Setup};
use crate::function::{MAX_EXTENSION_ERROR, MAX_RESPONSE};
use crate::state::MAX_PIECE;

/// Names a process and its streams. The host chooses it.
pub type ProcessId = u32;

/// From the host to init.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Set the guest up. It is the first request, and comes once.
    SetUp(Setup),
    /// Start a process.
    Spawn(ProcessId, Process),
    /// Send it this signal. Those of a terminal go to its whole process group.
    Signal(ProcessId, u8),
    /// Change the size of its terminal.
    Resize(ProcessId, WindowSize),
    /// Join the [streams of this number](super::StreamId::Connection) to a loopback TCP port.
    Connect(u32, u16),
    /// Answer with [`Report::Pong`].
    Ping,
    /// Give the waiting [runtime](Role::Runtime) the event in the payload.
    Invoke(Invocation),
    /// Run Lambda's shutdown phase, and answer with [`Report::ShutDown`].
    ShutDown(ShutdownReason),
    /// The payload is the next piece of a replica's [state](crate::state), or empty at its end. These
    /// follow a [`Request::SetUp`] that has a state.
    Restore,
    /// Report how that state has changed since it was restored or last compared.
    Compare,
    /// In a pod: start a process in a container.
    Launch(ProcessId, Launch),
    /// In a pod: act on a container, and answer under this ticket.
    Control(u32, ContainerId, Control),
}

/// From init to the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// The guest is set up.
    Ready,
    /// Init cannot go on.
    Failed(Error),
    /// A process could not be started. If `exec` failed, the error's kind is `NotFound`,
    /// `PermissionDenied` or `Unsupported`; otherwise it is none of those.
    NotStarted(ProcessId, Error),
    /// A process has ended.
    Ended(ProcessId, Status),
    /// The guest has run out of memory.
    OutOfMemory,
    /// The answer to [`Request::Ping`].
    Pong,
    /// The runtime asks for an event, and so does every extension.
    Waiting,
    /// The runtime is about to get the event.
    Taken,
    /// The payload is the runtime's response or error. Before the first event, it is why the
    /// runtime cannot start. A [streamed](Invocation::stream) response has all come before this,
    /// and the payload is only its error.
    Answered {
        /// Whether the payload is an error.
        is_error: bool,
        /// The time since [`Report::Taken`], by the guest's clock.
        microseconds: u32,
    },
    /// The first extension has registered, so the guest wants a [`Request::ShutDown`] before its end.
    Extended,
    /// An extension could not start, has reported an error or has exited. The payload is the error.
    ExtensionFailed,
    /// The shutdown phase is over.
    ShutDown,
    /// The payload is the next piece of the answer to [`Request::Compare`].
    Changes,
    /// That answer is whole.
    Compared,
    /// A [launched](Request::Launch) process runs, under this pid of the guest's.
    Started(ProcessId, u32),
    /// The answer to the [`Request::Control`] with this ticket.
    Done(u32, Result<Vec<String>, Error>),
    /// The kernel has killed a process of this container for memory.
    OomKilled(ContainerId),
}

impl Message for Request {
    /// More than Linux lets a process have in arguments and variables.
    const MAX_HEAD: usize = 16 << 20;

    fn max_payload(&self) -> usize {
        match self {
            Self::Invoke(_) => MAX_RESPONSE,
            Self::Restore => MAX_PIECE,
            _ => 0,
        }
    }
}

impl Message for Report {
    /// An error may quote the longest argument that Linux allows.
    const MAX_HEAD: usize = 1 << 20;

    fn max_payload(&self) -> usize {
        match self {
            Self::Answered { .. } => MAX_RESPONSE,
            Self::ExtensionFailed => MAX_EXTENSION_ERROR,
            Self::Changes => MAX_PIECE,
            _ => 0,
        }
    }
}

/// A process to start. It leads a session of its own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Its whole environment. Of two variables with one name, the later counts.
    pub environment: Vec<(OsString, OsString)>,
    /// Whom it runs as.
    pub user: User,
    /// Its working folder, in place of `/`. It must exist.
    pub folder: Option<OsString>,
    /// Its standard streams.
    pub streams: Streams,
    /// What else init does for it.
    pub role: Role,
}

/// Whom a process runs as.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum User {
    /// Init's own user.
    #[default]
    Root,
    /// `USER` or `USER:GROUP`, as the root's `/etc` has them. `HOME` is that user's, unless it is given.
    Named(String),
    /// A user and a group, with no supplementary groups.
    Ids(u32, u32),
}

/// What a process is to its guest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Its end affects no other process.
    #[default]
    Ordinary,
    /// When it ends, init kills all others and flushes the drives, and only then reports its end.
    Main,
    /// A Lambda runtime, to which init serves the Runtime API. Without a command or a folder, it gets
    /// Lambda's. Its standard output reaches the host before any later report about it.
    Runtime,
}

/// What a process's standard streams are to be.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streams {
    /// Input and output are a terminal of this size, and not pipes.
    pub terminal: Option<WindowSize>,
    /// Without a terminal, standard input is a pipe from the host, and not `/dev/null`.
    pub has_stdin: bool,
    /// Standard error goes where standard output does, which keeps the two in order.
    pub merge_stderr: bool,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// With this exit code.
    Exited(u8),
    /// By this signal.
    Killed(u8),
}

impl Status {
    /// The status that a shell would give.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => signal.saturating_add(128),
        }
    }
}

/// A call of a function, less its event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invocation {
    /// The request's id.
    pub id: String,
    /// HTTP headers for the runtime. Each ends in CRLF.
    pub headers: String,
    /// The time limit, from which init works out the deadline by the guest's clock.
    pub timeout: std::time::Duration,
    /// The caller takes the response as it comes, on the [stream of this number](super::StreamId::Response).
    pub stream: Option<u32>,
    /// For a replica: the call's time since 1970. The guest's clock is set to it, and the deadline counts from it.
    pub time: Option<std::time::Duration>,
}

/// What extensions are told of why their sandbox ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShutdownReason {
    /// It is no longer needed.
    Spindown,
    /// A call has exceeded its time limit.
    Timeout,
    /// The runtime or an extension has failed.
    Failure,
}
