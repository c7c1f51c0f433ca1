//! Page numbers for the KV caches of target and drafter, and the reuse of cached prefixes.

use std::collections::{BTreeMap, HashMap};

use crate::backend::PAGE;

/// A full page's content: the name of the prefix before it, and its own tokens.
type Key = (u64, [u32; PAGE]);

/// Names the empty prefix under a salt. The counter, which names all others, never reaches the top bit.
fn empty_prefix(salt: u64) -> u64 {
    salt | 1 << 63
}

#[derive(Clone, Default)]
struct Page {
    users: usize,
    /// Names the prefix that ends with this page; 0 until it is published. A name is never given twice.
    prefix: u64,
    /// It is set while `published` leads to this page.
    key: Option<Key>,
    /// Its place in `idle`, while it has no users.
    released: u64,
}

/// Each page is in use, or idle (unused, but still holding a prefix), or free.
pub struct PagePool {
    capacity: usize,
    /// The most pages for now. It is below `capacity` while there is no memory for more.
    limit: usize,
    max_idle: usize,
    pages: Vec<Page>,
    free: Vec<u32>,
    /// The idle pages, the least recently used first.
    idle: BTreeMap<u64, u32>,
    published: HashMap<Key, u32>,
    counter: u64,
}

impl PagePool {
    /// At most `max_idle` unused pages are kept for their prefixes. With 0, prefixes are not reused.
    pub fn new(capacity: usize, max_idle: usize) -> Self {
        let capacity = capacity.min(u32::MAX as usize / PAGE);
        Self {
            capacity,
            limit: capacity,
            max_idle,
            pages: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            published: HashMap::new(),
            counter: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.limit - self.in_use()
    }

    /// Returns how many pages would exist after [`PagePool::reserve`], if that call would make new ones.
    pub fn growth_for(&self, pages: &[u32], cells: usize) -> Option<usize> {
        let missing = cells.div_ceil(PAGE).saturating_sub(pages.len());
        let total = (self.pages.len() + missing.saturating_sub(self.free.len())).min(self.limit);
        (missing <= self.available() && total > self.pages.len()).then_some(total)
    }

    /// Makes do with the pages that exist, until [`PagePool::allow_growth`].
    pub fn stop_growth(&mut self) {
        self.limit = self.pages.len();
    }

    pub fn allow_growth(&mut self) {
        self.limit = self.capacity;
    }

    /// Extends `pages` to hold `cells`, or changes nothing and returns false.
    pub fn reserve(&mut self, pages: &mut Vec<u32>, cells: usize) -> bool {
        let missing = cells.div_ceil(PAGE).saturating_sub(pages.len());
        if missing > self.available() {
            return false;
        }
        for _ in 0..missing {
            if self.free.is_empty() && self.pages.len() == self.limit {
                self.forget_oldest();
            }
            let page = self.free.pop().unwrap_or_else(|| {
                self.pages.push(Page::default());
                self.pages.len() as u32 - 1
            });
            self.pages[page as usize] = Page { users: 1, ..Page::default() };
            pages.push(page);
        }
        true
    }

    /// Gives back all of `pages`, the last first, so that a prefix is forgotten from its end.
    pub fn release(&mut self, pages: &mut Vec<u32>) {
        for index in pages.drain(..).rev() {
            let page = &mut self.pages[index as usize];
            page.users -= 1;
            if page.users == 0 && page.key.is_some() {
                self.counter += 1;
                page.released = self.counter;
                self.idle.insert(self.counter, index);
            } else if page.users == 0 {
                self.free.push(index);
            }
        }
        while self.idle.len() > self.max_idle {
            self.forget_oldest();
        }
    }

    /// Returns the pages of the longest cached prefix of `tokens`, which the caller now shares. It finds only pages
    /// that were published with the same `salt`.
    pub fn adopt(&mut self, salt: u64, tokens: &[u32]) -> Vec<u32> {
        let (mut pages, mut prefix) = (Vec::new(), empty_prefix(salt));
        for chunk in tokens.as_chunks().0 {
            let Some(&index) = self.published.get(&(prefix, *chunk)) else { break };
            let page = &mut self.pages[index as usize];
            if page.users == 0 {
                self.idle.remove(&page.released);
            }
            page.users += 1;
            prefix = page.prefix;
            pages.push(index);
        }
        pages
    }

    /// Returns the name of the prefix that ends with a published page. Equal prefixes have one name while any is
    /// cached.
    pub fn prefix(&self, page: u32) -> u64 {
        self.pages[page as usize].prefix
    }

    /// Offers others the full pages among `pages`, which hold `tokens` and will not be written again.
    pub fn publish(&mut self, salt: u64, pages: &[u32], tokens: &[u32]) {
        if self.max_idle == 0 {
            return;
        }
        let chunks = tokens.as_chunks().0;
        let known = pages[..chunks.len()].partition_point(|&page| self.pages[page as usize].prefix != 0);
        for index in known..chunks.len() {
            let before = index.checked_sub(1).map(|before| self.pages[pages[before] as usize].prefix);
            let key = (before.unwrap_or(empty_prefix(salt)), chunks[index]);
            let twin = self.published.get(&key).copied();
            self.counter += 1;
            self.pages[pages[index] as usize].prefix = twin.map_or(self.counter, |twin| self.prefix(twin));
            // An idle twin gives way, or it would be forgotten first, and cut off the pages that follow this one.
            if let Some(twin) = twin {
                let page = &mut self.pages[twin as usize];
                if page.users > 0 {
                    continue;
                }
                page.key = None;
                self.idle.remove(&page.released);
                self.free.push(twin);
            }
            self.pages[pages[index] as usize].key = Some(key);
            self.published.insert(key, pages[index]);
        }
    }

    fn forget_oldest(&mut self) {
        let (_, index) = self.idle.pop_first().expect("an idle page, since one was available");
        let key = self.pages[index as usize].key.take().expect("an idle page is published");
        self.published.remove(&key);
        self.free.push(index);
    }
}
