//! The key space, and who waits for which keys.
//!
//! `awaited` lists a waiter under a key exactly when that key is among its wait's `missing`.

use std::collections::{HashMap, HashSet};

use tokio::sync::oneshot;

/// A table that holds this much takes no more. The addresses of a million ranks would fit.
const MAX_BYTES: usize = 256 << 20;
/// Roughly the memory that a key takes beyond its own bytes.
const KEY_COST: usize = 128;

/// Names a client, which has at most one wait at a time.
pub(super) type Waiter = u64;

#[derive(Default)]
pub(super) struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    waits: HashMap<Waiter, Wait>,
    awaited: HashMap<Vec<u8>, HashSet<Waiter>>,
    /// The bytes taken by the values, their keys, and the keys that are waited for.
    bytes: usize,
}

struct Wait {
    missing: HashSet<Vec<u8>>,
    done: oneshot::Sender<()>,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.values.contains_key(key)
    }

    pub(super) fn contains_all(&self, keys: &[impl AsRef<[u8]>]) -> bool {
        keys.iter().all(|key| self.contains(key.as_ref()))
    }

    pub(super) fn find(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    /// A missing key reads as empty: clients check a key before they get it.
    pub(super) fn get(&self, key: &[u8]) -> &[u8] {
        self.find(key).unwrap_or_default()
    }

    pub(super) fn set(&mut self, key: &[u8], value: &[u8]) {
        let old = std::mem::replace(self.entry(key), value.to_vec());
        self.bytes = self.bytes + value.len() - old.len();
    }

    pub(super) fn append(&mut self, key: &[u8], value: &[u8]) {
        self.entry(key).extend_from_slice(value);
        self.bytes += value.len();
    }

    /// Counters are decimal text that starts at zero. Other text, or overflow, gives `None`.
    pub(super) fn sum(&self, key: &[u8], delta: i64) -> Option<i64> {
        let count: i64 = match self.values.get(key) {
            Some(text) => str::from_utf8(text).ok()?.trim().parse().ok()?,
            None => 0,
        };
        count.checked_add(delta)
    }

    pub(super) fn add(&mut self, key: &[u8], delta: i64) -> Option<i64> {
        let sum = self.sum(key, delta)?;
        self.set(key, sum.to_string().as_bytes());
        Some(sum)
    }

    /// Returns the value afterwards. An empty `expected` matches a missing key; any other is echoed
    /// for a missing key, as PyTorch's callers expect.
    pub(super) fn compare_set<'a>(&'a mut self, key: &[u8], expected: &'a [u8], desired: &[u8]) -> &'a [u8] {
        if self.get(key) == expected {
            self.set(key, desired);
        }
        self.find(key).unwrap_or(expected)
    }

    /// Whether the key existed.
    pub(super) fn delete(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|value| self.bytes -= cost(key) + value.len()).is_some()
    }

    /// Replaces `waiter`'s wait with one that ends once each key has existed, however briefly.
    pub(super) fn wait(&mut self, waiter: Waiter, keys: &[&[u8]]) -> oneshot::Receiver<()> {
        self.cancel_wait(waiter);
        let missing: HashSet<_> =
            keys.iter().filter(|key| !self.contains(key)).map(|key| key.to_vec()).collect();
        for key in &missing {
            self.bytes += wait_cost(key);
            self.awaited.entry(key.clone()).or_default().insert(waiter);
        }
        let (done, receiver) = oneshot::channel();
        self.finish_or_keep(waiter, Wait { missing, done });
        receiver
    }

    pub(super) fn cancel_wait(&mut self, waiter: Waiter) {
        let Some(wait) = self.waits.remove(&waiter) else { return };
        for key in &wait.missing {
            self.bytes -= wait_cost(key);
            if let Some(waiters) = self.awaited.get_mut(key) {
                waiters.remove(&waiter);
                if waiters.is_empty() {
                    self.awaited.remove(key);
                }
            }
        }
    }

    /// Every write comes through here, so none can forget to wake the waiters.
    fn entry(&mut self, key: &[u8]) -> &mut Vec<u8> {
        for waiter in self.awaited.remove(key).unwrap_or_default() {
            if let Some(mut wait) = self.waits.remove(&waiter) {
                wait.missing.remove(key);
                self.bytes -= wait_cost(key);
                self.finish_or_keep(waiter, wait);
            }
        }
        self.values.entry(key.to_vec()).or_insert_with(|| {
            self.bytes += cost(key);
            Vec::new()
        })
    }

    fn finish_or_keep(&mut self, waiter: Waiter, wait: Wait) {
        if wait.missing.is_empty() {
            // A waiter that has just left needs no answer.
            let _ = wait.done.send(());
        } else {
            self.waits.insert(waiter, wait);
        }
    }
}

fn cost(key: &[u8]) -> usize {
    key.len() + KEY_COST
}

/// The key lies both in its wait and in `awaited`.
fn wait_cost(key: &[u8]) -> usize {
    2 * cost(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn add_leaves_alone_what_it_cannot_count() {
        let mut table = Table::default();
        for text in ["", "seven", &i64::MAX.to_string()] {
            table.set(b"k", text.as_bytes());
            assert_eq!(table.add(b"k", 1), None);
            assert_eq!(table.get(b"k"), text.as_bytes());
        }
    }

    #[test]
    fn compare_set_writes_only_on_a_match() {
        let mut table = Table::default();
        assert_eq!(table.compare_set(b"k", b"guess", b"a"), b"guess");
        assert!(!table.contains(b"k"));
        assert_eq!(table.compare_set(b"k", b"", b"a"), b"a");
        assert_eq!(table.compare_set(b"k", b"", b"b"), b"a");
        assert_eq!(table.compare_set(b"k", b"a", b"b"), b"b");
    }

    #[test]
    fn a_wait_ends_once_each_key_has_existed() {
        let mut table = Table::default();
        let mut done = table.wait(0, &[b"a", b"b", b"a", b"c", b"d"]);
        table.set(b"a", b"");
        table.delete(b"a");
        table.add(b"b", 1);
        table.append(b"c", b"");
        assert!(done.try_recv().is_err());
        table.compare_set(b"d", b"", b"");
        assert!(done.try_recv().is_ok());
    }

    #[test]
    fn abandoned_waits_leave_nothing_and_spare_the_others() {
        let mut table = Table::default();
        table.wait(0, &[b"replaced"]);
        table.wait(0, &[b"shared", b"own"]);
        let mut other = table.wait(1, &[b"shared"]);
        table.cancel_wait(0);
        table.set(b"shared", b"");
        assert!(other.try_recv().is_ok());
        assert!(table.waits.is_empty() && table.awaited.is_empty());
        table.append(b"shared", b"long");
        table.set(b"shared", b"x");
        table.delete(b"shared");
        assert_eq!(table.bytes, 0);
    }
}
