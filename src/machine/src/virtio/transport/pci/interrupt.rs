//! An MSI-X vector for each queue and one for configuration changes, as the driver assigns them.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::lock;
use crate::pci::Upstream;
use crate::pci::msix::Msix;
use crate::virtio::core::Interrupt;

pub(super) const NO_VECTOR: u16 = 0xffff;
// Of the ISR status.
const QUEUE: u8 = 1;
const CONFIG: u8 = 2;

/// It has a lock of its own, so that masking a vector never waits for the device.
pub(super) struct PciInterrupt(Mutex<State>);

pub(super) struct State {
    pub msix: Msix,
    /// That of configuration changes, and then each queue's.
    pub vectors: Vec<u16>,
    /// There is no INTx line, but a driver can poll this.
    pub status: u8,
}

impl PciInterrupt {
    pub fn new(queues: usize, upstream: Arc<dyn Upstream>) -> Self {
        Self(Mutex::new(State {
            msix: Msix::new(1 + queues, upstream),
            vectors: vec![NO_VECTOR; 1 + queues],
            status: 0,
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }
}

impl State {
    /// A vector that the table lacks reads back as none, which is how the driver learns of that.
    pub fn assign(&mut self, source: usize, vector: u16) {
        if let Some(place) = self.vectors.get_mut(source) {
            *place = if self.msix.has(vector) {
                vector
            } else {
                NO_VECTOR
            };
        }
    }
}

impl Interrupt for PciInterrupt {
    fn signal_queues(&self, queues: u32) {
        let State {
            msix,
            vectors,
            status,
        } = &mut *self.lock();
        if !msix.is_enabled() {
            *status |= QUEUE;
        }
        for (queue, &vector) in vectors[1..].iter().enumerate() {
            if queues >> queue & 1 != 0 {
                msix.raise(vector);
            }
        }
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn signal_config(&self) {
        let State {
            msix,
            vectors,
            status,
        } = &mut *self.lock();
        *status |= CONFIG;
        msix.raise(vectors[0]);
    }

    fn reset(&self) {
        let mut state = self.lock();
        state.vectors.fill(NO_VECTOR);
        state.msix.clear_pending();
        state.status = 0;
    }
}
