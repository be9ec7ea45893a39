//! Answering the requests that need nothing of the machine itself.

use std::sync::{Arc, Mutex};

use jumpjack_base::lock;
use jumpjack_error::Error;
use jumpjack_mmds::{Store, StoreError};
use serde_json::{Value, json};

use crate::INTERFACE_VERSION;
use crate::description::Description;
use crate::request::{Fault, MetadataRequest, Query};

/// A copy of what the main thread knows. While that is busy, the API's thread answers from it.
pub(crate) struct View {
    pub id: &'static str,
    pub state: &'static str,
    pub description: Description,
    /// Nothing, for a guest that has booted without the metadata service.
    pub store: Option<Arc<Mutex<Store>>>,
}

impl View {
    pub fn answer(&mut self, query: Query) -> Result<Option<Value>, Fault> {
        Ok(Some(match query {
            Query::Instance => {
                json!({"id": self.id, "state": self.state, "vmm_version": INTERFACE_VERSION, "app_name": "Firecracker"})
            }
            Query::Version => {
                json!({"firecracker_version": INTERFACE_VERSION, "jumpjack_version": env!("CARGO_PKG_VERSION")})
            }
            Query::WholeConfig => self.description.as_config_file(),
            Query::MachineConfig => json!(self.description.machine_config),
            Query::Balloon => json!(self.description.balloon()?),
            Query::Metadata(request) => return self.metadata(request),
        }))
    }

    fn metadata(&self, request: MetadataRequest) -> Result<Option<Value>, Fault> {
        let store = self.store.as_ref().ok_or_else(|| {
            Error::new("no interface of the guest reaches the metadata service")
                .help("send PUT /mmds/config before the boot")
        })?;
        let mut store = lock(store);
        let stored = match request {
            MetadataRequest::Get => return Ok(Some(store.get())),
            MetadataRequest::Put(value) => store.put(value),
            MetadataRequest::Patch(value) => store.patch(value),
        };
        stored.map(|()| None).map_err(|error| match error {
            StoreError::TooLarge { .. } => {
                Fault::TooLarge(Error::new(error).help("store less, or raise --mmds-size-limit"))
            }
            StoreError::Empty => Error::new(error).help("send PUT /mmds first").into(),
        })
    }
}
