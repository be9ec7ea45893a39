//! Ordering, voting and replacing. It does no I/O and reads no clock, so a simulation can run it.
//!
//! There are 2t + 1 seats, each with one vote. One operation at a time is put to them, and is decided by
//! t + 1 equal votes. A replica that is behind, or new, goes through the decided ones and must say what was
//! decided. A successor does that without a seat, and takes its predecessor's once it has caught up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::history::History;
use super::pace::{Need, Pace};
use super::state::State;
use super::vote::{Digest, Input, Operation, Said, Vote};
use crate::call::Fault;

/// A new replica is late after this part of an epoch, which leaves it the rest to join at half the load.
const PARTS_OF_AN_EPOCH: u32 = 4;
/// One that has joined is late once it is so many operations behind.
const LONG_LAG: u64 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Counts up from 1.
pub type Id = u64;

#[derive(Clone, Copy)]
pub struct Rules {
    pub tolerate: usize,
    pub epoch: Duration,
}

/// What a replica tells.
pub enum Event {
    /// It can take a state.
    Booted,
    /// Its runtime waits.
    Ready,
    Voted(Vote),
    Died(Fault),
}

pub enum Action {
    Boot(Id),
    Load(Id, Arc<State>),
    /// The flag is set for one that was decided before the replica had joined.
    Run(Id, Operation, bool),
    /// It has caught up, after replaying so many operations.
    Joined(Id, u64),
    End(Id, Reason),
    /// Make it durable, and then call [`Group::stored`] before anything else.
    Store(Operation, Vote),
    /// There is no quorum, or one on a fault. The state is that before it.
    Fail(Operation, Failure),
    /// A successor was not there by the end of its epoch.
    Overdue,
}

#[derive(Clone)]
pub enum Reason {
    Epoch,
    /// An operation was not decided.
    Undecided,
    /// The code, the state or the server goes.
    Dismissed,
    /// On that operation, it said something else than was decided.
    Outvoted(Operation),
    Behind,
    Died(Fault),
}

pub enum Failure {
    Agreed(Fault),
    Split(Vec<Vote>),
}

struct Replica {
    id: Id,
    seat: usize,
    is_successor: bool,
    /// The number of the next operation for it, once it has a state, and that of its first.
    next: Option<u64>,
    first: u64,
    began: Instant,
    /// While it has booted and has no state yet, when it gets one at the latest.
    loads_by: Option<Instant>,
    ready_at: Option<Instant>,
    /// Since when it runs an operation.
    busy_since: Option<Instant>,
    has_joined: bool,
    /// On the operation that is open.
    vote: Option<Vote>,
}

struct Open {
    operation: Operation,
    began: Instant,
    /// What the last to vote took for it, which leaves out any wait for a boot.
    took: Duration,
    /// The first logged call at which a replica has died on its way here.
    deadly: Option<u64>,
    /// By seat.
    votes: Vec<Option<Vote>>,
    /// Once it is being stored.
    decided: Option<Digest>,
}

#[derive(Clone, Copy)]
struct Seat {
    /// After replicas that did not last until they joined.
    pause: Duration,
    boots_at: Instant,
}

pub struct Group {
    rules: Rules,
    pub actions: VecDeque<Action>,
    checkpoint: Arc<State>,
    history: History,
    open: Option<Open>,
    replicas: Vec<Replica>,
    seats: Vec<Seat>,
    last_id: Id,
    tick: Instant,
    /// The one whose turn it is to go.
    outgoing: Option<Id>,
    wants_comparison: bool,
    /// When this epoch's comes, if no successor has booted by then.
    compares_by: Option<Instant>,
    pace: Pace,
}

impl Group {
    /// `log` has the calls since the `checkpoint`, and their decided answers.
    pub fn new(
        rules: Rules,
        checkpoint: Arc<State>,
        log: Vec<(Arc<Input>, Digest)>,
        now: Instant,
    ) -> Self {
        let mut group = Self {
            rules,
            actions: VecDeque::new(),
            checkpoint,
            history: History::default(),
            open: None,
            replicas: Vec::new(),
            seats: Vec::new(),
            last_id: 0,
            tick: now,
            outgoing: None,
            wants_comparison: false,
            compares_by: None,
            pace: Pace::new(now),
        };
        log.into_iter()
            .for_each(|(input, digest)| group.history.record((Operation::Call(input), digest)));
        group.start_over(rules, None, now);
        group
    }

    /// Replaces every replica, and the state too if one is given. No operation may be open.
    pub fn start_over(&mut self, rules: Rules, state: Option<Arc<State>>, now: Instant) {
        assert!(self.open.is_none());
        self.end_where(now, |_| Some(Reason::Dismissed));
        if let Some(state) = state {
            (self.checkpoint, self.history) = (state, History::default());
        }
        self.seats = vec![
            Seat {
                pause: Duration::ZERO,
                boots_at: now
            };
            2 * rules.tolerate + 1
        ];
        (self.rules, self.tick, self.wants_comparison) =
            (rules, now + rules.epoch, self.history.logged() > 0);
    }

    pub fn quorum(&self) -> usize {
        self.rules.tolerate + 1
    }

    pub fn checkpoint(&self) -> &Arc<State> {
        &self.checkpoint
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// No call is to be proposed until one has been decided.
    pub fn wants_comparison(&self) -> bool {
        self.wants_comparison || self.history.is_closed_to_calls()
    }

    /// A call may have to wait for a replica that is behind, but a comparison that is due does not.
    pub fn can_propose(&self, now: Instant) -> bool {
        self.open.is_none() && (self.wants_comparison() || now >= self.next_call(now))
    }

    fn next_call(&self, now: Instant) -> Instant {
        let need = |it: &Replica| match (it.has_joined, self.lag(it)) {
            // Also while it boots, since on a full host the calls take the time that it needs.
            (false, _) if now >= it.began + self.patience() => Need::Half,
            (false, 2..) if it.ready_at.is_some() && it.is_successor => Need::Room,
            // Its seat has no vote until then.
            (false, 2..) if it.ready_at.is_some() => Need::Half,
            (true, LONG_LAG..) => Need::Half,
            (true, 3..) => Need::Room,
            _ => Need::Nothing,
        };
        let greatest = self.replicas.iter().map(need).max();
        self.pace.next_call(greatest.unwrap_or(Need::Nothing))
    }

    fn patience(&self) -> Duration {
        self.rules.epoch / PARTS_OF_AN_EPOCH
    }

    pub fn propose(&mut self, operation: Operation, now: Instant) {
        assert!(self.open.is_none());
        assert!(matches!(operation, Operation::Compare) || !self.history.is_closed_to_calls());
        self.open = Some(Open {
            operation,
            began: now,
            took: Duration::ZERO,
            deadly: None,
            votes: vec![None; self.seats.len()],
            decided: None,
        });
        self.advance(now);
    }

    /// When [`Group::advance`] or [`Group::can_propose`] has something new, at the latest.
    pub fn next_change(&self, now: Instant) -> Instant {
        let expiries = self.replicas.iter().filter_map(|it| self.expiry(it));
        let others = self
            .seats
            .iter()
            .map(|it| it.boots_at)
            .chain(self.replicas.iter().filter_map(|it| it.loads_by))
            .chain(self.compares_by)
            .chain([self.next_call(now)]);
        expiries
            .chain(others.filter(|&it| it > now))
            .fold(self.tick, Instant::min)
    }

    /// Those that start, that wait, and that run something.
    pub fn census(&self) -> [usize; 3] {
        let count =
            |state: fn(&Replica) -> bool| self.replicas.iter().filter(|it| state(it)).count();
        [
            count(|it| !it.has_joined),
            count(|it| it.has_joined && it.busy_since.is_none()),
            count(|it| it.has_joined && it.busy_since.is_some()),
        ]
    }

    fn lag(&self, replica: &Replica) -> u64 {
        replica.next.map_or(u64::MAX, |it| self.history.head() - it)
    }

    /// Its turn comes before this, unless replacements take longer than an epoch.
    fn expiry(&self, replica: &Replica) -> Option<Instant> {
        let epochs = u32::try_from(self.seats.len() + 1).expect("they are few");
        replica.ready_at.map(|it| it + self.rules.epoch * epochs)
    }

    pub fn on(&mut self, id: Id, event: Event, now: Instant) {
        // First, so that no vote counts after its replica's time.
        self.follow_timers(now);
        let (head, patience) = (self.history.head(), self.patience());
        if let Some(replica) = self.replicas.iter_mut().find(|it| it.id == id) {
            match event {
                Event::Booted => {
                    replica.loads_by = Some(now + patience);
                    self.wants_comparison |= replica.is_successor;
                }
                Event::Ready => replica.ready_at = Some(now),
                Event::Voted(vote) => {
                    let since = replica.busy_since.take().unwrap_or(now);
                    replica.vote = Some(vote);
                    if replica.next != Some(head) {
                        self.check_votes(now);
                    } else if let Some(open) = &mut self.open {
                        open.took = now - since;
                    }
                }
                Event::Died(fault) => {
                    self.end_where(now, |it| (it.id == id).then(|| Reason::Died(fault.clone())))
                }
            }
        }
        self.advance(now);
    }

    /// `stored` has the new state if that was a comparison. If it could not be stored, it never happened.
    pub fn stored(&mut self, stored: Result<Option<Arc<State>>, Fault>, now: Instant) {
        match stored {
            Ok(state) => {
                let Open {
                    operation,
                    began,
                    took,
                    decided,
                    ..
                } = self.open.take().expect("it is being stored");
                match operation {
                    Operation::Call(_) => self.pace.note_call(took, now),
                    Operation::Compare => self.pace.note_checkpoint(now - began),
                }
                let is_partial = self.history.set_aside() > 0;
                self.history
                    .record((operation, decided.expect("it is being stored")));
                if let Some(state) = state {
                    (self.checkpoint, self.wants_comparison, self.compares_by) =
                        (state, is_partial, None);
                }
                self.check_votes(now);
                // These may be about to die as the last ones did.
                self.end_where(now, |it| {
                    (is_partial && it.ready_at.is_some()).then_some(Reason::Undecided)
                });
            }
            Err(fault) => self.fail(Failure::Agreed(fault), now),
        }
        self.advance(now);
    }

    /// Holds the votes on decided operations against what was decided.
    fn check_votes(&mut self, now: Instant) {
        let mut outvoted = Vec::new();
        for at in 0..self.replicas.len() {
            let Some((operation, digest)) = self.replicas[at]
                .next
                .and_then(|it| self.history.get(it))
                .cloned()
            else {
                continue;
            };
            let replica = &mut self.replicas[at];
            match replica.vote.take() {
                Some(vote) if vote.digest == digest => replica.next = replica.next.map(|it| it + 1),
                Some(_) => outvoted.push((replica.id, operation)),
                None => {}
            }
        }
        self.end_where(now, |replica| {
            outvoted
                .iter()
                .find(|it| it.0 == replica.id)
                .map(|it| Reason::Outvoted(it.1.clone()))
        });
    }

    pub fn advance(&mut self, now: Instant) {
        self.follow_timers(now);
        self.trim_history(now);
        self.welcome(now);
        self.count_votes(now);
        self.load(now);
        self.fill_seats(now);
        for at in 0..self.replicas.len() {
            let replica = &self.replicas[at];
            let is_free = replica.ready_at.is_some()
                && replica.busy_since.is_none()
                && replica.vote.is_none();
            let open = self.open.as_ref().map(|it| &it.operation);
            let operation = replica
                .next
                .filter(|_| is_free)
                .and_then(|it| self.history.get(it).map(|it| &it.0).or(open));
            if let Some(operation) = operation.cloned() {
                let is_replay = !replica.has_joined && replica.next != Some(self.history.head());
                self.actions
                    .push_back(Action::Run(replica.id, operation, is_replay));
                self.replicas[at].busy_since = Some(now);
            }
        }
    }

    /// No guest has a say in these.
    fn follow_timers(&mut self, now: Instant) {
        let expired: Vec<_> = self
            .replicas
            .iter()
            .filter(|it| self.expiry(it).is_some_and(|it| it <= now))
            .map(|it| it.id)
            .collect();
        self.end_where(now, |it| expired.contains(&it.id).then_some(Reason::Epoch));
        self.wants_comparison |= self.compares_by.take_if(|it| *it <= now).is_some();
        if now < self.tick {
            return;
        }
        let (last, outgoing) = (self.tick - self.rules.epoch, self.outgoing);
        self.tick = Some(self.tick + self.rules.epoch)
            .filter(|&it| it > now)
            .unwrap_or(now + self.rules.epoch);
        self.end_where(now, |it| (Some(it.id) == outgoing).then_some(Reason::Epoch));
        self.actions.extend(outgoing.map(|_| Action::Overdue));
        // Another boot would only slow those down. The others still expire.
        if outgoing.is_none()
            && self
                .replicas
                .iter()
                .all(|it| it.has_joined || it.began > last)
        {
            self.outgoing = self
                .replicas
                .iter()
                .filter(|it| it.has_joined)
                .map(|it| it.id)
                .min();
        }
        self.wants_comparison |= self.outgoing.is_none();
        self.compares_by = self.outgoing.map(|_| self.tick - self.patience());
    }

    /// A successor waits for a new checkpoint, and so replays none of the calls that came during its boot.
    /// One with a seat does not, since the others may need its vote to get there.
    fn load(&mut self, now: Instant) {
        let first = self.history.checkpoint();
        for replica in &mut self.replicas {
            let can_wait = replica.is_successor && self.wants_comparison;
            if (replica.loads_by.take_if(|it| !can_wait || *it <= now)).is_some() {
                (replica.next, replica.first) = (Some(first), first);
                self.actions
                    .push_back(Action::Load(replica.id, self.checkpoint.clone()));
            }
        }
    }

    fn trim_history(&mut self, now: Instant) {
        loop {
            let slowest = self.replicas.iter().filter_map(|it| it.next).min();
            self.history.forget_before(slowest.unwrap_or(u64::MAX));
            if !self.history.is_overgrown() {
                return;
            }
            self.end_where(now, |it| (it.next == slowest).then_some(Reason::Behind));
        }
    }

    fn welcome(&mut self, now: Instant) {
        let head = self.history.head();
        let has_caught_up =
            |it: &&mut Replica| it.ready_at.is_some() && it.next == Some(head) && !it.has_joined;
        let mut outgoing = None;
        for replica in self.replicas.iter_mut().filter(has_caught_up) {
            (replica.has_joined, self.seats[replica.seat].pause) = (true, Duration::ZERO);
            self.actions
                .push_back(Action::Joined(replica.id, head - replica.first));
            outgoing = outgoing.or(self.outgoing.filter(|_| replica.is_successor));
        }
        self.end_where(now, |it| (Some(it.id) == outgoing).then_some(Reason::Epoch));
    }

    fn count_votes(&mut self, now: Instant) {
        let quorum = self.quorum();
        let Some(open) = self.open.as_mut().filter(|it| it.decided.is_none()) else {
            return;
        };
        for replica in self.replicas.iter().filter(|it| !it.is_successor) {
            let seat = &mut open.votes[replica.seat];
            *seat = seat.take().or_else(|| replica.vote.clone());
        }
        let cast = || open.votes.iter().flatten();
        let support = |vote: &Vote| cast().filter(|it| it.digest == vote.digest).count();
        let (best, silent) = (
            cast().max_by_key(|it| support(it)),
            open.votes.len() - cast().count(),
        );
        match (best.cloned(), best.map_or(0, support)) {
            (
                Some(Vote {
                    said: Said::Fault(fault),
                    ..
                }),
                count,
            ) if count >= quorum => self.fail(Failure::Agreed(fault), now),
            (Some(vote), count) if count >= quorum => {
                open.decided = Some(vote.digest);
                self.actions
                    .push_back(Action::Store(open.operation.clone(), vote));
            }
            (_, count) if count + silent < quorum => {
                let votes = cast().cloned().collect();
                self.fail(Failure::Split(votes), now);
            }
            _ => {}
        }
    }

    /// Those that had not come to it go too, or an intruder could lag, and outlast its attempts on the others.
    fn fail(&mut self, failure: Failure, now: Instant) {
        let open = self.open.take().expect("it is open");
        self.actions
            .push_back(Action::Fail(open.operation, failure));
        self.end_where(now, |it| it.ready_at.map(|_| Reason::Undecided));
        // A call can make a runtime die a while later, and so every replay that is slower than the calls were.
        // A checkpoint in between lets fresh replicas go on from after that call.
        open.deadly
            .into_iter()
            .for_each(|it| self.history.set_aside_from(it));
    }

    fn fill_seats(&mut self, now: Instant) {
        for seat in (0..self.seats.len()).filter(|&it| self.seats[it].boots_at <= now) {
            let holders: Vec<_> = self
                .replicas
                .iter()
                .filter(|it| it.seat == seat)
                .map(|it| it.id)
                .collect();
            if holders.is_empty() || holders == self.outgoing.as_slice() {
                self.last_id += 1;
                self.replicas.push(Replica {
                    id: self.last_id,
                    seat,
                    is_successor: !holders.is_empty(),
                    next: None,
                    first: 0,
                    began: now,
                    loads_by: None,
                    ready_at: None,
                    busy_since: None,
                    has_joined: false,
                    vote: None,
                });
                self.actions.push_back(Action::Boot(self.last_id));
                // So that it has little to replay, and the others' state is safe if they die too.
                self.wants_comparison |= holders.is_empty() && self.history.logged() > 0;
            }
        }
    }

    fn end_where(&mut self, now: Instant, reason: impl Fn(&Replica) -> Option<Reason>) {
        while let Some((at, reason)) = self
            .replicas
            .iter()
            .enumerate()
            .find_map(|(at, it)| Some((at, reason(it)?)))
        {
            let replica = self.replicas.remove(at);
            if !replica.is_successor {
                self.vote_for_the_ended(&replica, &reason);
                self.replicas
                    .iter_mut()
                    .filter(|it| it.seat == replica.seat)
                    .for_each(|it| it.is_successor = false);
            }
            if !replica.has_joined && matches!(reason, Reason::Died(_) | Reason::Outvoted(_)) {
                let seat = &mut self.seats[replica.seat];
                seat.pause = (2 * seat.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                seat.boots_at = now + seat.pause;
            }
            self.outgoing.take_if(|it| *it == replica.id);
            self.actions.push_back(Action::End(replica.id, reason));
        }
    }

    /// Its end is its seat's vote, so an operation that no replica gets through fails, and is not tried for ever.
    fn vote_for_the_ended(&mut self, replica: &Replica, reason: &Reason) {
        let Some(open) = &mut self.open else { return };
        if matches!(
            (reason, &open.operation),
            (Reason::Died(_), Operation::Compare)
        ) {
            let logged = self.history.checkpoint() + 1..self.history.head();
            open.deadly = (replica.next.filter(|it| logged.contains(it)).into_iter())
                .chain(open.deadly)
                .min();
        }
        let fault = match reason {
            Reason::Died(fault) => fault.clone(),
            Reason::Outvoted(Operation::Call(input)) => Fault::Diverged(format!(
                "a replica answers the earlier call {} differently",
                input.id
            )),
            Reason::Outvoted(Operation::Compare) => {
                Fault::Diverged("a replica has had another state at a checkpoint".into())
            }
            Reason::Epoch if replica.ready_at > Some(open.began) => {
                Fault::Lost("did not get through it in all of its epochs".into())
            }
            _ => return,
        };
        let vote = replica
            .vote
            .clone()
            .unwrap_or_else(|| Vote::new(Said::Fault(fault)));
        open.votes[replica.seat].get_or_insert(vote);
    }
}

#[cfg(test)]
mod tests;
