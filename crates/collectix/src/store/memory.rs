//! A store for the threads of one process.

use std::fmt;
use std::io;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::table::Table;
use super::{Store, not_a_counter};
use crate::deadline::Deadline;

/// A store in this process's memory, like PyTorch's `HashStore`.
///
/// ```
/// use collectix::store::{MemoryStore, Store};
///
/// let store = MemoryStore::new();
/// assert_eq!(store.add("visits", 2)?, 2);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Default)]
pub struct MemoryStore {
    table: Mutex<Table>,
    changed: Condvar,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let result = change(&mut self.table.lock());
        self.changed.notify_all();
        result
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.change(|table| table.set(key.as_bytes(), value));
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.table.lock().find(key.as_bytes()).map(Vec::from))
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.change(|table| table.add(key.as_bytes(), delta)).ok_or_else(|| not_a_counter(key))
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.change(|table| table.append(key.as_bytes(), value));
        Ok(())
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        Ok(self.change(|table| table.compare_set(key.as_bytes(), expected, desired).to_vec()))
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        Ok(self.table.lock().contains_all(keys))
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        Ok(self.table.lock().delete(key.as_bytes()))
    }

    fn num_keys(&self) -> io::Result<usize> {
        Ok(self.table.lock().len())
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> io::Result<bool> {
        let (mut table, deadline) = (self.table.lock(), Deadline::after(timeout));
        self.changed.wait_while_until(&mut table, |table| !table.contains_all(keys), deadline.instant());
        Ok(table.contains_all(keys))
    }
}
