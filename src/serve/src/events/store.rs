//! The thread that has the database. Whatever is asked of it at one time shares one sync.

use std::fs::File;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::database::{self, FILE, failed};

type Work = Box<dyn FnOnce(&Connection) -> rusqlite::Result<()> + Send>;
type Job = (Work, oneshot::Sender<Result<Durability>>);
/// An error, if what was committed is in a file that has been removed.
type Durability = Result<()>;

/// How often an idle store looks whether its file is still there.
const WATCH: Duration = Duration::from_secs(1);

/// The default is none at all, for a server that has no place for one.
#[derive(Clone, Default)]
pub struct Store(Option<mpsc::Sender<Job>>);

struct Writer {
    folder: PathBuf,
    database: Connection,
    /// Of a folder that had to be made again.
    _lock: Option<File>,
}

impl Store {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let database =
            database::open(&folder).context(|| format!("cannot open the events in {folder:?}"))?;
        let mut writer = Writer {
            folder,
            database,
            _lock: None,
        };
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            loop {
                let first = match queue.recv_timeout(WATCH) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    first => first.ok(),
                };
                let (batch, waiting): (Vec<_>, Vec<_>) =
                    first.into_iter().chain(queue.try_iter()).unzip();
                let result = writer.commit(batch).map(|()| writer.rebuild_if_lost());
                (waiting.into_iter()).for_each(|it| drop(it.send(result.clone())));
            }
        });
        Ok(Self(Some(jobs)))
    }

    pub fn exists(&self) -> bool {
        self.0.is_some()
    }

    /// Returns once what `work` has done is on the disk, where the next server will find it.
    pub async fn keep<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (value, durability) = self.run(work).await?;
        durability.map(|()| value)
    }

    /// As [`Store::keep`], for work that is worth doing even if the file is lost for good.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(work).await.map(|(value, _)| value)
    }

    /// As [`Store::with`], but without a store it gives the default.
    pub(super) async fn if_any<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        match self.exists() {
            true => self.with(work).await,
            false => Ok(T::default()),
        }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<(T, Durability)> {
        let ((give, value), (done, outcome)) = (oneshot::channel(), oneshot::channel());
        let work = move |database: &Connection| work(database).map(|it| drop(give.send(it)));
        let jobs = self.0.as_ref().ok_or_else(|| {
            Error::new("the server has no folder for events").help("see its warning at the start")
        })?;
        jobs.send((Box::new(work), done)).map_err(Error::new)?;
        let durability = outcome.await.map_err(Error::new)??;
        Ok((value.await.map_err(Error::new)?, durability))
    }
}

impl Writer {
    fn commit(&mut self, batch: Vec<Work>) -> Result<()> {
        let transaction = self.database.transaction().map_err(failed)?;
        (batch.into_iter().try_for_each(|work| work(&transaction)))
            .and_then(|()| transaction.commit())
            .map_err(failed)
    }

    fn rebuild_if_lost(&mut self) -> Durability {
        match self.folder.join(FILE).exists() {
            true => Ok(()),
            false => (self.rebuild()).context(|| "the file is gone, and cannot be made again"),
        }
    }

    /// The open file still has everything.
    fn rebuild(&mut self) -> Result<()> {
        let path = self.folder.join(FILE);
        // The log of the lost file must not be taken for that of the new one.
        let _ = std::fs::remove_file(self.folder.join(format!("{FILE}-wal")));
        let lock = database::make(&self.folder)?;
        let name = path.as_os_str().as_encoded_bytes();
        let copied = (self.database.execute("VACUUM INTO CAST(? AS TEXT)", [name])).map_err(failed);
        let reopened = copied.and_then(|_| database::open(&self.folder));
        self.database = reopened.inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        self._lock = Some(lock);
        Ok(())
    }
}
