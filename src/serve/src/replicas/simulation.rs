//! A group among simulated replicas, intruders, crashes and a journal that fails, from a seed.
//!
//! The function folds each event into one number, which is its state and its answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumpjack_init::state::Kind;

use super::group::{Action, Event, Group, Id, Reason, Rules};
use super::state::{self, Entries, Entry, State};
use super::vote::{Digest, Input, Operation, Said, Vote};
use crate::call::Fault;

const EPOCH: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_millis(300);
/// Every honest replica dies of it.
const POISON: u8 = 0;
/// No two honest replicas give it the same answer.
const DICE: u8 = 1;
/// Every replica dies some calls after it, and in a replay after fewer, since that is slower.
const FUSE: u8 = 2;

#[derive(Clone, Copy)]
struct Setting {
    tolerate: usize,
    /// At once. They all tell the same lies.
    intruders: usize,
    /// The longest that a boot, a runtime's start, a call and a comparison take. The shortest is half of that.
    boot_ms: u64,
    start_ms: u64,
    call_ms: u64,
    compare_ms: u64,
    /// Whether a boot gets no processor while the others work.
    is_crowded: bool,
    /// Whether honest replicas, the journal and the server fail too, and callers send what cannot be decided.
    has_mishaps: bool,
}

#[derive(Default)]
struct Guest {
    value: u64,
    reported: u64,
    is_taken: bool,
    calls_left: Option<u32>,
    ready_at: Option<Instant>,
}

#[derive(Debug, Default)]
struct Tally {
    answered: u32,
    failed: u32,
    /// Answers and checkpoints that no honest run gives.
    wrong: u32,
    outvoted: u32,
    rotated: u32,
    overdue: u32,
    /// Checkpoints that cover only a part of the log.
    split_logs: u32,
    /// Up to the last answer.
    live_epochs: u128,
    most_replayed: u64,
    /// From an answer to the next call's start, since the first successor began.
    longest_pause: Duration,
    longest_checkpoint: Duration,
}

struct World {
    setting: Setting,
    random: fastrand::Rng,
    now: Instant,
    proposed: Instant,
    answered: Option<Instant>,
    group: Group,
    guests: BTreeMap<Id, Guest>,
    /// What is yet to be told, in the order of its times.
    events: BTreeMap<(Instant, Id), Event>,
    disk: (Arc<State>, Vec<(Arc<Input>, Digest)>),
    /// After the calls that were answered.
    truth: u64,
    tally: Tally,
}

fn fold(value: u64, event: u8) -> u64 {
    value.wrapping_mul(1_000_003).wrapping_add(event.into())
}

fn changes_to(value: u64) -> Entries {
    let entry = Entry {
        kind: Kind::File,
        mode: 0o600,
        bytes: value.to_be_bytes().to_vec().into(),
    };
    [(b"value"[..].into(), entry)].into()
}

fn value_of(state: &State) -> u64 {
    (state.entries().values().next())
        .map_or(0, |it| u64::from_be_bytes(it.bytes[..].try_into().unwrap()))
}

impl World {
    fn run(setting: Setting, seed: u64, epochs: u32) -> Tally {
        let (now, rules) = (
            Instant::now(),
            Rules {
                tolerate: setting.tolerate,
                epoch: EPOCH,
            },
        );
        let mut world = Self {
            setting,
            random: fastrand::Rng::with_seed(seed),
            now,
            proposed: now,
            answered: None,
            group: Group::new(rules, Arc::default(), Vec::new(), now),
            guests: BTreeMap::new(),
            events: BTreeMap::new(),
            disk: Default::default(),
            truth: 0,
            tally: Tally::default(),
        };
        while world.now < now + EPOCH * epochs {
            if setting.has_mishaps && world.random.u32(..4000) == 0 {
                (world.guests, world.events) = Default::default();
                world.group =
                    Group::new(rules, world.disk.0.clone(), world.disk.1.clone(), world.now);
            }
            let answered = world.tally.answered;
            world.step();
            if world.tally.answered > answered {
                world.tally.live_epochs = (world.now - now).as_millis() / EPOCH.as_millis();
            }
        }
        world.tally
    }

    fn step(&mut self) {
        self.group.advance(self.now);
        self.act();
        while self.group.can_propose(self.now) {
            if self.setting.has_mishaps && self.random.u32(..500) == 0 {
                self.update_or_import();
            }
            let event = self
                .random
                .u8(if self.setting.has_mishaps { 0 } else { 3 }..);
            let input = Input {
                id: String::new(),
                time: Duration::ZERO,
                headers: String::new(),
                event: vec![event].into(),
            };
            let operation = if self.group.wants_comparison() {
                Operation::Compare
            } else {
                let pause = self.answered.take().map(|it| self.now - it);
                self.tally.longest_pause = self.tally.longest_pause.max(pause.unwrap_or_default());
                Operation::Call(input.into())
            };
            self.proposed = self.now;
            self.group.propose(operation, self.now);
            self.act();
        }
        let n = 2 * self.setting.tolerate + 1;
        let longest = EPOCH * (u32::try_from(n).unwrap() + 1);
        assert!(self.guests.len() <= n + 1 && self.disk.1.len() <= 1024);
        assert!(
            self.guests
                .values()
                .filter_map(|it| it.ready_at)
                .all(|it| self.now < it + longest)
        );
        let change = self.group.next_change(self.now);
        match self.events.first_entry().filter(|it| it.key().0 <= change) {
            Some(entry) => {
                let ((time, id), event) = entry.remove_entry();
                self.now = time;
                if let (Event::Ready, Some(guest)) = (&event, self.guests.get_mut(&id)) {
                    guest.ready_at = Some(time);
                }
                self.group.on(id, event, time);
            }
            None => self.now = change,
        }
    }

    fn update_or_import(&mut self) {
        let imported = self.random.bool().then(|| {
            self.truth = self.random.u64(..);
            self.disk = (
                State::default()
                    .with(&changes_to(self.truth), 4096)
                    .unwrap()
                    .into(),
                Vec::new(),
            );
            self.disk.0.clone()
        });
        let rules = Rules {
            tolerate: self.setting.tolerate,
            epoch: EPOCH,
        };
        self.group.start_over(rules, imported, self.now);
    }

    fn later(&mut self, id: Id, most_ms: u64, event: Event) {
        let delay = Duration::from_micros(self.random.u64(most_ms * 500..most_ms * 1000));
        let dies = self.setting.has_mishaps && self.random.u32(..300) == 0;
        self.events.insert(
            (self.now + delay, id),
            if dies {
                Event::Died(Fault::OutOfMemory)
            } else {
                event
            },
        );
    }

    fn act(&mut self) {
        while let Some(action) = self.group.actions.pop_front() {
            match action {
                Action::Boot(id) => {
                    if id == 4 {
                        self.tally.longest_pause = Duration::ZERO;
                    }
                    self.guests.insert(id, Guest::default());
                    self.later(id, self.setting.boot_ms, Event::Booted);
                }
                Action::Load(id, state) => {
                    let value = value_of(&state);
                    self.guests.insert(
                        id,
                        Guest {
                            value,
                            reported: value,
                            ..Guest::default()
                        },
                    );
                    self.later(id, self.setting.start_ms, Event::Ready);
                }
                Action::Run(id, operation, is_replay) => self.execute(id, &operation, is_replay),
                Action::End(id, reason) => {
                    let guest = self.guests.remove(&id).unwrap();
                    let is_outvoted = matches!(reason, Reason::Outvoted(_));
                    assert!(
                        guest.is_taken
                            || !is_outvoted
                            || self.setting.intruders > self.setting.tolerate
                    );
                    self.tally.outvoted += u32::from(is_outvoted);
                    self.tally.rotated += u32::from(matches!(reason, Reason::Epoch));
                }
                Action::Store(operation, vote) => self.store(operation, vote),
                Action::Fail(..) => {
                    self.tally.failed += 1;
                    let ends = |id: &Id| {
                        self.group
                            .actions
                            .iter()
                            .any(|it| matches!(it, Action::End(ended, _) if ended == id))
                    };
                    assert!(
                        self.guests
                            .iter()
                            .all(|(id, guest)| !guest.is_taken || ends(id))
                    );
                }
                // The first ones are no successors.
                Action::Joined(..=3, _) => {}
                Action::Joined(_, replayed) => {
                    self.tally.most_replayed = self.tally.most_replayed.max(replayed)
                }
                Action::Overdue => self.tally.overdue += 1,
            }
        }
    }

    fn execute(&mut self, id: Id, operation: &Operation, is_replay: bool) {
        let taken = self.guests.values().filter(|it| it.is_taken).count();
        let breaks_in =
            taken < self.setting.intruders && self.random.u32(..20) == 0 && self.is_calm();
        let guest = self.guests.get_mut(&id).unwrap();
        guest.is_taken |= breaks_in;
        let misdeed = self
            .random
            .u32(..40)
            .checked_sub(34)
            .filter(|_| guest.is_taken);
        guest.value ^= u64::from(misdeed == Some(0));
        let said = match operation {
            Operation::Call(input) => {
                guest.value = fold(guest.value, input.event[0]);
                let lit = (input.event[0] == FUSE).then_some(if is_replay { 3 } else { 9 });
                guest.calls_left = guest.calls_left.map(|it| it - 1).or(lit);
                let event = if guest.calls_left == Some(0) {
                    POISON
                } else {
                    input.event[0]
                };
                guest.calls_left.take_if(|it| *it == 0);
                let answer = match (event, misdeed) {
                    (_, Some(1 | 2)) => 666,
                    (POISON, _) => {
                        return self.later(id, 4, Event::Died(Fault::Exited(String::new())));
                    }
                    (DICE, _) => id,
                    _ => guest.value,
                };
                Said::Answer {
                    is_error: false,
                    payload: answer.to_be_bytes().to_vec().into(),
                }
            }
            Operation::Compare => {
                let value = if misdeed.is_some() { 666 } else { guest.value };
                let has_changed = std::mem::replace(&mut guest.reported, value) != value;
                Said::Changes(if has_changed {
                    state::pieces(&changes_to(value)).concat().into()
                } else {
                    Default::default()
                })
            }
        };
        let took = match operation {
            Operation::Call(_) => self.setting.call_ms,
            Operation::Compare => self.setting.compare_ms,
        };
        match misdeed {
            Some(3) => self.later(id, 300, Event::Died(Fault::Overran(TIMEOUT))),
            Some(4) => self.later(id, 300, Event::Voted(Vote::new(said))),
            _ => self.later(id, took, Event::Voted(Vote::new(said))),
        }
    }

    /// Whether every replica has joined, so that none is standing in for an intruder whose vote still counts.
    fn is_calm(&self) -> bool {
        self.group.census()[0] == 0
    }

    fn store(&mut self, operation: Operation, vote: Vote) {
        if self.setting.has_mishaps && self.random.u32(..500) == 0 {
            return self.group.stored(Err(Fault::Lost(String::new())), self.now);
        }
        let took = self.now - self.proposed;
        if self.setting.is_crowded {
            let boots: Vec<_> = (self
                .events
                .extract_if(.., |_, it| matches!(it, Event::Booted)))
            .collect();
            self.events.extend(
                boots
                    .into_iter()
                    .map(|((time, id), it)| ((time + took, id), it)),
            );
        }
        let state = match (operation, vote.said) {
            (Operation::Call(input), Said::Answer { payload, .. }) => {
                self.truth = fold(self.truth, input.event[0]);
                self.tally.wrong += u32::from(payload[..] != self.truth.to_be_bytes());
                (self.tally.answered, self.answered) = (self.tally.answered + 1, Some(self.now));
                self.disk.1.push((input, vote.digest));
                None
            }
            (Operation::Compare, Said::Changes(records)) => {
                let changes = state::parse(&records).unwrap();
                self.disk.0 = self.disk.0.with(&changes, 4096).unwrap().into();
                self.disk.1.drain(..self.group.history().logged());
                self.tally.longest_checkpoint = self.tally.longest_checkpoint.max(took);
                let rest = self.disk.1.iter().map(|it| it.0.event[0]);
                self.tally.wrong +=
                    u32::from(rest.fold(value_of(&self.disk.0), fold) != self.truth);
                self.tally.split_logs += u32::from(!self.disk.1.is_empty());
                Some(self.disk.0.clone())
            }
            _ => unreachable!(),
        };
        self.group.stored(Ok(state), self.now);
    }
}

const CALM: Setting = Setting {
    tolerate: 1,
    intruders: 0,
    boot_ms: 40,
    start_ms: 40,
    call_ms: 4,
    compare_ms: 4,
    is_crowded: false,
    has_mishaps: false,
};

#[test]
fn each_epoch_replaces_one_replica_and_fails_no_call() {
    let tally = World::run(CALM, 1, 20);
    assert!(
        tally.rotated == 19
            && tally.answered > 5000
            && tally.failed + tally.wrong + tally.outvoted == 0,
        "{tally:?}"
    );
}

#[test]
fn a_replacement_holds_no_call_back_for_longer_than_a_checkpoint() {
    for seed in 0..20 {
        let tally = World::run(
            Setting {
                call_ms: 10,
                start_ms: 20,
                ..CALM
            },
            seed,
            10,
        );
        assert!(
            tally.rotated == 9 && tally.longest_pause <= tally.longest_checkpoint,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn a_successor_replays_none_of_the_calls_that_came_during_its_boot() {
    let tally = World::run(
        Setting {
            boot_ms: 200,
            start_ms: 1,
            ..CALM
        },
        1,
        10,
    );
    assert!(tally.rotated == 9 && tally.most_replayed < 10, "{tally:?}");
}

#[test]
fn calls_make_room_for_a_successor_that_would_miss_its_epoch() {
    let crowded = Setting {
        boot_ms: 200,
        is_crowded: true,
        ..CALM
    };
    let with_long_calls = Setting {
        start_ms: 200,
        call_ms: 40,
        compare_ms: 1,
        ..CALM
    };
    for (seed, setting) in (0..20).zip([crowded, with_long_calls].into_iter().cycle()) {
        let tally = World::run(setting, seed, 10);
        assert!(
            tally.rotated >= 7 && tally.overdue == 0,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn t_intruders_change_no_answer_or_state_and_fail_no_call() {
    for (seed, tolerate) in (0..60).zip([1, 2, 3].into_iter().cycle()) {
        let tally = World::run(
            Setting {
                tolerate,
                intruders: tolerate,
                ..CALM
            },
            seed,
            10,
        );
        assert!(
            tally.wrong + tally.failed == 0 && tally.outvoted > 0 && tally.answered > 500,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn with_crashes_restarts_and_bad_calls_besides_a_call_may_fail_but_has_then_done_nothing() {
    for (seed, tolerate) in (0..200).zip([1, 2].into_iter().cycle()) {
        let tally = World::run(
            Setting {
                tolerate,
                intruders: tolerate,
                has_mishaps: true,
                ..CALM
            },
            seed,
            10,
        );
        assert!(
            tally.wrong == 0 && tally.failed > 0 && tally.answered > 100,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn a_call_that_kills_a_replay_sooner_than_it_killed_the_replicas_stops_nothing_for_good() {
    for seed in 0..40 {
        let tally = World::run(
            Setting {
                has_mishaps: true,
                ..CALM
            },
            seed,
            40,
        );
        assert!(
            tally.wrong == 0 && tally.split_logs > 0 && tally.live_epochs >= 38,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn an_epoch_that_is_shorter_than_a_boot_slows_calls_and_keeps_no_replica_longer() {
    for (seed, boot_ms) in (0..30).zip([700, 2000, 6000].into_iter().cycle()) {
        let tally = World::run(
            Setting {
                boot_ms,
                start_ms: boot_ms,
                ..CALM
            },
            seed,
            60,
        );
        assert!(
            tally.wrong + tally.failed == 0 && tally.answered > 500 && tally.rotated > 6,
            "{seed}: {tally:?}"
        );
    }
}

#[test]
fn one_more_intruder_ends_the_guarantee() {
    assert!((0..20).any(|seed| {
        World::run(
            Setting {
                intruders: 2,
                ..CALM
            },
            seed,
            10,
        )
        .wrong
            > 0
    }));
}
