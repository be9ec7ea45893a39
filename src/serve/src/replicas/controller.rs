//! The task that owns a replicated function's queue, journal and sandboxes, and acts on what its group decides.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jumpjack_base::lock;
use jumpjack_error::{Error, Result};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep_until;

use super::group::{Action, Event, Failure, Group, Id, Reason, Rules};
use super::journal::{self, Journal};
use super::stamp::stamp;
use super::state::{self, State};
use super::vote::{Operation, Said, Vote};
use crate::call::{Answer, Call, Fault, Outcome};
use crate::deployment::Deployment;
use crate::log::{Level, millis};
use crate::plan::{Function, Replication};
use crate::pool::{Admission, Message, Rejection, Tally, Trial};
use crate::revision::Revision;
use crate::sandbox::{Order, Orders, Sandbox};

/// How often it looks whether its clients have read their responses.
const BACKED_UP_PAUSE: Duration = Duration::from_millis(20);

type Channel<T> = (mpsc::UnboundedSender<T>, mpsc::UnboundedReceiver<T>);

pub enum StateRequest {
    /// With every call so far.
    Export(oneshot::Sender<Result<Arc<State>, Fault>>),
    /// Without the calls since the last checkpoint.
    Checkpoint(oneshot::Sender<Result<Arc<State>, Fault>>),
    Import(Arc<State>, oneshot::Sender<Result<Arc<State>, Fault>>),
}

/// They are done in the order in which they came.
enum Work {
    Call(Call),
    State(StateRequest),
    /// A revision that has started once.
    Update(Arc<Revision>, oneshot::Sender<Result<(), Rejection>>),
}

pub(super) struct Member {
    pub sandbox: u64,
    pub began: Instant,
    /// When it was given the state.
    pub loaded: Option<Instant>,
    pub has_started: bool,
    orders: Orders,
}

pub struct Controller {
    deployment: Arc<Deployment>,
    journal: Arc<Mutex<Journal>>,
    group: Group,
    members: HashMap<Id, Member>,
    /// Each has at most one on its way, and its end.
    events: Channel<(Id, Event)>,
    /// The sandboxes' tasks, and those that try revisions out.
    tasks: JoinSet<Option<Work>>,
    queue: VecDeque<Work>,
    /// What the open operation is for, and when it began.
    current: (Option<Work>, Instant),
    time: Duration,
    failed_comparisons: u32,
    /// Once the replicas keep failing to agree on a state, calls get this until the next try.
    stuck: Option<(Fault, Instant)>,
    trial: Option<(Tally, oneshot::Sender<Trial>)>,
    is_draining: bool,
}

fn settings(function: &Function) -> Replication {
    function
        .replication
        .expect("only a replicated function gets here")
}

fn rules(function: &Function) -> Rules {
    let Replication {
        tolerate, epoch, ..
    } = settings(function);
    Rules {
        tolerate: tolerate.into(),
        epoch,
    }
}

fn stopped() -> Fault {
    Fault::Setup(Error::new("the server has stopped"))
}

impl Controller {
    pub async fn run(
        deployment: Arc<Deployment>,
        trial: Option<oneshot::Sender<Trial>>,
        inbox: mpsc::UnboundedReceiver<Message>,
    ) {
        let mut is_aborted = deployment.host.is_aborted.subscribe();
        let mut controller = match Self::open(deployment.clone()).await {
            Ok(controller) => controller,
            Err(error) => {
                let error =
                    error.context(format!("cannot start the function \"{}\"", deployment.name));
                return drop(trial.map(|it| it.send(Trial::CannotRun(error))));
            }
        };
        controller.trial = trial.map(|it| (Tally::of(2 * controller.group.quorum() - 1), it));
        tokio::select! {
            () = controller.serve(inbox) => {}
            _ = is_aborted.wait_for(|&it| it) => {}
        }
        controller.end().await;
    }

    async fn open(deployment: Arc<Deployment>) -> Result<Self> {
        let store = deployment.host.plan.store.as_deref().ok_or_else(|| {
            Error::new("the server has no store for its state")
                .help("point XDG_STATE_HOME at a folder that you can write to, and restart")
        })?;
        crate::catalog::check_for_stray_state(store, &deployment.name)?;
        let (path, revision) = (
            journal::path_in(store, &deployment.name),
            deployment.current(),
        );
        let (journal, contents) = spawn_blocking(move || Journal::open(&path))
            .await
            .map_err(Error::new)??;
        contents
            .checkpoint
            .check_size(settings(&revision.function).state_limit)?;
        Ok(Self {
            group: Group::new(
                rules(&revision.function),
                contents.checkpoint.into(),
                contents.log,
                Instant::now(),
            ),
            deployment,
            journal: Mutex::new(journal).into(),
            members: HashMap::new(),
            events: mpsc::unbounded_channel(),
            tasks: JoinSet::new(),
            queue: VecDeque::new(),
            current: (None, Instant::now()),
            time: contents.time,
            failed_comparisons: 0,
            stuck: None,
            trial: None,
            is_draining: false,
        })
    }

    async fn serve(&mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        loop {
            self.group.advance(Instant::now());
            self.act().await;
            while self.begin_next().await {
                self.act().await;
            }
            if self.is_draining
                && self.queue.is_empty()
                && !self.group.is_open()
                && !self.wants_last_checkpoint()
            {
                return;
            }
            super::reporting::publish(&self.deployment, &self.group, self.queue.len());
            let now = Instant::now();
            let next_look =
                (!self.queue.is_empty() && !self.group.is_open()).then(|| now + BACKED_UP_PAUSE);
            let others = next_look
                .into_iter()
                .chain(self.stuck.as_ref().map(|it| it.1));
            let change = others
                .filter(|&it| it > now)
                .fold(self.group.next_change(now), Instant::min);
            tokio::select! {
                Some((id, event)) = self.events.1.recv() => self.on_event(id, event),
                Some(message) = inbox.recv() => self.on_message(message),
                Some(ended) = self.tasks.join_next() => self.queue.extend(ended.expect("it does not panic").filter(|_| !self.is_draining)),
                () = sleep_until(change.into()) => {}
            }
        }
    }

    /// So that the next server, which may have other code, has nothing to replay.
    fn wants_last_checkpoint(&self) -> bool {
        self.is_draining && self.group.history().logged() > 0 && self.failed_comparisons == 0
    }

    async fn end(mut self) {
        for work in self
            .current
            .0
            .take()
            .into_iter()
            .chain(std::mem::take(&mut self.queue))
        {
            self.refuse(work, stopped());
        }
        for member in std::mem::take(&mut self.members).into_values() {
            super::reporting::ended(&self.deployment, &member, &Reason::Dismissed, "drain");
        }
        while self.tasks.join_next().await.is_some() {}
    }

    fn on_event(&mut self, id: Id, event: Event) {
        if let Some(member) = self.members.get_mut(&id).filter(|it| !it.has_started) {
            member.has_started = matches!(event, Event::Ready);
            match &event {
                Event::Ready => self.count_start(None),
                Event::Died(fault) => self.count_start(Some(fault.clone())),
                _ => {}
            }
        }
        self.group.on(id, event, Instant::now());
    }

    fn count_start(&mut self, fault: Option<Fault>) {
        (self.deployment.start_failure).send_replace(fault.as_ref().map(Fault::outcome));
        if let Some(verdict) = self
            .trial
            .as_mut()
            .and_then(|it| it.0.count(&self.deployment.name, fault))
        {
            self.trial.take().map(|it| it.1.send(verdict));
        }
    }

    fn on_message(&mut self, message: Message) {
        let room =
            self.deployment.current().function.rules.queue + usize::from(self.current.0.is_none());
        if self.queue.len() >= room {
            self.queue
                .retain(|it| !matches!(it, Work::Call(call) if call.is_abandoned()));
        }
        match message {
            Message::Call(_, verdict) if self.is_draining => {
                drop(verdict.send(Admission::Draining))
            }
            Message::Call(_, verdict)
                if self.queue.len() >= room || self.deployment.is_backed_up() =>
            {
                drop(verdict.send(Admission::Throttled))
            }
            Message::Call(call, verdict) => {
                self.queue.push_back(Work::Call(call));
                let _ = verdict.send(Admission::Queued);
            }
            Message::State(request) if !self.is_draining => {
                self.queue.push_back(Work::State(request))
            }
            Message::Update(revision, verdict) if !self.is_draining => {
                self.try_out(revision, verdict)
            }
            Message::Drain => self.is_draining = true,
            _ => {}
        }
    }

    /// One sandbox of it must start on the checkpoint before it takes over. It gets no call.
    fn try_out(
        &mut self,
        revision: Arc<Revision>,
        verdict: oneshot::Sender<Result<(), Rejection>>,
    ) {
        let (state, (tell, mut events)) =
            (self.group.checkpoint().clone(), mpsc::unbounded_channel());
        let (orders, life) = self
            .sandbox(revision.clone())
            .1
            .replicate(move |it| drop(tell.send(it)));
        let judge = async move {
            if let Err(error) = state.check_size(settings(&revision.function).state_limit) {
                return verdict
                    .send(Err(Rejection::Failed(Fault::Setup(error))))
                    .map_or(None, |()| None);
            }
            orders.send(Order::Load(state));
            loop {
                match events.recv().await? {
                    Event::Ready => return Some(Work::Update(revision, verdict)),
                    Event::Died(fault) => {
                        return verdict
                            .send(Err(Rejection::Failed(fault)))
                            .map_or(None, |()| None);
                    }
                    _ => {}
                }
            }
        };
        self.tasks.spawn(async { tokio::join!(judge, life).0 });
    }

    fn sandbox(&self, revision: Arc<Revision>) -> (u64, Sandbox) {
        let id = self.deployment.host.next_id();
        (
            id,
            Sandbox::new(self.deployment.clone(), revision, id, Box::new(drop)),
        )
    }

    /// Says whether there was anything to do.
    async fn begin_next(&mut self) -> bool {
        let now = Instant::now();
        self.stuck.take_if(|it| it.1 <= now);
        if !self.group.can_propose(now) {
            return false;
        }
        let must_compare = self.stuck.is_none()
            && (self.group.wants_comparison() && !self.is_draining
                || self.group.history().is_closed_to_calls()
                || self.wants_last_checkpoint() && self.queue.is_empty());
        let is_held_up = must_compare || self.deployment.is_backed_up();
        let Some(work) = self
            .queue
            .pop_front_if(|it| !is_held_up || !matches!(it, Work::Call(_)))
        else {
            return must_compare
                .then(|| self.propose(Operation::Compare, None))
                .is_some();
        };
        match (work, self.stuck.as_ref().map(|it| it.0.clone())) {
            (Work::State(StateRequest::Checkpoint(reply)), _) => {
                drop(reply.send(Ok(self.group.checkpoint().clone())))
            }
            (Work::State(StateRequest::Import(state, reply)), _) => {
                drop(reply.send(self.import(state).await))
            }
            // New code may be what makes the replicas agree again.
            (Work::Update(revision, verdict), Some(_)) => self.take_over(revision, verdict),
            (work, Some(fault)) => self.refuse(work, fault),
            (Work::Call(call), None) => self.begin_call(call).await,
            (work, None) => self.propose(Operation::Compare, Some(work)),
        }
        true
    }

    async fn begin_call(&mut self, call: Call) {
        let id = call.request.id.clone();
        let has_finished = match call.attempt {
            Some(_) => self.with_journal(move |it| it.has_finished(&id)).await,
            None => Ok(false),
        };
        match has_finished {
            _ if call.is_abandoned() => {}
            Ok(true) => self.answer(call, false, Default::default()),
            Ok(false) => {
                let input = stamp(&call.request, self.time);
                (self.deployment.metrics.queue_seconds)
                    .observe(call.arrived.elapsed().as_secs_f64());
                self.time = input.time;
                self.propose(Operation::Call(input.into()), Some(Work::Call(call)));
            }
            Err(fault) => self.refuse(Work::Call(call), fault),
        }
    }

    fn propose(&mut self, operation: Operation, work: Option<Work>) {
        self.current = (work, Instant::now());
        self.group.propose(operation, self.current.1);
    }

    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal) -> Result<T> + Send + 'static,
    ) -> Result<T, Fault> {
        let journal = self.journal.clone();
        (spawn_blocking(move || work(&mut lock(&journal)))
            .await
            .map_err(Error::new)
            .flatten())
        .map_err(Fault::Setup)
    }

    async fn import(&mut self, state: Arc<State>) -> Result<Arc<State>, Fault> {
        let (stored, revision) = (state.clone(), self.deployment.current());
        state
            .check_size(settings(&revision.function).state_limit)
            .map_err(Fault::Setup)?;
        self.with_journal(move |it| it.import(stored.entries()))
            .await?;
        self.deployment.log(
            Level::Info,
            "state_imported",
            json!({"bytes": state.size()}),
        );
        self.start_over(Some(state.clone()));
        Ok(state)
    }

    fn take_over(
        &mut self,
        revision: Arc<Revision>,
        verdict: oneshot::Sender<Result<(), Rejection>>,
    ) {
        // It may have grown since the trial.
        let fits = self
            .group
            .checkpoint()
            .check_size(settings(&revision.function).state_limit);
        if fits.is_ok() {
            self.deployment.revision.send_replace(revision);
            self.start_over(None);
        }
        let _ = verdict.send(fits.map_err(|it| Rejection::Failed(Fault::Setup(it))));
    }

    fn start_over(&mut self, state: Option<Arc<State>>) {
        (self.stuck, self.failed_comparisons) = (None, 0);
        self.group.start_over(
            rules(&self.deployment.current().function),
            state,
            Instant::now(),
        );
        self.group.advance(Instant::now());
    }

    async fn act(&mut self) {
        while let Some(action) = self.group.actions.pop_front() {
            let order = |id, order| self.members[&id].orders.send(order);
            match action {
                Action::Boot(id) => self.boot(id),
                Action::Load(id, state) => {
                    order(id, Order::Load(state));
                    self.members
                        .entry(id)
                        .and_modify(|it| it.loaded = Some(Instant::now()));
                }
                Action::Run(id, operation, is_replay) => {
                    order(id, Order::Run(operation, is_replay))
                }
                Action::Joined(id, replayed) => super::reporting::joined(
                    &self.deployment,
                    &self.members[&id],
                    replayed,
                    self.group.checkpoint(),
                ),
                Action::End(id, reason) => {
                    let member = self.members.remove(&id).expect("it ends once");
                    super::reporting::ended(&self.deployment, &member, &reason, "update");
                }
                Action::Store(operation, vote) => self.store(operation, vote).await,
                Action::Fail(operation, failure) => self.fail(&operation, failure),
                Action::Overdue => {
                    self.deployment
                        .log(Level::Warning, "epoch_too_short", json!({}))
                }
            }
        }
    }

    fn boot(&mut self, id: Id) {
        let ((sandbox, guest), events) = (
            self.sandbox(self.deployment.current()),
            self.events.0.clone(),
        );
        let (orders, life) = guest.replicate(move |event| drop(events.send((id, event))));
        self.members.insert(
            id,
            Member {
                sandbox,
                began: Instant::now(),
                loaded: None,
                has_started: false,
                orders,
            },
        );
        self.tasks.spawn(async {
            life.await;
            None
        });
    }

    async fn store(&mut self, operation: Operation, Vote { digest, said }: Vote) {
        let (history, checkpoint) = (self.group.history(), self.group.checkpoint().clone());
        let (calls, is_partial) = (history.logged(), history.set_aside() > 0);
        let stored = match (operation, said.clone()) {
            (Operation::Call(input), Said::Answer { is_error, .. }) => {
                let is_event =
                    matches!(&self.current.0, Some(Work::Call(call)) if call.attempt.is_some());
                self.with_journal(move |it| {
                    it.add_call(&input, &digest, is_event && !is_error)
                        .map(|()| None)
                })
                .await
            }
            (Operation::Compare, Said::Changes(records)) => {
                let limit = settings(&self.deployment.current().function).state_limit;
                let apply = move |journal: &mut Journal| {
                    let changes = state::parse(&records)?;
                    let state = checkpoint.with(&changes, limit)?;
                    journal
                        .checkpoint(&changes, calls)
                        .map(|()| Some(Arc::new(state)))
                };
                self.with_journal(apply).await
            }
            _ => unreachable!("a sandbox says only what it was asked for"),
        };
        let is_stored = stored.is_ok();
        self.group.stored(stored, Instant::now());
        if !is_stored {
            return;
        }
        if let Said::Changes(records) = &said {
            self.failed_comparisons = 0;
            let (took, bytes) = (self.current.1.elapsed(), self.group.checkpoint().size());
            let details = json!({"calls": calls, "changed_bytes": records.len(), "bytes": bytes, "duration_ms": millis(took)});
            self.deployment.log(Level::Info, "checkpoint", details);
        }
        match (self.current.0.take(), said) {
            (Some(work), _) if is_partial => self.queue.push_front(work),
            (Some(Work::Call(call)), Said::Answer { is_error, payload }) => {
                self.answer(call, is_error, payload)
            }
            (Some(Work::State(StateRequest::Export(reply))), _) => {
                drop(reply.send(Ok(self.group.checkpoint().clone())))
            }
            (Some(Work::Update(revision, verdict)), _) => self.take_over(revision, verdict),
            _ => {}
        }
    }

    /// It has no output in its tail, since that is one replica's word.
    fn answer(&self, call: Call, is_error: bool, mut payload: bytes::Bytes) {
        if let Some(stream) = call.stream.as_ref().filter(|_| !is_error) {
            let _ = stream.try_send(self.deployment.counted(std::mem::take(&mut payload)));
        }
        let (id, took) = (&call.request.id, self.current.1.elapsed());
        let tail = format!("START RequestId: {id} Version: $LATEST\nEND RequestId: {id}\n").into();
        let outcome = if is_error {
            Outcome::Error
        } else {
            Outcome::Success
        };
        self.deployment.finish(
            call,
            Answer {
                outcome,
                payload,
                tail,
            },
            json!({"duration_ms": millis(took)}),
        );
    }

    fn fail(&mut self, operation: &Operation, failure: Failure) {
        let fault =
            super::reporting::failed(&self.deployment, operation, failure, self.group.quorum());
        let work = self.current.0.take();
        if matches!(operation, Operation::Call(_)) {
            return work
                .into_iter()
                .for_each(|it| self.refuse(it, fault.clone()));
        }
        // Fresh replicas may agree where these did not, so the first failure costs nobody an answer.
        work.into_iter().for_each(|it| self.queue.push_front(it));
        self.failed_comparisons += 1;
        if self.failed_comparisons > 1 {
            let epoch = settings(&self.deployment.current().function).epoch;
            self.stuck = Some((fault, Instant::now() + epoch.min(Duration::from_secs(10))));
        }
    }

    fn refuse(&self, work: Work, fault: Fault) {
        match work {
            Work::Call(call) => {
                let answer = fault.answer(&call.request.id, Vec::new());
                self.deployment.finish(call, answer, json!({}));
            }
            Work::State(
                StateRequest::Export(reply)
                | StateRequest::Checkpoint(reply)
                | StateRequest::Import(_, reply),
            ) => drop(reply.send(Err(fault))),
            Work::Update(..) => {}
        }
    }
}
