//! A sandbox's microVM, and the runtime's process in it.

use std::collections::BTreeMap;

use jumpjack_init::function::RUNTIME_API;
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{Process, Role, Root, Setup, Streams, User};
use jumpjack_sandbox::{Console, VmConfig};

use crate::plan::{Function, Plan};

/// The user and the group of a function, as on Lambda.
const USER: User = User::Ids(993, 990);
/// Lambda's, which an image or a function's settings may replace.
const DEFAULTS: [(&str, &str); 7] = [
    (
        "PATH",
        "/var/lang/bin:/usr/local/bin:/usr/bin:/bin:/opt/bin",
    ),
    (
        "LD_LIBRARY_PATH",
        "/var/lang/lib:/lib64:/usr/lib64:/var/runtime:/var/runtime/lib:/var/task:/var/task/lib:/opt/lib",
    ),
    ("LAMBDA_TASK_ROOT", "/var/task"),
    ("LAMBDA_RUNTIME_DIR", "/var/runtime"),
    ("LANG", "en_US.UTF-8"),
    ("TZ", ":UTC"),
    ("_HANDLER", ""),
];

pub fn config(plan: &Plan, function: &Function, uplink: Option<&Uplink>) -> VmConfig {
    let mut config = VmConfig::new(plan.kernel.clone(), plan.initramfs.clone(), Console::Absent);
    config.set_size(function.cpus, function.memory_mib);
    config.set_randomization(plan.randomization);
    config.add_drive(function.disk.clone(), true);
    uplink.iter().for_each(|it| config.set_uplink(it));
    config.has_api = true;
    config
}

pub fn setup(uplink: Option<&Uplink>) -> Setup {
    Setup {
        root: Root::HardenedDisk,
        network: uplink.map(|it| it.guest.clone()),
        ..Setup::default()
    }
}

pub fn runtime(plan: &Plan, function: &Function, sandbox: u64) -> Process {
    let mut environment: BTreeMap<&str, String> =
        DEFAULTS.map(|(name, value)| (name, value.into())).into();
    environment
        .extend(["AWS_REGION", "AWS_DEFAULT_REGION"].map(|name| (name, plan.region.clone())));
    environment.extend(
        function
            .environment
            .iter()
            .map(|(name, value)| (&**name, value.clone())),
    );
    environment.extend([
        ("AWS_LAMBDA_RUNTIME_API", RUNTIME_API.into()),
        ("AWS_LAMBDA_FUNCTION_NAME", function.name.clone()),
        ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
        (
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE",
            function.memory_mib.to_string(),
        ),
        ("AWS_LAMBDA_INITIALIZATION_TYPE", "on-demand".into()),
        (
            "AWS_LAMBDA_LOG_GROUP_NAME",
            format!("/aws/lambda/{}", function.name),
        ),
        ("AWS_LAMBDA_LOG_STREAM_NAME", sandbox.to_string()),
    ]);
    Process {
        command: function.command.iter().map(Into::into).collect(),
        environment: environment
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        user: USER,
        folder: Some(function.working_folder.clone().into()),
        streams: Streams {
            merge_stderr: true,
            ..Streams::default()
        },
        role: Role::Runtime,
    }
}
