//! What a disk promises across crashes: each sector holds what the last flush covered, or a later write.

const SECTOR: usize = 512;

pub struct Contract {
    /// For each sector, the numbers of the writes that it may hold, the oldest first. 0 is for zeros.
    allowed: Vec<Vec<u64>>,
    /// The sectors that may hold more than one.
    unsure: Vec<usize>,
    writes: u64,
    random: fastrand::Rng,
}

fn contents(sector: usize, write: u64) -> Vec<u8> {
    [write, write * sector as u64]
        .map(u64::to_le_bytes)
        .concat()
        .repeat(SECTOR / 16)
}

impl Contract {
    pub fn new(size: usize, seed: u64) -> Self {
        let (allowed, random) = (vec![vec![0]; size / SECTOR], fastrand::Rng::with_seed(seed));
        Self {
            allowed,
            unsure: Vec::new(),
            writes: 0,
            random,
        }
    }

    /// The offset and the bytes of a write that is about to be sent. Half of them hit the same few blocks.
    pub fn write(&mut self) -> (u64, Vec<u8>) {
        let Self {
            random, allowed, ..
        } = self;
        let (room, count) = (
            if random.bool() { 80 } else { allowed.len() },
            random.usize(1..40),
        );
        let first = random.usize(..=room - count);
        self.writes += 1;
        (first..first + count).for_each(|it| allowed[it].push(self.writes));
        self.unsure.extend(first..first + count);
        let bytes = (first..first + count).flat_map(|it| contents(it, self.writes));
        ((first * SECTOR) as u64, bytes.collect())
    }

    /// Every write so far has been answered, and so has a flush after them.
    pub fn flushed(&mut self) {
        for sector in self.unsure.drain(..) {
            self.allowed[sector] = vec![*self.allowed[sector].last().unwrap()];
        }
    }

    /// What a new primary has shown once must also stay.
    #[track_caller]
    pub fn check(&mut self, disk: &[u8]) {
        assert_eq!(disk.len(), self.allowed.len() * SECTOR);
        for (sector, (bytes, allowed)) in disk.chunks(SECTOR).zip(&mut self.allowed).enumerate() {
            let write = u64::from_le_bytes(*bytes.first_chunk().unwrap());
            assert!(
                bytes == contents(sector, write),
                "sector {sector} is invented"
            );
            assert!(
                allowed.contains(&write),
                "sector {sector} has write {write}, not one of {allowed:?}"
            );
            *allowed = vec![write];
        }
        self.unsure.clear();
    }
}
