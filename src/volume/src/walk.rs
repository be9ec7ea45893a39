//! Going through the pages of a tree that is on disk, a node at a time.

use crate::format::{Entry, FANOUT, Nonce, Page, PageId};
use crate::pages::{Fault, Pages};

/// It keeps only names, and starts each step from the root, so the tree may change between steps.
pub struct Walk {
    top: PageId,
    /// The nodes whose children are yet to be visited. Nothing, before the top has been.
    pending: Option<Vec<PageId>>,
    since: Nonce,
    /// The place in each node at which it begins.
    first: u32,
}

impl Walk {
    /// Over the pages that were sealed after `since`. A node is never older than its children.
    pub fn new(pages: &Pages, since: Nonce) -> Self {
        Self {
            top: pages.copy.geometry.top(),
            pending: None,
            since,
            first: 0,
        }
    }

    pub fn beginning_at(self, first: u8) -> Self {
        Self {
            first: first.into(),
            ..self
        }
    }

    /// Gives `visit` the next pages, and says whether there were any. After an error it can be called again.
    pub fn step(
        &mut self,
        pages: &mut Pages,
        root: Entry,
        visit: impl FnOnce(&mut Pages, &[Page]) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        let mut batch = match self.pending.as_ref().map(|it| it.last()) {
            None => vec![Page {
                id: self.top,
                entry: root,
            }],
            Some(Some(&id)) => match self.children(pages, root, id) {
                // It was visited as its parent's child.
                Err(Fault::Lost(_)) => Vec::new(),
                children => children?,
            },
            Some(None) => return Ok(false),
        };
        batch.retain(|it| it.entry.nonce > self.since);
        if !batch.is_empty() {
            visit(pages, &batch)?;
        }
        let pending = self.pending.get_or_insert_default();
        pending.pop();
        pending.extend(batch.iter().rev().map(|it| it.id).filter(|it| it.level > 0));
        Ok(true)
    }

    fn children(&self, pages: &mut Pages, root: Entry, id: PageId) -> Result<Vec<Page>, Fault> {
        let mut node = pages.load_node(Page {
            id: self.top,
            entry: root,
        })?;
        for id in (id.level..self.top.level)
            .rev()
            .map(|level| id.above(level))
        {
            node = pages.load_node(Page {
                id,
                entry: node[id.place()],
            })?;
        }
        let ids = (0..FANOUT).map(|place| id.child((place + self.first) % FANOUT));
        Ok(ids
            .map(|id| Page {
                id,
                entry: node[id.place()],
            })
            .collect())
    }
}
