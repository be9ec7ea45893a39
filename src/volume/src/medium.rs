//! A file that is written in place. Tests cut its power.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub struct Medium(pub File);

impl Medium {
    /// What cannot be read is zeros, which fail their check as any other damage does.
    pub fn read(&self, bytes: &mut [u8], offset: u64) {
        if self.0.read_exact_at(bytes, offset).is_err() {
            // The pages beside a bad sector may be whole.
            for (page, at) in bytes.chunks_mut(4096).zip((offset..).step_by(4096)) {
                if self.0.read_exact_at(page, at).is_err() {
                    page.fill(0);
                }
            }
        }
    }

    /// A failure comes with the number of bytes that were written before it.
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<(), (usize, io::Error)> {
        let mut done = 0;
        while done < bytes.len() {
            let (rest, at) = (&bytes[done..], offset + done as u64);
            #[cfg(test)]
            let written = crate::tests::power::write(&self.0, rest, at);
            #[cfg(not(test))]
            let written = self.0.write_at(rest, at);
            match written {
                Ok(0) => return Err((done, io::ErrorKind::WriteZero.into())),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err((done, error)),
            }
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        #[cfg(test)]
        return crate::tests::power::sync(&self.0);
        #[cfg(not(test))]
        self.0.sync_data()
    }
}
