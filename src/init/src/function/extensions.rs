//! A function's extensions, and the state that each is in.

use super::MAX_EXTENSIONS;
use super::reply::Reply;

/// The events that an extension has registered for.
#[derive(Clone, Copy, Default)]
pub struct Events {
    pub invoke: bool,
    pub shutdown: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Launched,
    Registered,
    Waiting,
    Busy,
    /// It has reported an error, or its process has ended.
    Gone,
}

pub struct Extension {
    pub name: String,
    pub events: Events,
    /// From when it registers.
    id: Option<String>,
    state: State,
    /// The event that it has yet to fetch. There is no next call until it has.
    event: Option<String>,
}

fn out_of_turn(message: &str) -> Reply {
    Reply::forbidden("Extension.InvalidExtensionState", message)
}

impl Extension {
    fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            events: Events::default(),
            id: None,
            state: State::Launched,
            event: None,
        }
    }

    fn is_idle(&self) -> bool {
        self.state == State::Waiting && self.event.is_none()
    }

    pub fn ask(&mut self) -> Result<(), Reply> {
        if !matches!(self.state, State::Registered | State::Busy) {
            return Err(out_of_turn("The extension waits already, or has failed"));
        }
        self.state = State::Waiting;
        Ok(())
    }

    pub fn take_event(&mut self) -> Option<String> {
        let event = self.event.take_if(|_| self.state == State::Waiting)?;
        self.state = State::Busy;
        Some(event)
    }

    pub fn report_error(&mut self, is_of_init: bool) -> Result<(), Reply> {
        if is_of_init && matches!(self.state, State::Waiting | State::Busy) {
            return Err(out_of_turn("The extension has started"));
        }
        self.state = State::Gone;
        Ok(())
    }
}

/// At most [`MAX_EXTENSIONS`]. None is ever removed, so an index stays valid.
#[derive(Default)]
pub struct Extensions(pub Vec<Extension>);

impl Extensions {
    /// Adds an external extension, whose process is about to start.
    pub fn expect(&mut self, name: &str) {
        self.0.push(Extension::new(name));
    }

    /// A name that no file has is that of an internal extension, which lives in the runtime's process.
    pub fn register(
        &mut self,
        name: &str,
        events: Events,
        id: &str,
        takes_internal: bool,
    ) -> Result<(), Reply> {
        let index = self.0.iter().position(|it| it.name == name);
        if index.is_none() {
            self.admit_internal(events, takes_internal)?;
            self.0.push(Extension::new(name));
        }
        let index = index.unwrap_or(self.0.len() - 1);
        let extension = &mut self.0[index];
        if extension.state != State::Launched {
            return Err(out_of_turn("An extension of this name has registered"));
        }
        (extension.id, extension.events) = (Some(id.into()), events);
        extension.state = State::Registered;
        Ok(())
    }

    fn admit_internal(&self, events: Events, is_open: bool) -> Result<(), Reply> {
        let (kind, message) = if events.shutdown {
            let message = "SHUTDOWN is only for an extension that has its file's name";
            ("Extension.InvalidEventType", message)
        } else if !is_open {
            ("Extension.RegistrationClosed", "The runtime has started")
        } else if self.0.len() >= MAX_EXTENSIONS {
            let message = "The function has as many extensions as it may";
            ("Extension.TooManyExtensions", message)
        } else {
            return Ok(());
        };
        Err(Reply::forbidden(kind, message))
    }

    pub fn find(&self, id: &str) -> Result<usize, Reply> {
        let index = self.0.iter().position(|it| it.id.as_deref() == Some(id));
        let message = "No extension has this identifier";
        index.ok_or_else(|| Reply::forbidden("Extension.UnknownExtensionIdentifier", message))
    }

    pub fn on_exit(&mut self, name: &str) {
        let named = self.0.iter_mut().filter(|it| it.name == name);
        named.for_each(|it| it.state = State::Gone);
    }

    /// `event` is only made if there is an extension that wants it.
    pub fn announce(&mut self, is_wanted: fn(Events) -> bool, event: impl Fn() -> String) {
        let wanting = self.0.iter_mut().filter(|it| is_wanted(it.events));
        wanting.for_each(|it| it.event = Some(event()));
    }

    pub fn unregistered(&self) -> impl Iterator<Item = &str> {
        let unregistered = self.0.iter().filter(|it| it.id.is_none());
        unregistered.map(|it| &*it.name)
    }

    pub fn registered(&self) -> usize {
        self.0.len() - self.unregistered().count()
    }

    pub fn are_idle(&self) -> bool {
        self.0.iter().all(Extension::is_idle)
    }

    /// Whether all that were told of the shutdown have ended, or ask for more.
    pub fn have_shut_down(&self) -> bool {
        (self.0.iter()).all(|it| !it.events.shutdown || it.state == State::Gone || it.is_idle())
    }
}
