//! What init is told to run.

use std::collections::BTreeMap;

use jumpjack_init::function::RUNTIME_API;
use jumpjack_init::job::{Job, Network};

use crate::{Function, Plan, Uplink};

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

/// The content of the first frame.
pub fn start_frame(
    plan: &Plan,
    function: &Function,
    sandbox: u64,
    uplink: Option<&Uplink>,
) -> Vec<u8> {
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
    let job = Job {
        command: function.command.iter().map(Into::into).collect(),
        environment: environment
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        network: uplink.map(|uplink| Network {
            mtu: uplink.mtu,
            address: uplink.address.as_ref().and_then(|it| it.parse().ok()),
            gateway: uplink.gateway,
            name_servers: uplink.name_servers.clone(),
        }),
        working_folder: Some(function.working_folder.clone().into()),
        ..Job::default()
    };
    job.encode()
}
