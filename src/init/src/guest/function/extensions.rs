//! Finding a function's external extensions, and what they are started with.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use jumpjack_init::function::MAX_EXTENSIONS;
use jumpjack_init::protocol::{Process, Streams};

pub const FOLDER: &str = "/opt/extensions";
/// Lambda keeps these for the runtime, and so all whose names begin with an underscore.
const RUNTIME_VARIABLES: [&str; 7] = [
    "AWS_EXECUTION_ENV",
    "AWS_LAMBDA_LOG_GROUP_NAME",
    "AWS_LAMBDA_LOG_STREAM_NAME",
    "AWS_XRAY_CONTEXT_MISSING",
    "AWS_XRAY_DAEMON_ADDRESS",
    "LAMBDA_RUNTIME_DIR",
    "LAMBDA_TASK_ROOT",
];

/// All but the folders, and at most one more than is allowed.
pub fn find() -> Vec<PathBuf> {
    // Init is root, so a link must not lead it to list a folder of the kernel's.
    if !rustix::fs::statfs(FOLDER).is_ok_and(|it| it.f_type == libc::EXT4_SUPER_MAGIC) {
        return Vec::new();
    }
    let entries = fs::read_dir(FOLDER).into_iter().flatten();
    let paths = entries.map_while(Result::ok).map(|it| it.path());
    paths
        .filter(|it| !it.is_dir())
        .take(MAX_EXTENSIONS + 1)
        .collect()
}

/// The name under which it must register.
pub fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// It has the user and the folder of `runtime`.
pub fn process(path: &Path, runtime: &Process) -> Process {
    let is_shared = |name: &OsString| {
        !name.as_encoded_bytes().starts_with(b"_") && !RUNTIME_VARIABLES.iter().any(|it| name == it)
    };
    let mut process = Process {
        command: vec![path.into()],
        streams: Streams {
            merge_stderr: true,
            ..Streams::default()
        },
        ..runtime.clone()
    };
    process.environment.retain(|(name, _)| is_shared(name));
    process
}
