//! Every order in which primaries and backups can act and crash, with the rules of `ballots` as they ship.
//!
//! A root's version stands for its contents: it has a bit for each write that it includes.

use stateright::{Checker, Model, Property};

use crate::ballots::{Latest, Record, Witness};
use crate::format::{Ballot, Root};

struct Volume {
    backups: usize,
    primaries: usize,
    writes: u8,
    /// Restarts of backups, broken links and changes of members, in all.
    faults: u8,
    flaw: Option<Flaw>,
}

/// Mistakes that the model must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    GreetsWithoutBallot,
    RestartedBackupKeepsItsName,
    ServesBeforeRecording,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    record: Record,
    backups: Vec<Witness>,
    /// Which of them the record lists.
    is_wanted: Vec<bool>,
    /// One may crash at any time by never acting again.
    primaries: Vec<Primary>,
    writes: u8,
    faults: u8,
    /// The writes that a flush has covered or that a new primary has shown.
    promised: u8,
    /// The highest ballot that has begun to serve.
    serving: Ballot,
    has_gone_back: bool,
    has_two_writers: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Primary {
    phase: Phase,
    confirmed: Root,
    /// A flush that is under way, and the backups that have confirmed it.
    pending: Option<(Root, u8)>,
    /// Whether that flush began when a later primary was serving.
    is_late: bool,
    /// Each backup, as it answered the greeting.
    links: Vec<Option<Witness>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    Claimed,
    Chosen,
    Waiting,
    Ready,
    Fenced,
    Refused,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Claim,
    Restart(usize),
    ChangeMember(usize),
    Primary(usize, Step),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Greet(usize),
    Lose(usize),
    Send(usize),
    Choose,
    Record,
    Rejoin,
    Write,
    Confirm,
    Stop,
    HandOver,
}

impl Model for Volume {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let mut world = World {
            record: Record::default(),
            backups: (1..)
                .take(self.backups)
                .map(|it| Witness::new([it; 16]))
                .collect(),
            is_wanted: vec![true; self.backups],
            primaries: Vec::new(),
            writes: 0,
            faults: 0,
            promised: 0,
            serving: 0,
            has_gone_back: false,
            has_two_writers: false,
        };
        world.list_members();
        vec![world]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        use Step::*;
        let backups = || 0..self.backups;
        actions.push(Action::Claim);
        actions.extend(backups().flat_map(|it| [Action::Restart(it), Action::ChangeMember(it)]));
        for primary in 0..world.primaries.len() {
            let steps = backups().flat_map(|it| [Greet(it), Lose(it), Send(it)]);
            let steps = steps.chain([Choose, Record, Rejoin, Write, Confirm, Stop, HandOver]);
            actions.extend(steps.map(|step| Action::Primary(primary, step)));
        }
    }

    fn next_state(&self, last: &World, action: Action) -> Option<World> {
        let mut world = last.clone();
        match action {
            Action::Claim => {
                let confirmed = Root {
                    ballot: world.record.claim(""),
                    ..Root::default()
                };
                let (phase, links) = (Phase::Claimed, vec![None; self.backups]);
                world.primaries.push(Primary {
                    phase,
                    confirmed,
                    pending: None,
                    is_late: false,
                    links,
                });
            }
            Action::Restart(backup) => {
                world.faults += 1;
                let keeps_name = self.flaw == Some(Flaw::RestartedBackupKeepsItsName);
                let id = if keeps_name {
                    world.backups[backup].id
                } else {
                    [100 + world.faults; 16]
                };
                world.backups[backup] = Witness::new(id);
            }
            Action::ChangeMember(backup) => {
                world.faults += 1;
                world.is_wanted[backup] ^= true;
                world.list_members();
            }
            Action::Primary(number, step) => {
                let mut primary = world.primaries[number].clone();
                self.step(&mut world, &mut primary, step)?;
                if matches!(primary.phase, Phase::Fenced | Phase::Refused | Phase::Ended) {
                    (primary.pending, primary.links) = (None, vec![None; self.backups]);
                }
                world.primaries[number] = primary;
            }
        }
        (world.primaries.len() <= self.primaries
            && world.writes <= self.writes
            && world.faults <= self.faults)
            .then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(
                "nothing that was flushed or shown is lost",
                |_, it: &World| !it.has_gone_back,
            ),
            Property::always("a fenced primary's next flush fails", |_, it: &World| {
                !it.has_two_writers
            }),
            Property::always("it refuses only after a fault", |_, it: &World| {
                it.faults > 0 || !it.has(Phase::Refused)
            }),
            Property::sometimes("a write survives a takeover", |_, world: &World| {
                world
                    .primaries
                    .iter()
                    .skip(1)
                    .any(|it| it.phase == Phase::Ready && it.confirmed.flush > 1)
            }),
            Property::sometimes("a primary is fenced", |_, it: &World| it.has(Phase::Fenced)),
            Property::sometimes("it refuses", |model, it: &World| {
                model.backups == 0 || it.has(Phase::Refused)
            }),
        ]
    }
}

impl Volume {
    /// As the functions of `primary` take them. Nothing, if it is not this step's turn.
    fn step(&self, world: &mut World, primary: &mut Primary, step: Step) -> Option<()> {
        use Phase::*;
        let (ballot, confirmed) = (primary.confirmed.ballot, primary.confirmed);
        let linked = || primary.links.iter().zip(&world.is_wanted);
        let answers: Vec<_> = linked()
            .filter(|it| *it.1)
            .filter_map(|it| it.0.clone())
            .collect();
        let is_complete = linked().all(|(link, is_wanted)| link.is_some() || !is_wanted);
        let outcome = match (primary.phase, step) {
            (Claimed | Waiting, Step::Greet(backup))
                if primary.links[backup].is_none() && world.is_wanted[backup] =>
            {
                let witness = &mut world.backups[backup];
                let promised = if self.flaw == Some(Flaw::GreetsWithoutBallot) {
                    Ok(())
                } else {
                    witness.promise(ballot)
                };
                promised.map(|()| primary.links[backup] = Some(witness.clone()))
            }
            (Waiting | Ready, Step::Lose(backup)) => {
                // It costs no fault of its own if it follows a restart or a change of members.
                let link = primary.links[backup].take();
                let is_explained = link.as_ref().map(|it| it.id)
                    != world.is_wanted[backup].then_some(world.backups[backup].id);
                world.faults += u8::from(!is_explained);
                (primary.phase, primary.pending) = (Waiting, primary.pending.map(|it| (it.0, 0)));
                Ok(())
            }
            (Claimed, Step::Choose) => {
                let answers: Vec<_> = answers.iter().collect();
                world
                    .record
                    .latest(ballot, &answers)
                    .map(|latest| match latest {
                        Latest::Proved(root) => (primary.phase, primary.confirmed) = (Chosen, root),
                        Latest::Unprovable => primary.phase = Refused,
                        Latest::Unknown => {}
                    })
            }
            (Chosen, Step::Record) => {
                let skips = self.flaw == Some(Flaw::ServesBeforeRecording);
                (if skips {
                    Ok(())
                } else {
                    world.record.commit(confirmed, &[])
                })
                .map(|()| {
                    (primary.phase, world.serving) = (Waiting, ballot);
                    world.promise(confirmed);
                })
            }
            (Waiting, Step::Rejoin) => {
                let witnesses: Vec<_> = answers
                    .iter()
                    .filter(|_| is_complete)
                    .map(|it| it.id)
                    .collect();
                // It does not ask the registry if its own last change already lists them.
                let is_recorded =
                    world.record.base.ballot == ballot && world.record.witnesses == witnesses;
                (if is_recorded {
                    Ok(())
                } else {
                    world.record.commit(confirmed, &witnesses)
                })
                .map(|()| {
                    primary
                        .links
                        .iter_mut()
                        .zip(&world.is_wanted)
                        .filter(|it| !it.1)
                        .for_each(|it| *it.0 = None);
                    primary.phase = if is_complete { Ready } else { Waiting };
                })
            }
            (Ready, Step::Write) if primary.pending.is_none() => {
                let mut root = Root {
                    flush: confirmed.flush + 1,
                    ..confirmed
                };
                root.version[0] |= 1 << world.writes;
                primary.is_late = world.serving > ballot;
                (world.writes, primary.pending) = (world.writes + 1, Some((root, 0)));
                Ok(())
            }
            (Ready, Step::Send(backup)) => {
                let ((root, sent), witness) =
                    (primary.pending.as_mut()?, &mut world.backups[backup]);
                primary.links[backup]
                    .as_ref()
                    .filter(|it| it.id == witness.id)?;
                witness.accept(*root).map(|()| *sent |= 1 << backup)
            }
            (Ready, Step::Confirm) => {
                let (root, sent) = primary.pending?;
                let links = (0..)
                    .zip(&primary.links)
                    .filter(|it| it.1.is_some())
                    .map(|it| 1 << it.0)
                    .sum::<u8>();
                (sent == links).then_some(())?;
                (if links == 0 {
                    world.record.commit(root, &[])
                } else {
                    Ok(())
                })
                .map(|()| {
                    (primary.confirmed, primary.pending) = (root, None);
                    world.has_two_writers |= primary.is_late;
                    world.promise(root);
                })
            }
            (Waiting | Ready, Step::Stop) => {
                let root = primary.pending.map_or(confirmed, |it| it.0);
                world.record.commit(root, &[]).map(|()| {
                    primary.phase = Ended;
                    world.promise(root);
                })
            }
            (Waiting | Ready, Step::HandOver) => world.record.check(ballot),
            (Fenced, Step::HandOver) => {
                world.record.hand_over(confirmed);
                primary.phase = Ended;
                Ok(())
            }
            _ => return None,
        };
        if outcome.is_err() {
            primary.phase = if matches!(primary.phase, Claimed | Chosen) {
                Ended
            } else {
                Fenced
            };
        }
        Some(())
    }
}

impl World {
    fn has(&self, phase: Phase) -> bool {
        self.primaries.iter().any(|it| it.phase == phase)
    }

    fn list_members(&mut self) {
        let wanted = (1..).zip(&self.is_wanted).filter(|it| *it.1);
        self.record.backups = wanted
            .map(|it| format!("backup:{}", it.0).parse().unwrap())
            .collect();
    }

    fn promise(&mut self, root: Root) {
        // A flush that the witnesses took before a takeover may be answered after it.
        let (earlier, later) = match root.ballot < self.serving {
            true => (root.version[0], self.promised),
            false => (self.promised, root.version[0]),
        };
        self.has_gone_back |= earlier & !later != 0;
        self.promised = later;
    }
}

fn assert_holds(backups: usize, primaries: usize, writes: u8, faults: u8) {
    let checker = Volume {
        backups,
        primaries,
        writes,
        faults,
        flaw: None,
    }
    .checker()
    .spawn_dfs()
    .join();
    println!(
        "{backups} backups, {primaries} primaries, {faults} faults: {} states",
        checker.unique_state_count()
    );
    checker.assert_properties();
}

#[test]
fn no_order_of_crashes_and_takeovers_loses_a_flush_or_has_two_writers() {
    assert_holds(0, 3, 3, 0);
    assert_holds(1, 3, 2, 2);
    assert_holds(2, 2, 2, 2);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn nor_does_any_with_three_primaries_and_two_backups() {
    assert_holds(2, 3, 2, 1);
}

#[test]
fn the_model_catches_mistakes() {
    for flaw in [
        Flaw::GreetsWithoutBallot,
        Flaw::RestartedBackupKeepsItsName,
        Flaw::ServesBeforeRecording,
    ] {
        let model = Volume {
            backups: 2,
            primaries: 3,
            writes: 1,
            faults: 1,
            flaw: Some(flaw),
        };
        let name = "nothing that was flushed or shown is lost";
        let until = stateright::HasDiscoveries::AnyOf([name].into());
        assert!(
            model
                .checker()
                .finish_when(until)
                .spawn_bfs()
                .join()
                .discovery(name)
                .is_some(),
            "{flaw:?}"
        );
    }
}
