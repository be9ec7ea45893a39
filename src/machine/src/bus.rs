//! The buses that lead a vCPU's port and memory accesses to a device.

use std::ops::Range;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use jumpjack_error::{Error, Result};

/// The registers of a device. An offset counts from the start of the range that was accessed.
pub(crate) trait BusDevice: Send + Sync {
    /// `data` comes in zeroed.
    fn read(&self, offset: u64, data: &mut [u8]);

    fn write(&self, offset: u64, data: &[u8]);
}

#[derive(Default)]
pub(crate) struct Buses {
    pub ports: Bus,
    pub mmio: Bus,
}

/// Ranges of addresses that do not overlap.
#[derive(Default)]
pub(crate) struct Bus {
    entries: RwLock<Vec<Entry>>,
    /// Gets the accesses that no range has, with their whole addresses.
    subtractive: OnceLock<Arc<dyn BusDevice>>,
}

struct Entry {
    /// Names the device. One device may have several ranges.
    id: String,
    range: Range<u64>,
    device: Arc<dyn BusDevice>,
}

impl Bus {
    pub fn insert(&self, id: &str, range: Range<u64>, device: Arc<dyn BusDevice>) -> Result<()> {
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let place = entries.partition_point(|entry| entry.range.end <= range.start);
        if let Some(other) = entries.get(place).filter(|it| it.range.start < range.end) {
            let other = &other.id;
            return Err(Error::new(format!(
                "{id} and {other} have the same address"
            )));
        }
        let id = id.into();
        entries.insert(place, Entry { id, range, device });
        Ok(())
    }

    pub fn set_subtractive(&self, device: Arc<dyn BusDevice>) {
        self.subtractive.get_or_init(|| device);
    }

    /// An address that no device has reads as 0.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some((device, offset)) = self.find(address) {
            device.read(offset, data);
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.find(address) {
            device.write(offset, data);
        }
    }

    /// The lock is not held during the access, which may wait.
    fn find(&self, address: u64) -> Option<(Arc<dyn BusDevice>, u64)> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        match entries.get(entries.partition_point(|it| it.range.end <= address)) {
            Some(it) if it.range.start <= address => {
                Some((it.device.clone(), address - it.range.start))
            }
            _ => Some((self.subtractive.get()?.clone(), address)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads as its number plus the offset.
    struct Numbered(u8);

    impl BusDevice for Numbered {
        fn read(&self, offset: u64, data: &mut [u8]) {
            data[0] = self.0 + u8::try_from(offset).unwrap();
        }

        fn write(&self, _: u64, _: &[u8]) {}
    }

    fn dump(bus: &Bus) -> [u8; 8] {
        let mut bytes = [0xff; 8];
        (bytes.chunks_mut(1).zip(0..)).for_each(|(byte, address)| bus.read(address, byte));
        bytes
    }

    #[test]
    fn each_range_has_one_device_and_the_subtractive_one_has_the_rest() {
        let bus = Bus::default();
        let insert = |id, range, number| bus.insert(id, range, Arc::new(Numbered(number)));
        for (id, range, number) in [("b", 5..7, 20), ("a", 1..3, 10), ("b", 3..4, 30)] {
            insert(id, range, number).unwrap();
        }
        assert_eq!(dump(&bus), [0, 10, 11, 30, 0, 20, 21, 0]);
        for range in [0..2, 4..6, 6..9, 0..9] {
            assert!(insert("c", range, 40).is_err());
        }
        bus.set_subtractive(Arc::new(Numbered(40)));
        assert_eq!(dump(&bus), [40, 10, 11, 30, 44, 20, 21, 47]);
    }
}
