//! The primary's tree, of which a bounded part is in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use hashlink::LinkedHashMap;
use jumpjack_error::Result;
use zerocopy::IntoBytes;

use crate::cipher::Nonces;
use crate::format::{Ballot, Entry, FANOUT, Node, Nonce, PAGE, Page, PageId};
use crate::pages::{Fault, Pages};

/// So many nodes are kept as they are on disk, and as many that have changed: 64 MiB each.
const MAX_NODES: usize = if cfg!(test) { 4 } else { 16 << 10 };

pub struct Tree {
    top: PageId,
    /// It is out of date while there are dirty nodes.
    root: Entry,
    /// The least recently used first.
    clean: LinkedHashMap<PageId, Box<Node>>,
    /// The lowest first. Their ancestors are all here, so writing them back reads nothing.
    dirty: BTreeMap<PageId, Box<Node>>,
    nonces: Nonces,
    /// The first nonce since the last flush.
    fresh: Nonce,
}

impl Tree {
    pub fn new(top: PageId, root: Entry, ballot: Ballot) -> Self {
        let (nonces, clean, dirty) = (Nonces::new(ballot), LinkedHashMap::new(), BTreeMap::new());
        Self {
            top,
            root,
            clean,
            dirty,
            fresh: nonces.peek(),
            nonces,
        }
    }

    /// The present version of each of those blocks.
    pub fn find(&mut self, pages: &mut Pages, blocks: Range<u32>) -> Result<Vec<Page>, Fault> {
        let mut found = Vec::with_capacity(blocks.len());
        for part in by_leaf(blocks) {
            let leaf = self.node(pages, PageId::block(part.start).parent())?;
            found.extend(part.map(PageId::block).map(|id| Page {
                id,
                entry: leaf[id.place()],
            }));
        }
        Ok(found)
    }

    fn node(&mut self, pages: &mut Pages, id: PageId) -> Result<&Node, Fault> {
        if self.dirty.contains_key(&id) {
            return Ok(&self.dirty[&id]);
        }
        if self.clean.to_back(&id).is_none() {
            let entry = if id == self.top {
                self.root
            } else {
                self.node(pages, id.parent())?[id.place()]
            };
            let node = pages.load_node(Page { id, entry })?;
            self.keep(id, node);
        }
        Ok(self.clean.back().expect("it was put there").1)
    }

    fn keep(&mut self, id: PageId, node: Box<Node>) {
        if self.clean.len() >= MAX_NODES {
            self.clean.pop_front();
        }
        self.clean.insert(id, node);
    }

    /// Seals `bytes` in place, and makes them the blocks from `first` on. They are untouched unless it
    /// succeeds or is `Failed`.
    pub fn write(&mut self, pages: &mut Pages, first: u32, bytes: &mut [u8]) -> Result<(), Fault> {
        if self.dirty.len() >= MAX_NODES {
            self.write_back(pages)?;
        }
        let blocks = first..first + u32::try_from(bytes.len() / PAGE).expect("it fits the volume");
        for part in by_leaf(blocks.clone()) {
            for id in (1..=self.top.level)
                .rev()
                .map(|level| PageId::block(part.start).above(level))
            {
                self.node(pages, id)?;
                self.dirty.extend(self.clean.remove_entry(&id));
            }
        }
        let mut sealed = self.find(pages, blocks)?;
        for (page, bytes) in sealed.iter_mut().zip(bytes.chunks_mut(PAGE)) {
            *page = self.seal(pages, *page, bytes);
        }
        let stored = pages.store(&sealed, bytes);
        sealed.truncate(stored.as_ref().map_or_else(|it| it.0, |()| usize::MAX));
        sealed
            .into_iter()
            .for_each(|page| *self.entry(page.id) = page.entry);
        Ok(stored.map_err(|it| it.1)?)
    }

    /// Into the slot that the last flush does not need.
    fn seal(&mut self, pages: &Pages, Page { id, entry }: Page, bytes: &mut [u8]) -> Page {
        let is_flushed =
            !entry.is_empty() && !(self.fresh..self.nonces.peek()).contains(&entry.nonce);
        pages.cipher.seal(
            id,
            entry.side ^ u8::from(is_flushed),
            &mut self.nonces,
            bytes,
        )
    }

    fn entry(&mut self, id: PageId) -> &mut Entry {
        match id == self.top {
            true => &mut self.root,
            false => &mut self.dirty.get_mut(&id.parent()).expect("it is dirty")[id.place()],
        }
    }

    /// Writes the dirty nodes, and gives the entry of the top one.
    pub fn write_back(&mut self, pages: &mut Pages) -> Result<Entry> {
        while let Some((&id, node)) = self.dirty.first_key_value() {
            let mut bytes = [0; PAGE];
            bytes.copy_from_slice(node.as_bytes());
            let entry = *self.entry(id);
            let page = self.seal(pages, Page { id, entry }, &mut bytes);
            pages.store(&[page], &bytes).map_err(|it| it.1)?;
            *self.entry(id) = page.entry;
            let node = self.dirty.remove(&id).expect("it was found");
            self.keep(id, node);
        }
        Ok(self.root)
    }

    /// From here on, the pages that have been written so far are never overwritten.
    pub fn mark_flushed(&mut self) {
        self.fresh = self.nonces.peek();
    }
}

fn by_leaf(blocks: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let leaves = (blocks.start / FANOUT * FANOUT..blocks.end).step_by(FANOUT as usize);
    (leaves.map(move |it| it.max(blocks.start)..blocks.end.min(it + FANOUT)))
        .filter(|it| !it.is_empty())
}
