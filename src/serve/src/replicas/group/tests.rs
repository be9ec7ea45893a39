//! Limits and timers that the simulation does not come near.

use bytes::Bytes;

use super::*;

const EPOCH: Duration = Duration::from_secs(100);

fn input(event: &Bytes) -> Arc<Input> {
    let (id, headers) = Default::default();
    Input {
        id,
        time: Duration::ZERO,
        headers,
        event: event.clone(),
    }
    .into()
}

fn vote(operation: &Operation) -> Vote {
    Vote::new(match operation {
        Operation::Call(_) => Said::Answer {
            is_error: false,
            payload: Bytes::new(),
        },
        Operation::Compare => Said::Changes(Bytes::new()),
    })
}

/// With three replicas that are ready, and so many calls of 6 MiB in its log.
fn start(logged: usize, now: Instant) -> Group {
    let call = input(&vec![0; 6 << 20].into());
    let log = vec![(call.clone(), vote(&Operation::Call(call)).digest); logged];
    let mut group = Group::new(
        Rules {
            tolerate: 1,
            epoch: EPOCH,
        },
        Arc::default(),
        log,
        now,
    );
    group.advance(now);
    for id in 1..=3 {
        group.on(id, Event::Booted, now);
        group.on(id, Event::Ready, now);
    }
    group
}

/// Has all but the `silent` one vote alike on all that they are given. Gives those that are ended as behind.
fn settle(group: &mut Group, silent: Id, now: Instant) -> Vec<Id> {
    let mut behind = Vec::new();
    while let Some(action) = group.actions.pop_front() {
        match action {
            Action::Run(id, operation, _) if id != silent => {
                group.on(id, Event::Voted(vote(&operation)), now)
            }
            Action::Store(Operation::Compare, _) => group.stored(Ok(Some(Arc::default())), now),
            Action::Store(..) => group.stored(Ok(None), now),
            Action::End(id, Reason::Behind) => behind.push(id),
            _ => {}
        }
    }
    behind
}

#[test]
fn a_log_of_any_size_is_replayed() {
    let now = Instant::now();
    let mut group = start(30, now);
    assert!(settle(&mut group, 0, now).is_empty());
    assert_eq!(group.census(), [0, 3, 0]);
}

#[test]
fn the_log_closes_at_16_mib_and_a_replica_goes_at_128_behind_the_checkpoint() {
    let now = Instant::now();
    let (mut group, event) = (start(0, now), vec![0; 6 << 20].into());
    for round in 1..=8 {
        for _ in 0..3 {
            assert!(!group.wants_comparison());
            group.propose(Operation::Call(input(&event)), now);
            assert!(settle(&mut group, 2, now).is_empty());
        }
        assert!(group.history().is_closed_to_calls());
        group.propose(Operation::Compare, now);
        assert_eq!(
            settle(&mut group, 2, now),
            Vec::from_iter((round == 8).then_some(2))
        );
    }
}

#[test]
fn an_epoch_has_its_comparison_though_its_successor_never_boots() {
    let now = Instant::now();
    let mut group = start(0, now);
    group.advance(now + EPOCH);
    assert!(!group.wants_comparison());
    let change = group.next_change(now + EPOCH);
    group.advance(change);
    assert!(group.wants_comparison() && change < now + 2 * EPOCH);
}

#[test]
fn one_that_takes_an_empty_seat_gets_the_state_without_waiting_for_a_comparison() {
    let now = Instant::now();
    let mut group = start(1, now);
    settle(&mut group, 0, now);
    group.on(1, Event::Died(Fault::OutOfMemory), now);
    group.propose(Operation::Compare, now);
    settle(&mut group, 2, now);
    group.on(4, Event::Booted, now);
    assert!(matches!(
        group.actions.pop_front(),
        Some(Action::Load(4, _))
    ));
}
