//! What the log, the metrics and callers are told of replicas.

use serde_json::json;

use super::controller::Member;
use super::group::{Failure, Group, Reason};
use super::state::State;
use super::vote::{Operation, first_difference};
use crate::call::Fault;
use crate::deployment::Deployment;
use crate::log::{Level, millis};

fn request(operation: &Operation) -> Option<&str> {
    match operation {
        Operation::Call(input) => Some(&input.id),
        Operation::Compare => None,
    }
}

pub fn joined(deployment: &Deployment, member: &Member, replayed: u64, state: &State) {
    let (took, restore) = (
        millis(member.began.elapsed()),
        member.loaded.map(|it| millis(it.elapsed())),
    );
    let details = json!({"sandbox": member.sandbox, "recovery_ms": took, "restore_ms": restore, "replayed": replayed, "state_bytes": state.size()});
    deployment.log(Level::Info, "replica_joined", details);
}

/// `dismissal` says why it would have been dismissed.
pub fn ended(deployment: &Deployment, member: &Member, reason: &Reason, dismissal: &'static str) {
    let (name, alarm, request, cause) = match reason {
        Reason::Epoch => ("epoch", None, None, None),
        Reason::Undecided => ("undecided", None, None, None),
        Reason::Dismissed => (dismissal, None, None, None),
        Reason::Outvoted(Operation::Compare) => ("outvoted", Some("state"), None, None),
        Reason::Outvoted(call) => ("outvoted", Some("answer"), request(call), None),
        Reason::Behind => ("timeout", Some("stall"), None, None),
        Reason::Died(fault) => {
            // One that has not started has had no call that could have caused it.
            let alarm = if matches!(fault, Fault::Overran(_)) {
                "stall"
            } else {
                "crash"
            };
            (
                fault.outcome().name(),
                member.has_started.then_some(alarm),
                None,
                Some(fault.cause()),
            )
        }
    };
    if let Some(alarm) = alarm {
        deployment.metrics.count_alarm(alarm);
        let details =
            json!({"sandbox": member.sandbox, "alarm": alarm, "request": request, "cause": cause});
        deployment.log(Level::Warning, "replica_alarm", details);
    }
    deployment.metrics.count_end(name);
    let level = if alarm.is_some() || cause.is_some() {
        Level::Warning
    } else {
        Level::Info
    };
    deployment.log(
        level,
        "sandbox_ended",
        json!({"sandbox": member.sandbox, "reason": name, "cause": cause}),
    );
}

/// Gives what the caller is told.
pub fn failed(
    deployment: &Deployment,
    operation: &Operation,
    failure: Failure,
    quorum: usize,
) -> Fault {
    let subject = if request(operation).is_some() {
        "the call"
    } else {
        "the state"
    };
    let fault = match failure {
        Failure::Agreed(fault) => fault,
        Failure::Split(votes) => Fault::Diverged(format!(
            "no {quorum} replicas agree on {subject}: {}",
            first_difference(&votes, quorum)
        )),
    };
    if matches!(fault, Fault::Diverged(_)) {
        deployment.metrics.count_alarm("no_quorum");
    }
    deployment.log(
        Level::Warning,
        "undecided",
        json!({"request": request(operation), "cause": fault.cause()}),
    );
    fault
}

pub fn publish(deployment: &Deployment, group: &Group, queued: usize) {
    let metrics = &deployment.metrics;
    let others = [
        (&metrics.queued, queued),
        (
            &metrics.logged_calls,
            group.history().logged() + group.history().set_aside(),
        ),
    ];
    for (gauge, count) in metrics.sandboxes.iter().zip(group.census()).chain(others) {
        gauge.set(count.try_into().unwrap_or(i64::MAX));
    }
}
