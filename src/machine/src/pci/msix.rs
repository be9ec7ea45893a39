//! MSI-X: a table of messages, each of which can be masked and then stays pending.

use std::sync::Arc;

use super::Upstream;
use super::config_space::ConfigSpace;
use crate::snapshot::schema::pci as schema;

const CAPABILITY: u8 = 0x11;
// Of the capability's first dword, whose upper half is Message Control.
const ENABLE: u32 = 1 << 31;
const FUNCTION_MASK: u32 = 1 << 30;
/// An entry has the two halves of an address, the data and then this.
const VECTOR_CONTROL: usize = 3;
const MASKED: u32 = 1;

pub(crate) struct Msix {
    /// At most 32.
    table: Vec<[u32; 4]>,
    pending: u32,
    control: u32,
    upstream: Arc<dyn Upstream>,
}

impl Msix {
    pub fn new(vectors: usize, upstream: Arc<dyn Upstream>) -> Self {
        Self {
            table: vec![[0, 0, 0, MASKED]; vectors],
            pending: 0,
            control: 0,
            upstream,
        }
    }

    /// The two offsets are in BAR 0. Returns that of the capability.
    pub fn describe(&self, space: &mut ConfigSpace, table: u32, pending: u32) -> usize {
        let last = u16::try_from(self.table.len() - 1).expect("there are few");
        let body = [
            &last.to_le_bytes()[..],
            &table.to_le_bytes(),
            &pending.to_le_bytes(),
        ];
        let offset = space.add_capability(CAPABILITY, &body.concat());
        space.allow(offset, &(ENABLE | FUNCTION_MASK).to_le_bytes());
        offset
    }

    pub fn has(&self, vector: u16) -> bool {
        usize::from(vector) < self.table.len()
    }

    pub fn is_enabled(&self) -> bool {
        self.control & ENABLE != 0
    }

    /// Takes the capability's first dword.
    pub fn set_control(&mut self, control: u32) {
        self.control = control;
        self.deliver();
    }

    pub fn raise(&mut self, vector: u16) {
        if self.has(vector) && self.is_enabled() {
            self.pending |= 1 << vector;
            self.deliver();
        }
    }

    pub fn pending(&self) -> u32 {
        self.pending
    }

    pub fn clear_pending(&mut self) {
        self.pending = 0;
    }

    /// `index` counts dwords.
    pub fn read(&self, index: usize) -> u32 {
        self.table.as_flattened().get(index).copied().unwrap_or(0)
    }

    pub fn write(&mut self, index: usize, value: u32) {
        if let Some(dword) = self.table.as_flattened_mut().get_mut(index) {
            *dword = value
                & if index % 4 == VECTOR_CONTROL {
                    MASKED
                } else {
                    !0
                };
            self.deliver();
        }
    }

    fn deliver(&mut self) {
        if self.control & (ENABLE | FUNCTION_MASK) != ENABLE {
            return;
        }
        for (vector, &[low, high, data, control]) in self.table.iter().enumerate() {
            if self.pending >> vector & 1 != 0 && control & MASKED == 0 {
                self.pending &= !(1 << vector);
                (self.upstream).send_message(u64::from(high) << 32 | u64::from(low), data);
            }
        }
    }

    pub fn save(&self) -> schema::Msix {
        schema::Msix {
            table: self.table.clone(),
            pending: self.pending,
        }
    }

    pub fn restore(&mut self, saved: &schema::Msix) -> Option<()> {
        (saved.table.len() == self.table.len()).then_some(())?;
        (self.table, self.pending) = (saved.table.clone(), saved.pending);
        Some(())
    }
}
