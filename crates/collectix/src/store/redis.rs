//! A store on a Redis server or cluster.

use std::fmt;
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use redis::cluster::ClusterClient;
use redis::{Client, Cmd, ConnectionLike, FromRedisValue, RedisResult, cmd};

use super::Store;

/// Redis runs a script as one step.
const COMPARE_SET: &str = "
    local value = redis.call('GET', KEYS[1])
    if (value or '') ~= ARGV[1] then return value or ARGV[1] end
    redis.call('SET', KEYS[1], ARGV[2])
    return ARGV[2]";

/// A store in one database of a Redis or Valkey server, or in the cluster that it belongs to. Needs the feature `redis`.
///
/// ```no_run
/// use std::time::Duration;
///
/// use collectix::store::{RedisStore, Store};
///
/// RedisStore::connect("redis://cache:6379/0", Duration::from_secs(30))?.set("step", b"100")?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct RedisStore {
    client: Client,
    /// It sends each key to its own node, and splits a command whose keys lie in several slots.
    cluster: Option<ClusterClient>,
    timeout: Duration,
    /// Dropped after a failure, so that a late reply is not taken for the next one.
    connection: Mutex<Option<Box<dyn ConnectionLike + Send>>>,
}

impl RedisStore {
    /// Connects to `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]`, which has `timeout` for each answer.
    pub fn connect(url: &str, timeout: Duration) -> io::Result<Self> {
        let client = Client::open(url).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let mut store = Self { client, cluster: None, timeout, connection: Mutex::default() };
        store.query::<()>(&cmd("PING"))?;
        // A proxy or an access list may refuse this command.
        if store
            .query::<String>(cmd("INFO").arg("cluster"))
            .is_ok_and(|info| info.contains("cluster_enabled:1"))
        {
            // A retry could apply an append or an addition twice.
            let cluster = ClusterClient::builder([url]).connection_timeout(timeout).retries(0).build();
            store.cluster =
                Some(cluster.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?);
            store.connection = Mutex::default();
            store.query::<()>(&cmd("PING"))?;
        }
        Ok(store)
    }

    fn open(&self) -> RedisResult<Box<dyn ConnectionLike + Send>> {
        let timeout = Some(self.timeout);
        if let Some(cluster) = &self.cluster {
            let connection = cluster.get_connection()?;
            connection.set_read_timeout(timeout).and(connection.set_write_timeout(timeout))?;
            return Ok(Box::new(connection));
        }
        let connection = self.client.get_connection_with_timeout(self.timeout)?;
        connection.set_read_timeout(timeout).and(connection.set_write_timeout(timeout))?;
        Ok(Box::new(connection))
    }

    fn query<T: FromRedisValue>(&self, command: &Cmd) -> io::Result<T> {
        let mut slot = self.connection.lock();
        let mut exchange = || {
            let mut connection = slot.take().map_or_else(|| self.open(), Ok)?;
            let reply = command.query(&mut *connection)?;
            *slot = Some(connection);
            Ok(reply)
        };
        exchange().map_err(|error: redis::RedisError| {
            let is_denied =
                error.kind() == redis::ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH");
            io::Error::new(
                if is_denied { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other },
                error,
            )
        })
    }
}

// Its URL may hold a password.
impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}

impl Store for RedisStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.query(cmd("SET").arg(key).arg(value))
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.query(cmd("GET").arg(key))
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.query(cmd("INCRBY").arg(key).arg(delta))
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.query(cmd("APPEND").arg(key).arg(value))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        self.query(cmd("EVAL").arg(COMPARE_SET).arg(1).arg(key).arg(expected).arg(desired))
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        Ok(keys.is_empty() || self.query::<usize>(cmd("EXISTS").arg(keys))? == keys.len())
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        self.query(cmd("DEL").arg(key))
    }

    fn num_keys(&self) -> io::Result<usize> {
        self.query(&cmd("DBSIZE"))
    }

    fn multi_get(&self, keys: &[&str]) -> io::Result<Vec<Option<Vec<u8>>>> {
        if keys.is_empty() { Ok(Vec::new()) } else { self.query(cmd("MGET").arg(keys)) }
    }

    fn multi_set(&self, entries: &[(&str, &[u8])]) -> io::Result<()> {
        if entries.is_empty() { Ok(()) } else { self.query(cmd("MSET").arg(entries)) }
    }
}
