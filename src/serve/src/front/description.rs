//! A function as Lambda's API shows it.

use serde_json::{Value, json};

use crate::catalog::{Entry, Record};

/// Lambda's `FunctionConfiguration`. Only a deployer is shown variables, and only deployers' own.
pub fn configuration(entry: &Entry, record: Option<&Record>, is_deployer: bool) -> Value {
    let (deployment, revision) = (entry.deployment(), entry.deployment().current());
    let function = &revision.function;
    let mut shown = json!({
        "FunctionName": deployment.name,
        "FunctionArn": deployment.host.plan.arn(&deployment.name),
        "Version": "$LATEST",
        "Architectures": ["x86_64"],
        "TracingConfig": {"Mode": "PassThrough"},
        "PackageType": if function.code.is_some() { "Zip" } else { "Image" },
        "Runtime": function.runtime,
        "Handler": function.environment.get("_HANDLER"),
        "Timeout": function.timeout.as_millis().div_ceil(1000),
        "MemorySize": function.memory_mib,
        "EphemeralStorage": {"Size": function.scratch.mib()},
        "State": "Active",
        "LastUpdateStatus": "Successful",
    });
    if let Some(record) = record {
        add(&mut shown, of_deployed(record, is_deployer));
        add(
            &mut shown,
            state(record, revision.check().is_ok(), is_deployer),
        );
    }
    (shown.as_object_mut().into_iter()).for_each(|it| it.retain(|_, value| !value.is_null()));
    shown
}

fn add(to: &mut Value, more: Value) {
    if let (Some(to), Value::Object(more)) = (to.as_object_mut(), more) {
        to.extend(more);
    }
}

fn of_deployed(record: &Record, is_deployer: bool) -> Value {
    let spec = record.latest();
    let has_variables = is_deployer && !spec.environment.is_empty();
    json!({
        "Runtime": spec.runtime,
        "Handler": spec.handler,
        "Role": spec.role,
        "Description": spec.description,
        "Timeout": spec.timeout_s,
        "MemorySize": spec.memory_mib,
        "EphemeralStorage": {"Size": spec.scratch_mib},
        "Environment": has_variables.then(|| json!({"Variables": spec.environment})),
        "CodeSize": spec.zip.size,
        "CodeSha256": spec.zip.sha256,
        "RevisionId": spec.revision,
        "LastModified": spec.modified,
    })
}

fn state(record: &Record, has_runtime: bool, is_deployer: bool) -> Value {
    // A runtime's error may quote a variable.
    let hidden = (!is_deployer).then_some("The reason is shown to deployers");
    let failure = (record.failure.as_ref()).map(|it| (&*it.code, hidden.unwrap_or(&it.reason)));
    let (state, why) = match (record.has_worked, failure) {
        _ if !has_runtime => (
            "Failed",
            Some(("InvalidRuntime", "The server no longer has its runtime")),
        ),
        (true, _) => ("Active", None),
        (false, None) => (
            "Pending",
            Some(("Creating", "The function is being created.")),
        ),
        (false, failure) => ("Failed", failure),
    };
    let update = match (record.next.is_empty(), failure) {
        (false, _) => "InProgress",
        (true, None) => "Successful",
        (true, Some(_)) => "Failed",
    };
    json!({
        "State": state,
        "StateReasonCode": why.map(|it| it.0),
        "StateReason": why.map(|it| it.1),
        "LastUpdateStatus": update,
        "LastUpdateStatusReasonCode": failure.map(|it| it.0),
        "LastUpdateStatusReason": failure.map(|it| it.1),
    })
}
