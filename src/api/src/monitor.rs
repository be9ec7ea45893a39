//! One microVM's life: which requests it takes in which phase.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Confine, Console, Exit, Metrics, wait};
use jumpjack_mmds::{Service, Store};
use jumpjack_rando::Mode;
use jumpjack_telemetry::logger::Logger;
use jumpjack_telemetry::trace::Trace;
use rustix::event::PollFlags;
use serde_json::Value;

use crate::metrics::{Labels, Reporter, latency_of};
use crate::request::{Call, Command, Fault, MetadataRequest, Preparation, Query, Request};
use crate::running::Running;
use crate::setup::Setup;
use crate::text_file::{MAX_SIZE_KIB, read_json};
use crate::view::View;
use crate::{ConfigFile, Server, StartTimes};

/// What the command line decides.
#[non_exhaustive]
pub struct MonitorOptions {
    /// Whether the guest can have its boot time logged.
    pub boot_timer: bool,
    /// Whether a guest that boots has its devices on PCI.
    pub pci: bool,
    /// Whether requests can come after the boot. Without, the monitor keeps no right to plug devices in.
    pub has_api: bool,
    /// No guest is started or loaded with less.
    pub least_randomization: Mode,
    /// Where the timestamps of the boot go.
    pub trace: Trace,
    /// The most metadata, in bytes of compact JSON.
    pub mmds_size_limit: usize,
    /// For the metrics.
    pub start_times: StartTimes,
    /// Adds what the program itself counts to each report.
    pub own_metrics: fn(&mut Metrics),
    /// Called once a guest has started that reads the console's input.
    pub on_console_in_use: fn(),
    /// See [`MachineConfig::confine`](jumpjack_machine::MachineConfig::confine).
    pub confine: Option<Confine>,
    /// See [`MachineConfig::on_stuck`](jumpjack_machine::MachineConfig::on_stuck).
    pub on_stuck: fn(Error),
    /// Called after each request, any of which may have left a secret on the stack.
    pub after_request: fn(),
    /// Lets the program put a request's error down to a restriction of its own.
    pub explain: fn(Error) -> Error,
}

impl Default for MonitorOptions {
    fn default() -> Self {
        Self {
            boot_timer: false,
            pci: false,
            has_api: false,
            least_randomization: Mode::None,
            trace: Trace::default(),
            mmds_size_limit: Server::DEFAULT_PAYLOAD_LIMIT,
            start_times: StartTimes::default(),
            own_metrics: |_| {},
            on_console_in_use: || {},
            confine: None,
            on_stuck: drop,
            after_request: || {},
            explain: |error| error,
        }
    }
}

enum Phase {
    Setup(Box<Setup>),
    Running(Box<Running>),
}

/// A microVM behind Firecracker's interface.
pub struct Monitor {
    phase: Phase,
    logger: &'static Logger,
    reporter: Reporter,
    options: MonitorOptions,
    store: Arc<Mutex<Store>>,
    standard_console: Console,
    console: Console,
}

impl Monitor {
    /// A microVM that has no settings yet.
    pub fn new(logger: &'static Logger, console: Console, options: MonitorOptions) -> Self {
        let mut reporter = Reporter::default();
        reporter.note_start(options.start_times);
        Self {
            phase: Phase::Setup(Box::new(Setup::new(&options))),
            logger,
            reporter,
            store: Arc::new(Mutex::new(Store::new(options.mmds_size_limit))),
            options,
            standard_console: console.clone(),
            console,
        }
    }

    /// Sends the metrics to a file or a FIFO.
    pub fn open_metrics(&mut self, path: &Path) -> Result<()> {
        self.reporter.open(path, Labels::default())
    }

    /// Fills the metadata store from a JSON file.
    pub fn load_metadata(&mut self, path: &Path) -> Result<()> {
        // Room for indentation, and for UTF-16.
        let limit_kib = MAX_SIZE_KIB.max(self.options.mmds_size_limit as u64 / 128);
        let request = MetadataRequest::Put(read_json("metadata file", path, limit_kib)?);
        let stored = self
            .view()
            .answer(Query::Metadata(request))
            .map(drop)
            .map_err(Fault::into_error);
        stored.context(|| format!("cannot use the metadata file \"{}\"", path.display()))
    }

    /// Sets the microVM up as `file` says. Every file that it names is then open.
    pub fn configure(&mut self, file: ConfigFile) -> Result<()> {
        file.apply(|step| self.prepare(step))
    }

    /// Boots the microVM that has been set up.
    pub fn boot(&mut self) -> Result<()> {
        self.prepare(Preparation::Start)
    }

    /// Before the boot: the socket of its vsock device, and those of its drives' NBD servers.
    pub fn sockets(&self) -> (Option<&Path>, Vec<&Path>) {
        match &self.phase {
            Phase::Setup(setup) => setup.sockets(),
            Phase::Running(_) => Default::default(),
        }
    }

    fn prepare(&mut self, step: Preparation) -> Result<()> {
        let answer = self.handle(Request::BeforeBoot(step), "a config file");
        answer.map(drop).map_err(Fault::into_error)
    }

    /// Serves until the guest ends, or until `interruption` is readable, which gives `None`.
    pub fn run(
        &mut self,
        server: Option<&Server>,
        interruption: BorrowedFd,
    ) -> Result<Option<Exit>> {
        loop {
            if let Phase::Running(running) = &mut self.phase
                && let Some(exit) = running.machine.exit()
            {
                running.machine.stop();
                return exit.map(Some);
            }
            let machine = self.running().map(|running| &running.machine);
            let sources = [
                Some(interruption),
                server.map(AsFd::as_fd),
                machine.map(AsFd::as_fd),
            ];
            let sources = sources.map(|source| (source.unwrap_or(interruption), PollFlags::IN));
            let timeout = self
                .reporter
                .due()
                .map(|due| due.saturating_duration_since(Instant::now()));
            match (wait(sources, timeout)?, server) {
                ([true, ..], _) => return Ok(None),
                ([_, true, _], Some(server)) => {
                    server.answer(self.view(), |call| self.take_call(call))?;
                    self.reporter.add_counts(server.take_counts());
                }
                _ => {}
            }
            if self.reporter.due().is_some_and(|due| due <= Instant::now()) {
                self.write_metrics();
            }
        }
    }

    /// Writes a line of metrics, if they have a file.
    pub fn write_metrics(&mut self) {
        let gather = |metrics: &mut Metrics| {
            metrics.add("mmds", Service::no_counts());
            (self.options.own_metrics)(metrics);
            if let Phase::Running(running) = &mut self.phase {
                running.report(metrics);
            }
        };
        self.reporter.report(|| self.logger.take_missed(), gather);
    }

    fn running(&self) -> Option<&Running> {
        match &self.phase {
            Phase::Setup(_) => None,
            Phase::Running(running) => Some(running),
        }
    }

    fn take_call(&mut self, call: Call) -> Result<Option<Value>, Fault> {
        let (started, latency) = (
            Instant::now(),
            call.request.as_ref().ok().and_then(latency_of),
        );
        // Counted first, so that a request for the metrics is in them.
        call.counted_as
            .inspect(|&counter| self.reporter.count(counter, false));
        self.reporter
            .deprecated_calls
            .add(call.is_deprecated.into());
        log::debug!("{}", call.name);
        let is_setting = matches!(call.request, Ok(Request::BeforeBoot(Preparation::Set(_))));
        let answer = call
            .request
            .map_err(Fault::from)
            .and_then(|request| self.handle(request, &call.name));
        // Not for a config file, after which Landlock needs the process to have one thread.
        if let Phase::Setup(setup) = &mut self.phase
            && is_setting
        {
            setup.work_ahead();
            (self.options.after_request)();
        }
        match (&answer, call.counted_as, latency) {
            (Err(_), Some(counter), _) => self.reporter.count(counter, true),
            (Ok(_), _, Some(name)) => self.reporter.time(name, [call.received, started]),
            _ => {}
        }
        if let Err(Fault::Refused(error) | Fault::TooLarge(error)) = &answer {
            log::warn!("{} is refused: {error}", call.name);
        }
        answer
    }

    fn handle(&mut self, request: Request, name: &str) -> Result<Option<Value>, Fault> {
        let answer = self.dispatch(request, name);
        (self.options.after_request)();
        answer.map_err(|fault| fault.map(self.options.explain))
    }

    /// Its frame is its own, so that `after_request` can wipe it.
    #[inline(never)]
    fn dispatch(&mut self, request: Request, name: &str) -> Result<Option<Value>, Fault> {
        match (request, &mut self.phase) {
            (Request::Anytime(query), _) => return self.view().answer(query),
            (Request::AfterBoot(command), Phase::Running(running)) => {
                // What an unplugged device has counted waits for a report, which needs a file.
                let is_unheard =
                    matches!(command, Command::Unplug(..)) && self.reporter.due().is_none();
                let answer = running.obey(command);
                if is_unheard {
                    running.report(&mut Metrics::default());
                }
                return Ok(answer?);
            }
            (Request::FlushMetrics, Phase::Running(_)) => self.write_metrics(),
            (Request::AfterBoot(_) | Request::FlushMetrics, Phase::Setup(_)) => {
                let error = Error::new(format!(
                    "this {name} is not supported before starting the microVM"
                ));
                return Err(error.help("start it, or load a snapshot, first").into());
            }
            (Request::BeforeBoot(Preparation::Set(setting)), Phase::Running(running))
                if setting.is_pluggable() && running.machine.can_hot_plug() =>
            {
                running.plug(*setting)?
            }
            (Request::BeforeBoot(_), Phase::Running(_)) => {
                let error = Error::new(format!(
                    "this {name} is not supported after starting the microVM"
                ));
                return Err(error
                    .help(
                        "send it before the start; only drives, pmem and interfaces can come later, under --enable-pci",
                    )
                    .into());
            }
            (Request::BeforeBoot(Preparation::Logger(body)), Phase::Setup(_)) => {
                self.logger.configure(body.check()?)?
            }
            (Request::BeforeBoot(Preparation::Metrics(body)), Phase::Setup(_)) => {
                body.open(&mut self.reporter, self.logger.id())?
            }
            (Request::BeforeBoot(Preparation::Serial(body)), Phase::Setup(_)) => {
                self.console = body.open(&self.standard_console)?
            }
            (Request::BeforeBoot(Preparation::Set(setting)), Phase::Setup(setup)) => {
                setup.apply(*setting)?
            }
            (Request::BeforeBoot(Preparation::Start), Phase::Setup(setup)) => {
                let running = setup.boot(self.console.clone(), &self.store)?;
                self.enter(running);
            }
            (Request::BeforeBoot(Preparation::LoadSnapshot(body)), Phase::Setup(setup)) => {
                let memory = body.memory()?;
                setup.check_unconfigured()?;
                let running = setup.restore(&body, &memory, self.console.clone(), &self.store);
                self.enter(
                    running
                        .context(|| "cannot load the snapshot")
                        .map_err(Fault::Fatal)?,
                );
            }
        }
        Ok(None)
    }

    fn enter(&mut self, running: Running) {
        self.phase = Phase::Running(Box::new(running));
        if self.console.input.is_some() {
            (self.options.on_console_in_use)();
        }
        self.write_metrics();
    }

    fn view(&self) -> View {
        let (state, description) = match &self.phase {
            Phase::Setup(setup) => ("Not started", &setup.description),
            Phase::Running(it) if it.machine.is_paused() => ("Paused", &it.description),
            Phase::Running(it) => ("Running", &it.description),
        };
        View {
            id: self.logger.id(),
            state,
            description: description.clone(),
            store: self
                .running()
                .is_none_or(Running::has_mmds)
                .then(|| self.store.clone()),
        }
    }
}
