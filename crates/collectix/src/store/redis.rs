//! A store on a Redis server.

use std::fmt;
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Client, Cmd, Connection, FromRedisValue, cmd};

use super::Store;

/// Redis runs a script as one step.
const COMPARE_SET: &str = "
    local value = redis.call('GET', KEYS[1])
    if (value or '') ~= ARGV[1] then return value or ARGV[1] end
    redis.call('SET', KEYS[1], ARGV[2])
    return ARGV[2]";

/// A store in one database of a Redis or Valkey server. Needs the feature `redis`.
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
    timeout: Duration,
    /// Dropped after a failure, so that a late reply is not taken for the next one.
    connection: Mutex<Option<Connection>>,
}

impl RedisStore {
    /// Connects to `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]`, which has `timeout` for each answer.
    pub fn connect(url: &str, timeout: Duration) -> io::Result<Self> {
        let client = Client::open(url).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let store = Self { client, timeout, connection: Mutex::default() };
        store.query::<()>(&cmd("PING"))?;
        Ok(store)
    }

    fn query<T: FromRedisValue>(&self, command: &Cmd) -> io::Result<T> {
        let mut slot = self.connection.lock();
        let mut exchange = || {
            let mut connection = match slot.take() {
                Some(connection) => connection,
                None => self.client.get_connection_with_timeout(self.timeout)?,
            };
            connection.set_read_timeout(Some(self.timeout))?;
            connection.set_write_timeout(Some(self.timeout))?;
            let reply = command.query(&mut connection)?;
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
