//! The roster, against simulated sandboxes on a simulated clock.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::roster::{Id, Roster};
use crate::plan::Rules;

const TICK: Duration = Duration::from_millis(10);
const RULES: Rules = Rules {
    concurrency: 4,
    warm: 4,
    queue: 0,
    max_age: Duration::from_secs(60),
    max_calls: None,
    idle_timeout: Duration::from_secs(10),
};

#[derive(Default)]
struct Life {
    /// In ticks.
    ready: Option<u32>,
    retired: Option<u32>,
    calls: u32,
}

struct World {
    roster: Roster,
    start: Instant,
    tick: u32,
    /// In ticks. A boot that takes none fails.
    boot: u32,
    queued: usize,
    lives: Vec<Life>,
    due: BTreeMap<(u32, Id), bool>,
    least_ready: usize,
}

impl World {
    fn new(rules: Rules) -> Self {
        let roster = Roster::new(rules);
        Self {
            roster,
            start: Instant::now(),
            tick: 0,
            boot: 100,
            queued: 0,
            lives: Vec::new(),
            due: BTreeMap::new(),
            least_ready: usize::MAX,
        }
    }

    fn life(&mut self, id: Id) -> &mut Life {
        &mut self.lives[usize::try_from(id).unwrap()]
    }

    /// A call takes 10 ticks, and one arrives every `period`.
    fn run(&mut self, seconds: u32, period: u32) {
        self.least_ready = usize::MAX;
        for _ in 0..100 * seconds {
            self.tick += 1;
            let (tick, now) = (self.tick, self.start + TICK * self.tick);
            self.queued += usize::from(tick.is_multiple_of(period));
            while let Some(entry) = self.due.first_entry().filter(|it| it.key().0 <= tick) {
                let ((_, id), is_call) = entry.remove_entry();
                if is_call {
                    self.roster.on_answer(id, now);
                }
                if self.boot == 0 || self.life(id).retired.is_some() {
                    self.roster.on_end(id, self.boot == 0, now);
                } else {
                    self.roster.on_waiting(id, now);
                    self.life(id).ready.get_or_insert(tick);
                }
            }
            while let Some(id) = (self.queued > 0).then(|| self.roster.assign(now)).flatten() {
                self.queued -= 1;
                self.life(id).calls += 1;
                self.due.insert((tick + 10, id), true);
            }
            while let Some(id) = self.roster.retire_next(now) {
                self.life(id).retired = Some(tick);
                if !self.due.keys().any(|key| key.1 == id) {
                    self.roster.on_end(id, false, now);
                }
            }
            while self.roster.wants_another(self.queued, now) {
                let id = self.lives.len() as u64;
                self.roster.add(id, now);
                self.lives.push(Life::default());
                self.due.insert((tick + self.boot, id), false);
            }
            assert!(self.roster.busy() <= self.roster.rules.concurrency);
            self.least_ready = self.least_ready.min(self.roster.ready());
        }
    }

    fn ages(&self) -> Vec<u32> {
        self.lives
            .iter()
            .filter_map(|life| Some(life.retired? - life.ready?))
            .collect()
    }
}

const NEVER: u32 = u32::MAX;

#[test]
fn sandboxes_are_replaced_for_age_one_at_a_time_and_capacity_never_dips() {
    for period in [NEVER, 3] {
        let mut world = World::new(RULES);
        world.run(2, period);
        world.run(600, period);
        assert_eq!(world.least_ready, 4);
        let ages = world.ages();
        assert!(
            ages.len() >= 36 && ages.iter().all(|age| (3000..=6000).contains(age)),
            "{ages:?}"
        );
        let mut ends: Vec<_> = world.lives.iter().filter_map(|life| life.retired).collect();
        ends.sort_unstable();
        assert!(
            ends.windows(2).all(|pair| pair[1] - pair[0] >= 500),
            "{ends:?}"
        );
    }
}

#[test]
fn capacity_never_dips_when_sandboxes_are_replaced_for_their_calls() {
    for (max_calls, period) in [(1, 40), (5, 10), (100, 3)] {
        let mut world = World::new(Rules {
            max_calls: Some(max_calls),
            ..RULES
        });
        world.run(3, NEVER);
        world.run(120, period);
        assert!(
            world.least_ready >= 4 && world.queued <= 1,
            "{max_calls}: {}",
            world.least_ready
        );
        assert!(world.ages().len() > 30 && world.lives.iter().all(|life| life.calls <= max_calls));
    }
}

#[test]
fn a_successor_that_never_comes_keeps_no_sandbox_past_its_age() {
    let mut world = World::new(RULES);
    world.run(2, NEVER);
    world.boot = 1_000_000;
    world.run(60, 3);
    assert_eq!((world.roster.ready(), world.ages().len()), (0, 4));
}

#[test]
fn a_pool_grows_with_its_load_and_shrinks_back_to_its_warm_size() {
    // With few calls left, the warm one keeps a successor.
    for (warm, max_calls, kept) in [(0, None, 0), (1, None, 1), (1, Some(29), 2)] {
        let mut world = World::new(Rules {
            warm,
            max_calls,
            ..RULES
        });
        world.run(5, 1);
        assert!(world.lives.len() >= 4);
        world.run(40, NEVER);
        assert_eq!((world.queued, world.roster.ready()), (0, kept));
    }
}

#[test]
fn a_function_that_cannot_start_is_tried_ever_less_often() {
    let mut world = World::new(Rules { warm: 1, ..RULES });
    world.boot = 0;
    world.run(600, NEVER);
    assert!(
        (10..20).contains(&world.lives.len()),
        "{}",
        world.lives.len()
    );
    world.boot = 100;
    world.run(2, 50);
    assert!(world.roster.ready() >= 1);
}

#[test]
fn candidates_take_no_call_until_they_are_promoted_and_then_take_all() {
    let (mut roster, now) = (Roster::new(Rules { warm: 1, ..RULES }), Instant::now());
    roster.add(0, now);
    roster.on_waiting(0, now);
    for id in [1, 2] {
        roster.add_candidate(id, now);
        roster.on_waiting(id, now);
        if id == 1 {
            assert_eq!(roster.reject_candidates(), [1]);
        }
    }
    assert_eq!([roster.assign(now), roster.assign(now)], [Some(0), None]);
    assert_eq!(roster.promote_candidates(RULES, now), [0]);
    roster.on_answer(0, now);
    roster.on_waiting(0, now);
    assert_eq!([roster.assign(now), roster.assign(now)], [Some(2), None]);
}
