//! The key space, and who waits for which keys.
//!
//! As in PyTorch, a queue is apart from the value of the same key, and only checks and waits see both.
//! `awaited` lists a waiter under a key exactly when that key is among its wait's `missing`.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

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
    /// None is empty.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    waits: HashMap<Waiter, Wait>,
    awaited: HashMap<Vec<u8>, BTreeSet<Waiter>>,
    /// The bytes taken by the values, the queues, their keys, and the keys that are waited for.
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

    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.values.keys().map(Vec::as_slice)
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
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
        self.replace(key, value);
        self.wake_all(key);
    }

    pub(super) fn append(&mut self, key: &[u8], value: &[u8]) {
        self.entry(key).extend_from_slice(value);
        self.bytes += value.len();
        self.wake_all(key);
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

    /// Wakes only one waiter, because only one can pop the item.
    pub(super) fn push(&mut self, key: &[u8], item: &[u8]) {
        self.queues.entry(key.to_vec()).or_default().push_back(item.to_vec());
        self.bytes += cost(key) + item.len();
        if let Some(&waiter) = self.awaited.get(key).and_then(BTreeSet::first) {
            self.wake(waiter, key);
        }
    }

    pub(super) fn pop(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        self.bytes -= cost(key) + item.len();
        Some(item)
    }

    pub(super) fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    /// Counts an arrival under `key`, and waits until there have been `size`. Gives `None` as [`sum`](Self::sum) does.
    pub(super) fn barrier(&mut self, waiter: Waiter, key: &[u8], size: i64) -> Option<oneshot::Receiver<()>> {
        let arrivals = self.sum(key, 1)?;
        self.replace(key, arrivals.to_string().as_bytes());
        let done = self.wait_for_writes(waiter, HashSet::from([key.to_vec()]));
        if arrivals >= size {
            self.wake_all(key);
        }
        Some(done)
    }

    /// Replaces `waiter`'s wait with one that ends once each key has existed, however briefly.
    pub(super) fn wait(&mut self, waiter: Waiter, keys: &[&[u8]]) -> oneshot::Receiver<()> {
        let missing = keys.iter().filter(|key| !self.contains(key)).map(|key| key.to_vec()).collect();
        self.wait_for_writes(waiter, missing)
    }

    pub(super) fn cancel_wait(&mut self, waiter: Waiter) {
        let Some(wait) = self.waits.remove(&waiter) else { return };
        wait.missing.iter().for_each(|key| self.unlist(waiter, key));
    }

    fn wait_for_writes(&mut self, waiter: Waiter, missing: HashSet<Vec<u8>>) -> oneshot::Receiver<()> {
        self.cancel_wait(waiter);
        for key in &missing {
            self.bytes += wait_cost(key);
            self.awaited.entry(key.clone()).or_default().insert(waiter);
        }
        let (done, receiver) = oneshot::channel();
        self.finish_or_keep(waiter, Wait { missing, done });
        receiver
    }

    fn wake_all(&mut self, key: &[u8]) {
        self.awaited.remove(key).into_iter().flatten().for_each(|waiter| self.wake(waiter, key));
    }

    fn wake(&mut self, waiter: Waiter, key: &[u8]) {
        let Some(mut wait) = self.waits.remove(&waiter) else { return };
        wait.missing.remove(key);
        self.unlist(waiter, key);
        self.finish_or_keep(waiter, wait);
    }

    fn unlist(&mut self, waiter: Waiter, key: &[u8]) {
        self.bytes -= wait_cost(key);
        if let Some(waiters) = self.awaited.get_mut(key) {
            waiters.remove(&waiter);
            if waiters.is_empty() {
                self.awaited.remove(key);
            }
        }
    }

    /// Sets a value, and wakes nobody.
    fn replace(&mut self, key: &[u8], value: &[u8]) {
        let old = std::mem::replace(self.entry(key), value.to_vec());
        self.bytes = self.bytes + value.len() - old.len();
    }

    fn entry(&mut self, key: &[u8]) -> &mut Vec<u8> {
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
    fn each_pushed_item_wakes_one_waiter_and_is_popped_in_order() {
        let mut table = Table::default();
        let mut waits = [0, 1, 2].map(|waiter| table.wait(waiter, &[b"q"]));
        table.push(b"q", b"first");
        table.push(b"q", b"second");
        assert_eq!(waits.each_mut().map(|wait| wait.try_recv().is_ok()), [true, true, false]);
        assert_eq!((table.queue_len(b"q"), table.contains(b"q"), table.len()), (2, true, 0));
        assert_eq!([(); 3].map(|()| table.pop(b"q")), [Some(b"first".into()), Some(b"second".into()), None]);
        table.cancel_wait(2);
        assert_eq!((table.contains(b"q"), table.bytes), (false, 0));
    }

    #[test]
    fn a_barrier_holds_everybody_until_the_last_arrives() {
        let mut table = Table::default();
        let mut waits = Vec::from_iter((0..2).map(|waiter| table.barrier(waiter, b"b", 3).unwrap()));
        assert!(waits.iter_mut().all(|wait| wait.try_recv().is_err()));
        waits.extend(table.barrier(2, b"b", 3));
        assert_eq!(waits.iter_mut().filter_map(|wait| wait.try_recv().ok()).count(), 3);
        assert_eq!((table.get(b"b"), table.bytes), (&b"3"[..], cost(b"b") + 1));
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
