//! What every [`Store`] must do. Each test takes a way to open one more client of an empty store.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::{FileStore, MemoryStore, PrefixStore, Store, TcpStore};
use crate::{Builder, ReduceOp};

/// Reached only by a test that has failed.
pub(super) const LIMIT: Duration = Duration::from_secs(60);

type Open<'a> = &'a (dyn Fn() -> Arc<dyn Store> + Sync);

pub(super) fn conforms(open: Open) {
    let (one, other) = (&*open(), &*open());
    values_are_shared(one, other);
    counters_are_text(one, other);
    compare_set_writes_only_on_a_match(one, other);
    many_keys_go_at_once(one, other);
    waits_end_when_all_keys_exist(one, other);
    concurrent_writes_are_all_kept(open);
    groups_form_one_after_another(open);
}

fn values_are_shared(one: &dyn Store, other: &dyn Store) {
    let before = one.num_keys().unwrap();
    assert_eq!(one.get("a key/é").unwrap(), None);
    one.set("a key/é", b"").unwrap();
    assert_eq!(other.get("a key/é").unwrap().unwrap(), b"");
    one.set("a key/é", b"\0\xff\r\n").unwrap();
    assert_eq!(other.get("a key/é").unwrap().unwrap(), b"\0\xff\r\n");

    let large: Vec<u8> = (0..=250).cycle().take(8 << 20).collect();
    one.append("log", &large).unwrap();
    other.append("log", b"end").unwrap();
    assert!(one.get("log").unwrap().unwrap() == [&large[..], b"end"].concat());

    assert_eq!(other.num_keys().unwrap(), before + 2);
    assert_eq!([one.delete("log").unwrap(), other.delete("log").unwrap()], [true, false]);
    assert_eq!((other.get("log").unwrap(), other.num_keys().unwrap()), (None, before + 1));
}

fn counters_are_text(one: &dyn Store, other: &dyn Store) {
    assert_eq!([one.add("count", 5).unwrap(), other.add("count", -7).unwrap()], [5, -2]);
    assert_eq!(one.get("count").unwrap().unwrap(), b"-2");
    one.set("count", b"40").unwrap();
    assert_eq!(other.add("count", 2).unwrap(), 42);
}

fn compare_set_writes_only_on_a_match(one: &dyn Store, other: &dyn Store) {
    assert_eq!(one.compare_set("lock", b"guess", b"a").unwrap(), b"guess");
    assert!(!other.check(&["lock"]).unwrap());
    assert_eq!(one.compare_set("lock", b"", b"a").unwrap(), b"a");
    assert_eq!(other.compare_set("lock", b"", b"b").unwrap(), b"a");
    assert_eq!(other.compare_set("lock", b"a", b"b").unwrap(), b"b");
}

fn many_keys_go_at_once(one: &dyn Store, other: &dyn Store) {
    one.multi_set(&[]).unwrap();
    one.multi_set(&[("x", b"1"), ("y", b"")]).unwrap();
    let (x, y) = (Some(b"1".to_vec()), Some(Vec::new()));
    assert_eq!(other.multi_get(&["y", "x", "x"]).unwrap(), [y, x.clone(), x.clone()]);
    assert_eq!(other.multi_get(&["z", "x"]).unwrap(), [None, x]);
    assert!(other.multi_get(&[]).unwrap().is_empty());
    assert_eq!(
        [&[][..], &["x", "y", "x"], &["x", "z"]].map(|keys| other.check(keys).unwrap()),
        [true, true, false]
    );
}

fn waits_end_when_all_keys_exist(one: &dyn Store, other: &dyn Store) {
    one.set("early", b"").unwrap();
    assert!(one.wait(&[], LIMIT).unwrap() && one.wait(&["early"], Duration::ZERO).unwrap());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| one.wait(&["early", "late"], Duration::MAX).unwrap());
        // The same client, which the other wait must not hold up.
        assert!(!one.wait(&["early", "late"], Duration::from_millis(20)).unwrap());
        assert!(!waiter.is_finished());
        other.add("late", 1).unwrap();
        assert!(waiter.join().unwrap());
    });
}

fn concurrent_writes_are_all_kept(open: Open) {
    let contend = |me: u8| {
        let store = open();
        let tickets: Vec<_> = (0..50).map(|_| store.add("tickets", 1).unwrap()).collect();
        (0..50).for_each(|_| store.append("marks", &[me; 3]).unwrap());
        (tickets, store.compare_set("winner", b"", &[me]).unwrap())
    };
    let (tickets, winners): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        [0, 1, 2, 3].map(|me| scope.spawn(move || contend(me))).into_iter().map(|t| t.join().unwrap()).unzip()
    });
    let mut tickets = tickets.concat();
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(1..=200));
    assert!(winners.iter().all(|winner| *winner == winners[0]));
    let marks = open().get("marks").unwrap().unwrap();
    assert!(marks.len() == 600 && marks.chunks(3).all(|mark| mark == [mark[0]; 3]));
}

fn groups_form_one_after_another(open: Open) {
    let builder = Builder::new().timeout(LIMIT).dump_dir(None);
    let mut keys = Vec::new();
    for order in [&[0, 1, 2][..], &[1, 0], &[3, 2, 1, 0]] {
        let start = |&rank| builder.clone().store(open()).rank(rank, order.len()).init();
        let works: Vec<_> = order.iter().map(start).collect();
        let groups: Vec<_> = works.into_iter().map(|work| work.wait().unwrap()).collect();
        let sums: Vec<_> = groups.iter().map(|group| group.all_reduce([1], ReduceOp::Sum)).collect();
        assert!(sums.into_iter().all(|sum| sum.wait().unwrap() == [order.len()]));
        keys.push(open().num_keys().unwrap());
    }
    assert_eq!(keys, [keys[0]; 3], "meetings leave keys behind");
}

#[test]
fn the_memory_store_conforms() {
    let store = Arc::new(MemoryStore::new());
    conforms(&|| store.clone());
}

#[test]
fn prefixes_of_one_store_conform_apart() {
    let store = Arc::new(MemoryStore::new());
    for prefix in ["job", "job-2"] {
        conforms(&|| Arc::new(PrefixStore::new(prefix, store.clone())));
    }
}

#[test]
fn the_file_store_conforms() {
    let file = tempfile::NamedTempFile::new().unwrap();
    conforms(&|| Arc::new(FileStore::open(&file).unwrap()));
}

#[test]
fn the_tcp_store_conforms() {
    let host = TcpStore::host(([127, 0, 0, 1], 0).into()).unwrap();
    conforms(&|| super::open(&format!("tcp://{}", host.address()), LIMIT).unwrap());
}

#[test]
#[cfg(feature = "redis")]
#[ignore = "needs an empty Redis server, in COLLECTIX_TEST_REDIS"]
fn the_redis_store_conforms() {
    let url = std::env::var("COLLECTIX_TEST_REDIS").unwrap();
    conforms(&|| super::open(&url, LIMIT).unwrap());
}
