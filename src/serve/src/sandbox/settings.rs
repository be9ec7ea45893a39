//! A sandbox's microVM, and the runtime's process in it.

use std::path::{Path, PathBuf};

use jumpjack_init::function::RUNTIME_API;
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{
    Process, Role, Root, Setup, StateFolder, Streams, User, disk_device,
};
use jumpjack_sandbox::{Console, VmConfig};

use crate::plan::{Function, Plan};

/// The user and the group of a function, as on Lambda.
const USER: (u32, u32) = (993, 990);
const PATH: &str = "/var/lang/bin:/usr/local/bin:/usr/bin:/bin:/opt/bin";
const LIBRARY_PATH: &str = "/var/lang/lib:/lib64:/usr/lib64:/var/runtime:/var/runtime/lib:/var/task:/var/task/lib:/opt/lib";

pub fn config(plan: &Plan, function: &Function, uplink: Option<&Uplink>) -> VmConfig {
    let own = function.root.boot_files().map(<[_; 2]>::each_ref);
    let [kernel, initramfs] = own.unwrap_or([&plan.kernel, &plan.initramfs]);
    let mut config = VmConfig::new(kernel.clone(), initramfs.clone(), Console::Absent);
    config.set_size(function.cpus, function.memory_mib);
    config.set_randomization(plan.randomization);
    config.add_drive(function.root.disk.clone(), true);
    config
        .served
        .extend(function.root.signed.as_ref().map(|_| 0));
    uplink.iter().for_each(|it| config.set_uplink(it));
    config.has_api = true;
    config
}

/// After the root, in the order that [`setup`] expects.
pub fn add_disks(config: &mut VmConfig, scratch: &Path, task: Option<PathBuf>) {
    config.add_scratch(scratch.into());
    if let Some(task) = task {
        config.add_drive(task, true);
    }
}

pub fn setup(function: &Function, uplink: Option<&Uplink>) -> Setup {
    Setup {
        root: Root::HardenedDisk,
        scratch: Some(disk_device(1)),
        task: function.code.as_ref().map(|_| disk_device(2)),
        state: function.replication.map(|it| StateFolder {
            limit: it.state_limit,
            owner: USER,
        }),
        network: uplink.map(|it| it.guest.clone()),
        ..Setup::default()
    }
}

pub fn runtime(plan: &Plan, function: &Function, sandbox: u64) -> Process {
    let defaults = [
        ("PATH", PATH),
        ("LD_LIBRARY_PATH", LIBRARY_PATH),
        ("LAMBDA_TASK_ROOT", "/var/task"),
        ("LAMBDA_RUNTIME_DIR", "/var/runtime"),
        ("LANG", "en_US.UTF-8"),
        ("TZ", ":UTC"),
        ("_HANDLER", ""),
        ("AWS_REGION", &plan.region),
        ("AWS_DEFAULT_REGION", &plan.region),
    ];
    let (name, memory) = (&function.name, function.memory_mib.to_string());
    // Replicas are all told the same.
    let stream = function
        .replication
        .map_or(sandbox.to_string(), |_| "replicas".into());
    let reserved = [
        ("AWS_LAMBDA_RUNTIME_API", RUNTIME_API),
        ("AWS_LAMBDA_FUNCTION_NAME", name),
        ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
        ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", &memory),
        ("AWS_LAMBDA_INITIALIZATION_TYPE", "on-demand"),
        ("AWS_LAMBDA_LOG_GROUP_NAME", &format!("/aws/lambda/{name}")),
        ("AWS_LAMBDA_LOG_STREAM_NAME", &stream),
    ];
    let own = function.environment.iter().map(|it| (&**it.0, &**it.1));
    // Of two variables with one name, the later counts.
    let variables = defaults.into_iter().chain(own).chain(reserved);
    Process {
        command: function.command.iter().map(Into::into).collect(),
        environment: variables.map(|it| (it.0.into(), it.1.into())).collect(),
        user: User::Ids(USER.0, USER.1),
        folder: Some(function.working_folder.clone().into()),
        streams: Streams {
            merge_stderr: true,
            ..Streams::default()
        },
        role: Role::Runtime,
    }
}
