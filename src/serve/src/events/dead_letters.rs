//! Events that have failed at every attempt. They stay until someone deletes them.

use jumpjack_error::Result;
use rusqlite::OptionalExtension;
use serde_json::{Value, json};

use super::{Events, database};

const MAX_PAGE: usize = 100;
const MAX_PAGE_BYTES: usize = 2 << 20;

type Row = (String, i64, u32, String, Vec<u8>);

impl Events {
    /// The oldest first. `after` is the `next` of the page before.
    pub async fn dead_letters(&self, after: (i64, String)) -> Result<Value> {
        let function = self.pool.deployment.name.clone();
        let read = self.store.with(move |database| {
            let mut query = database.prepare_cached(
                "SELECT request, accepted, attempts, error, event FROM events
                 WHERE function = ? AND due IS NULL AND (accepted, request) > (?, ?)
                 ORDER BY accepted, request",
            )?;
            let mut rows = query.query((function, after.0, after.1))?;
            let (mut letters, mut bytes, mut last) = (Vec::new(), 0, None);
            while let Some(row) = rows.next()? {
                if letters.len() == MAX_PAGE || bytes > MAX_PAGE_BYTES {
                    return Ok((letters, last));
                }
                let (request, accepted, attempts, error, event): Row = row.try_into()?;
                (bytes, last) = (bytes + event.len(), Some(format!("{accepted}.{request}")));
                letters.push(json!({
                    "request": request,
                    "time": humantime::format_rfc3339_micros(database::time(accepted)).to_string(),
                    "attempts": attempts,
                    "error": error,
                    "event": String::from_utf8_lossy(&event),
                }));
            }
            Ok((letters, None))
        });
        let (letters, next) = read.await?;
        let count = self.pool.deployment.metrics.dead_letters.get();
        Ok(json!({"count": count, "dead_letters": letters, "next": next}))
    }

    /// Says whether there was one.
    pub async fn delete_dead_letter(&self, request: String) -> Result<bool> {
        let function = self.pool.deployment.name.clone();
        let deleted = self.store.with(move |database| {
            let delete = "DELETE FROM events WHERE request = ? AND function = ? AND due IS NULL
                          RETURNING length(event)";
            (database.query_one(delete, (request, function), |row| row.get(0))).optional()
        });
        let length = deleted.await?.inspect(|&length| {
            self.pool.deployment.metrics.dead_letters.dec();
            self.release(length);
        });
        Ok(length.is_some())
    }
}
