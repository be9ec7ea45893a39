//! Which sandbox takes a call, and when one is booted or retired. It does no I/O, and is told the time.

use std::time::Duration;

use tokio::time::Instant;

use crate::plan::Rules;

/// A successor is begun this long, and twice the time of a boot, before it is needed.
const MARGIN: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

pub type Id = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Idle,
    Busy,
    /// It has answered, and has yet to ask for the next event.
    Finishing,
}

struct Member {
    id: Id,
    phase: Phase,
    since: Instant,
    expires: Option<Instant>,
    calls: u32,
    /// It runs a revision that is on trial, and takes no call until that has passed.
    is_candidate: bool,
    /// It takes no more calls, but finishes the one that it has.
    retired_for: Option<&'static str>,
}

pub struct Roster {
    pub rules: Rules,
    /// Whether to keep trying to boot one, even if none is needed.
    pub must_probe: bool,
    /// The oldest first. It gets the calls, so that the younger ones last longer.
    members: Vec<Member>,
    /// Recent times, erring towards the worst case: slow boots, and quick calls.
    boot_time: Duration,
    call_time: Option<Duration>,
    failures: u32,
    retry: Option<Instant>,
}

impl Member {
    fn is_usable(&self) -> bool {
        self.retired_for.is_none() && !self.is_candidate
    }

    fn is(&self, phase: Phase) -> bool {
        self.phase == phase && self.is_usable()
    }

    fn is_ready(&self) -> bool {
        self.phase != Phase::Starting && self.is_usable()
    }

    fn enter(&mut self, phase: Phase, now: Instant) -> Duration {
        self.phase = phase;
        now - std::mem::replace(&mut self.since, now)
    }
}

impl Roster {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            must_probe: false,
            members: Vec::new(),
            boot_time: Duration::ZERO,
            call_time: None,
            failures: 0,
            retry: None,
        }
    }

    fn count(&self, wanted: impl Fn(&Member) -> bool) -> usize {
        self.members.iter().filter(|member| wanted(member)).count()
    }

    fn member(&mut self, id: Id) -> &mut Member {
        let member = self.members.iter_mut().find(|member| member.id == id);
        member.expect("a sandbox reports only until it has ended")
    }

    pub fn busy(&self) -> usize {
        self.count(|it| it.phase == Phase::Busy)
    }

    /// Those that can take a call, now or after the one that they have.
    pub fn ready(&self) -> usize {
        self.count(Member::is_ready)
    }

    pub fn candidates(&self) -> usize {
        self.count(|it| it.is_candidate && it.retired_for.is_none())
    }

    pub fn ready_candidates(&self) -> usize {
        self.count(|it| it.is_candidate && it.retired_for.is_none() && it.phase == Phase::Idle)
    }

    /// Starting, idle, busy and leaving.
    pub fn census(&self) -> [usize; 4] {
        let (starting, idle) = (
            self.count(|it| it.is(Phase::Starting)) + self.candidates(),
            self.count(|it| it.is(Phase::Idle)),
        );
        let busy = self.count(|it| it.phase == Phase::Busy || it.is(Phase::Finishing));
        [
            starting,
            idle,
            busy,
            self.members.len() - starting - idle - busy,
        ]
    }

    fn lead_time(&self) -> Duration {
        2 * self.boot_time + MARGIN
    }

    /// Whether it will still be there by the time that a successor could be, even if it is kept busy.
    fn lasts(&self, member: &Member, now: Instant) -> bool {
        let spare_calls = self
            .rules
            .max_calls
            .map(|most| most.saturating_sub(member.calls + 1));
        let call_time = self.call_time.unwrap_or(Duration::from_millis(1));
        let has_calls =
            spare_calls.is_none_or(|calls| call_time.saturating_mul(calls) > self.lead_time());
        let has_time = member
            .expires
            .is_none_or(|end| end > now + self.lead_time());
        member.is(Phase::Starting) || (member.is_ready() && has_calls && has_time)
    }

    /// A sandbox that is finishing for less than this is sooner waited for than replaced.
    fn finishing_grace(&self) -> Duration {
        self.boot_time / 2
    }

    pub fn wants_another(&self, queued: usize, now: Instant) -> bool {
        let Rules {
            concurrency, warm, ..
        } = self.rules;
        let is_coming = |it: &Member| {
            it.is(Phase::Starting)
                || it.is(Phase::Idle)
                || (it.is(Phase::Finishing) && now < it.since + self.finishing_grace())
        };
        let for_calls = self.count(is_coming) < queued.min(concurrency.saturating_sub(self.busy()));
        let usable = self.count(Member::is_usable);
        let for_warmth = self.count(|it| self.lasts(it, now)) < warm && usable < 2 * warm;
        // A waiting call skips the backoff if no sandbox is ready. That cannot loop, because every second
        // failure answers a call and takes it off the queue.
        let may_try = self.retry.is_none_or(|time| time <= now) || (for_calls && self.ready() == 0);
        let for_health = self.must_probe && self.count(|it| it.is(Phase::Starting)) == 0;
        let has_room = self.members.len() - self.candidates() < self.rules.max_sandboxes();
        (for_calls || for_warmth || for_health) && may_try && has_room
    }

    pub fn add(&mut self, id: Id, now: Instant) {
        self.members.push(Member {
            id,
            phase: Phase::Starting,
            since: now,
            expires: None,
            calls: 0,
            is_candidate: false,
            retired_for: None,
        });
    }

    pub fn add_candidate(&mut self, id: Id, now: Instant) {
        self.add(id, now);
        self.member(id).is_candidate = true;
    }

    /// Retires the candidates, and says which those were.
    pub fn reject_candidates(&mut self) -> Vec<Id> {
        self.retire_where("trial", |it| it.is_candidate)
    }

    /// The candidates take over, under `rules`. Says which sandboxes that retires.
    pub fn promote_candidates(&mut self, rules: Rules, now: Instant) -> Vec<Id> {
        let old = self.retire_where("update", |it| !it.is_candidate);
        (self.rules, self.failures, self.retry) = (rules, 0, None);
        for index in 0..self.members.len() {
            let member = &self.members[index];
            if member.is_candidate && member.retired_for.is_none() {
                // No call has seen its layout, so its age counts from here.
                let expires = Some(self.staggered_end(now));
                let member = &mut self.members[index];
                (member.is_candidate, member.expires, member.since) = (false, expires, now);
            }
        }
        old
    }

    /// Frees a TAP for a candidate, unless a sandbox is leaving anyway.
    pub fn make_way(&mut self) -> Option<Id> {
        let is_leaving = self.count(|it| it.retired_for.is_some()) > 0;
        let mut members = self.members.iter().filter(|_| !is_leaving);
        let id = members.rfind(|it| it.is(Phase::Idle))?.id;
        self.retire(id, "update");
        Some(id)
    }

    fn retire_where(&mut self, reason: &'static str, is_due: fn(&Member) -> bool) -> Vec<Id> {
        let due = self.members.iter().filter(|it| is_due(it));
        let due: Vec<_> = due.map(|it| it.id).collect();
        due.iter().for_each(|&id| self.retire(id, reason));
        due
    }

    /// Says whether this ends its start.
    pub fn on_waiting(&mut self, id: Id, now: Instant) -> bool {
        let is_new = self.member(id).phase == Phase::Starting;
        let took = self.member(id).enter(Phase::Idle, now);
        if is_new {
            self.boot_time = took.max(self.boot_time.mul_f64(0.9));
            self.member(id).expires = Some(self.staggered_end(now));
        }
        is_new
    }

    /// As late as is allowed, but apart from the others' ends, so that they are replaced one at a time.
    fn staggered_end(&self, now: Instant) -> Instant {
        let mut others: Vec<_> = self
            .members
            .iter()
            .filter(|it| it.is_ready())
            .filter_map(|it| it.expires)
            .collect();
        others.sort();
        let gap =
            self.rules.max_age / u32::try_from(2 * self.rules.warm.max(1)).unwrap_or(u32::MAX);
        let mut end = now + self.rules.max_age;
        for other in others.into_iter().rev() {
            if other < end + gap
                && end < other + gap
                && other > now + gap + self.lead_time().max(self.rules.max_age / 4)
            {
                end = other - gap;
            }
        }
        end
    }

    /// Marks the sandbox that is to have the next call as busy.
    pub fn assign(&mut self, now: Instant) -> Option<Id> {
        let has_room = self.busy() < self.rules.concurrency;
        let is_free = |it: &&mut Member| {
            has_room && it.is(Phase::Idle) && it.expires.is_some_and(|end| now < end)
        };
        let member = self.members.iter_mut().find(is_free)?;
        member.enter(Phase::Busy, now);
        member.calls = member.calls.saturating_add(1);
        Some(member.id)
    }

    pub fn on_answer(&mut self, id: Id, now: Instant) {
        let took = self.member(id).enter(Phase::Finishing, now);
        self.call_time = Some(
            self.call_time
                .map_or(took, |usual| took.min(usual.mul_f64(1.1))),
        );
        (self.failures, self.retry) = (0, None);
    }

    /// Says why it was retired, if it was. One that fails by itself, without a call, is replaced ever more slowly.
    pub fn on_end(&mut self, id: Id, has_failed: bool, now: Instant) -> Option<&'static str> {
        let Member {
            calls,
            retired_for,
            is_candidate,
            ..
        } = *self.member(id);
        self.members.retain(|member| member.id != id);
        if has_failed && calls == 0 && !is_candidate && retired_for != Some("update") {
            self.retry = Some(
                now + FIRST_BACKOFF
                    .saturating_mul(1 << self.failures.min(16))
                    .min(LONGEST_BACKOFF),
            );
            self.failures += 1;
        } else if retired_for == Some("age") {
            self.failures = 0;
        }
        retired_for
    }

    /// Retires one sandbox that is due, if there is one.
    pub fn retire_next(&mut self, now: Instant) -> Option<Id> {
        let lasting = self.count(|it| it.is_ready() && self.lasts(it, now));
        let has_plenty = self.ready() > 2 * self.rules.warm;
        let reason = |it: &Member| {
            let is_spare =
                has_plenty || lasting - usize::from(self.lasts(it, now)) >= self.rules.warm;
            let reasons = [
                (
                    "calls",
                    self.rules.max_calls.is_some_and(|most| it.calls >= most),
                ),
                ("age", it.expires.is_some_and(|end| end <= now)),
                (
                    "idle",
                    it.is(Phase::Idle) && is_spare && it.since + self.rules.idle_timeout <= now,
                ),
            ];
            reasons
                .into_iter()
                .find(|reason| reason.1)
                .map(|reason| (it.id, reason.0))
        };
        let (id, reason) = self
            .members
            .iter()
            .filter(|it| it.is_ready())
            .find_map(reason)?;
        self.retire(id, reason);
        Some(id)
    }

    pub fn retire(&mut self, id: Id, reason: &'static str) {
        self.member(id).retired_for.get_or_insert(reason);
    }

    /// When time alone next changes an answer of this roster.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let times = |it: &Member| {
            [
                it.expires,
                it.expires.and_then(|end| end.checked_sub(self.lead_time())),
                it.is(Phase::Idle)
                    .then(|| it.since + self.rules.idle_timeout),
                it.is(Phase::Finishing)
                    .then(|| it.since + self.finishing_grace()),
            ]
        };
        let all = self
            .members
            .iter()
            .filter(|it| it.is_ready())
            .flat_map(times)
            .chain([self.retry]);
        all.flatten().filter(|&time| time > now).min()
    }
}
