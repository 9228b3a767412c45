//! Keeps the users of one store apart.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Store;

/// A view of another store in which `key` stands for `prefix/key`, as in PyTorch's `PrefixStore`.
///
/// ```
/// use std::sync::Arc;
///
/// use collectix::store::{MemoryStore, PrefixStore, Store};
///
/// let shared = Arc::new(MemoryStore::new());
/// PrefixStore::new("job-7", shared.clone()).set("step", b"100")?;
/// assert!(shared.check(&["job-7/step"])?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// The part of `inner` that lies under `prefix`.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }

    fn with_keys<T>(&self, keys: &[&str], call: impl FnOnce(&[&str]) -> T) -> T {
        let keys: Vec<_> = keys.iter().map(|key| self.key(key)).collect();
        call(&Vec::from_iter(keys.iter().map(String::as_str)))
    }
}

impl fmt::Debug for PrefixStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefixStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl Store for PrefixStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.inner.set(&self.key(key), value)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.inner.get(&self.key(key))
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.inner.add(&self.key(key), delta)
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.inner.append(&self.key(key), value)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        self.inner.compare_set(&self.key(key), expected, desired)
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        self.with_keys(keys, |keys| self.inner.check(keys))
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        self.inner.delete(&self.key(key))
    }

    fn num_keys(&self) -> io::Result<usize> {
        self.inner.num_keys()
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> io::Result<bool> {
        self.with_keys(keys, |keys| self.inner.wait(keys, timeout))
    }

    fn multi_get(&self, keys: &[&str]) -> io::Result<Vec<Option<Vec<u8>>>> {
        self.with_keys(keys, |keys| self.inner.multi_get(keys))
    }

    fn multi_set(&self, entries: &[(&str, &[u8])]) -> io::Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
        self.with_keys(&keys, |keys| self.inner.multi_set(&Vec::from_iter(keys.iter().copied().zip(values))))
    }
}
