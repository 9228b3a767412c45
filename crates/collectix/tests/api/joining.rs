//! Ranks meet on loopback, or are told exactly why they cannot.

use std::io::Write;
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use collectix::store::{MemoryStore, Store, TcpStore};
use collectix::{Builder, ErrorKind, Group, ReduceOp, Transport, Work};

use crate::cluster::{Port, SHM, TIMEOUT, finish, in_processes};
use crate::reference::assert_error;

/// Every pair of ranks talks, so every link is opened.
fn assert_connected(groups: &[Group]) {
    let works = groups
        .iter()
        .map(|group| group.with_algorithm(collectix::Algorithm::Direct).all_gather(vec![group.rank()]));
    assert!(finish(works).into_iter().all(|ranks| ranks.into_iter().eq(0..groups.len())));
}

fn assert_all_fail(works: impl IntoIterator<Item = Work<Group>>, why: &str, culprit: usize) {
    for work in works.into_iter().collect::<Vec<_>>() {
        let error = work.wait().unwrap_err();
        assert_error(&error, ErrorKind::Join, &[why]);
        assert_eq!(error.ranks(), [culprit], "{error}");
    }
}

#[test]
fn ranks_may_start_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (port, mut works) = (Port::reserve(), Vec::<Work<Group>>::new());
        for rank in order {
            assert!(works.last().is_none_or(|work| !work.wait_timeout(Duration::from_millis(20))));
            works.push(port.builder(rank, 3).init());
        }
        let groups = finish(works);
        assert!(groups.iter().map(Group::rank).eq(order));
        assert_connected(&groups);
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let port = Port::reserve();
    let works = [0, 1, 3].map(|rank| port.builder(rank, 4).timeout(Duration::from_secs(5)).init());
    assert_all_fail(works, "rank 2 of 4 did not arrive", 2);
}

#[test]
fn a_missing_rank_0_is_named_with_its_address() {
    let port = Port::reserve();
    let work = port.builder(1, 2).timeout(Duration::from_millis(200)).init();
    assert_all_fail([work], &format!("rank 0 was not found at {}", port.address), 0);
}

#[test]
fn while_rank_0_is_missing_every_missing_rank_is_named() {
    for is_closed_early in [false, true] {
        let store = TcpStore::host(([127, 0, 0, 1], 0).into()).unwrap();
        let builder = Builder::new().url(format!("tcp://{}?external", store.address()));
        let works = [1, 3].map(|rank| builder.clone().rank(rank, 4).timeout(Duration::from_secs(3)).init());
        assert!(!works[0].wait_timeout(Duration::from_secs(2)));
        let _store = (!is_closed_early).then_some(store);
        for error in works.map(|work| work.wait().unwrap_err()) {
            let what = if is_closed_early { "had not arrived when the store" } else { "did not arrive" };
            assert_error(&error, ErrorKind::Join, &[&format!("rank 0, rank 2 of 4 {what}")]);
            assert_eq!(error.ranks(), [0, 2]);
        }
    }
}

#[test]
fn two_claims_to_one_rank_are_reported_to_all() {
    let port = Port::reserve();
    assert_all_fail([0, 1, 1].map(|rank| port.builder(rank, 3).init()), "two processes claim rank 1", 1);
}

#[test]
fn a_disagreement_on_the_size_is_reported_to_all() {
    let port = Port::reserve();
    let works = [(0, 3), (1, 3), (2, 4)].map(|(rank, size)| port.builder(rank, size).init());
    assert_all_fail(works, "rank 2 has WORLD_SIZE=4 and rank 0 has 3", 2);
}

#[test]
fn insisting_on_shared_memory_with_a_rank_that_has_none_is_reported_to_all() {
    let port = Port::reserve();
    let works = [(0, Transport::Tcp), (1, Transport::Shm)]
        .map(|(rank, transport)| port.builder(rank, 2).transport(transport).init());
    assert_all_fail(works, "shares no memory with rank 0", 1);
}

#[test]
fn a_taken_port_is_named_with_the_remedy() {
    let other_program = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other_program.local_addr().unwrap().port();
    let error =
        Builder::new().rank(0, 2).master("127.0.0.1", port).timeout(TIMEOUT).init().wait().unwrap_err();
    assert_error(&error, ErrorKind::Join, &[&format!("port {port} is taken"), "set MASTER_PORT"]);
}

#[test]
fn a_port_serves_again_while_its_earlier_groups_live() {
    // Alone, because a child that another test forks would hold the old listener open for a moment.
    in_processes(1, Transport::Auto, |_| {
        let port = Port::reserve();
        let jobs = [3, 2, 3].map(|size| finish((0..size).rev().map(|rank| port.builder(rank, size).init())));
        jobs.iter().for_each(|groups| assert_connected(groups));
    });
}

#[test]
fn processes_may_init_again_at_once() {
    in_processes(3, SHM, |first| {
        for _ in 0..5 {
            let again = Builder::new().timeout(TIMEOUT).init().wait().unwrap();
            assert_eq!(
                finish([&first, &again].map(|group| group.all_reduce(vec![1], ReduceOp::Sum))),
                [[3]; 2]
            );
        }
    });
}

#[test]
fn many_jobs_may_start_at_once() {
    let ports: Vec<_> = (0..32).map(|_| Port::reserve()).collect();
    let groups = finish(ports.iter().flat_map(|port| [1, 0].map(|rank| port.builder(rank, 2).init())));
    groups.chunks(2).for_each(assert_connected);
}

#[test]
fn ranks_meet_over_ipv6() {
    let Ok(port) = Port::reserve_on(Ipv6Addr::LOCALHOST.into()) else {
        return println!("skipped: there is no IPv6 loopback");
    };
    for transport in [SHM, Transport::Tcp] {
        assert_connected(&finish((0..3).map(|rank| port.builder(rank, 3).transport(transport).init())));
    }
}

#[test]
fn only_holders_of_the_token_join() {
    let port = Port::reserve();
    let first = port.builder(0, 2).token("right").init();
    for stranger in [port.builder(1, 2).token("wrong"), port.builder(1, 2)] {
        assert_all_fail([stranger.init()], "rank 1 has another COLLECTIX_TOKEN than rank 0", 1);
    }
    assert_connected(&finish([first, port.builder(1, 2).token("right").init()]));
}

#[test]
#[cfg(all(unix, feature = "tls"))]
fn init_returns_while_a_tls_file_cannot_be_read_yet() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("ca.crt");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let work = Builder::new().tls(folder.path()).init();
    assert!(!work.wait_timeout(Duration::from_millis(50)));
    std::fs::write(fifo, "junk").unwrap();
    assert_error(&work.wait().unwrap_err(), ErrorKind::Settings, &["ca.crt is not a PEM certificate"]);
}

/// One rank's view of a store, which counts its requests.
struct Counting(Arc<MemoryStore>, AtomicUsize);

macro_rules! counted {
    ($($verb:ident($($name:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $verb(&self, $($name: $type),*) -> std::io::Result<$result> {
            self.1.fetch_add(1, Relaxed);
            self.0.$verb($($name),*)
        }
    )*};
}

impl Store for Counting {
    counted! {
        set(key: &str, value: &[u8]) -> ();
        get(key: &str) -> Option<Vec<u8>>;
        add(key: &str, delta: i64) -> i64;
        append(key: &str, value: &[u8]) -> ();
        compare_set(key: &str, expected: &[u8], desired: &[u8]) -> Vec<u8>;
        check(keys: &[&str]) -> bool;
        delete(key: &str) -> bool;
        num_keys() -> usize;
        wait(keys: &[&str], timeout: Duration) -> bool;
    }
}

#[test]
fn a_rank_s_requests_to_the_store_do_not_grow_with_the_group() {
    let most_requests = |size| {
        let store = Arc::new(MemoryStore::new());
        let views = Vec::from_iter((0..size).map(|_| Arc::new(Counting(store.clone(), AtomicUsize::new(0)))));
        finish((0..size).map(|rank| Builder::new().store(views[rank].clone()).rank(rank, size).init()));
        views[1..].iter().map(|view| view.1.load(Relaxed)).max()
    };
    assert_eq!([most_requests(2), most_requests(24)], [Some(12); 2]);
}

/// Silent, truncated, HTTP and endless-length connections, which stay open.
fn pester(address: SocketAddr) -> [TcpStream; 4] {
    [&b""[..], b"\0\xce", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", &[0xff; 500]].map(|junk| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(junk).unwrap();
        stream
    })
}

#[test]
fn junk_at_the_master_port_does_not_disturb_the_meeting() {
    let (port, started) = (Port::reserve(), Instant::now());
    let first = port.builder(0, 2).init();
    while TcpStream::connect(port.address).is_err() {
        assert!(!first.wait_timeout(Duration::from_millis(1)) && started.elapsed() < TIMEOUT);
    }
    let _junk = pester(port.address);
    assert_connected(&finish([first, port.builder(1, 2).init()]));
}

#[test]
#[cfg(target_os = "linux")]
fn junk_at_the_ranks_own_ports_does_not_disturb_links_that_open_later() {
    for transport in [SHM, Transport::Tcp] {
        in_processes(6, transport, |group| {
            // The kernel's list can skip a socket while others open and close.
            let mut attempts = (0..10).map(|_| crate::cluster::usage::listening_ports());
            let ports = attempts.find(|ports| !ports.is_empty()).unwrap();
            let _junk: Vec<_> = ports.into_iter().map(|port| pester(([127, 0, 0, 1], port).into())).collect();
            group.barrier().wait().unwrap();
            let ranks = group.with_algorithm(collectix::Algorithm::Direct).all_gather(vec![group.rank()]);
            assert_eq!(ranks.wait().unwrap(), [0, 1, 2, 3, 4, 5]);
        });
    }
}
