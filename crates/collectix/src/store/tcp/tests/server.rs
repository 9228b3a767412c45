use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use futures::executor::block_on;

use super::{LIMIT, connect, serve};
use crate::net::PendingHandshakes;
use crate::store::tcp::protocol::{CANCELLED, GREETING, PRESENT, Query};
use crate::store::tcp::server::read_greeting;
use crate::store::{Store, TcpStore};

fn say(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn conversation(queries: &[Query]) -> Vec<u8> {
    GREETING.into_iter().chain(queries.iter().flat_map(|query| query.encode().unwrap())).collect()
}

/// A hang-up reads as the end of the stream or as a reset, depending on the system.
fn hung_up(mut stream: TcpStream) -> bool {
    stream
        .read_exact(&mut [0])
        .is_err_and(|error| ![ErrorKind::WouldBlock, ErrorKind::TimedOut].contains(&error.kind()))
}

#[test]
fn pipelined_queries_are_answered_in_order() {
    let queries = conversation(&[
        Query::MultiSet { entries: vec![(b"a", b"1"), (b"b", b"2")] },
        Query::CompareSet { key: b"a", expected: b"1", desired: b"3" },
        Query::MultiGet { keys: vec![b"b", b"a"] },
        Query::Delete { key: b"a" },
        Query::Delete { key: b"a" },
        Query::CountKeys,
        Query::Wait { keys: vec![b"a"] },
        Query::CancelWait,
        Query::Wait { keys: vec![b"b"] },
        Query::CancelWait,
    ]);
    let (zero, one) = (&0u64.to_le_bytes()[..], &1u64.to_le_bytes()[..]);
    let expected =
        [one, b"3", one, b"2", one, b"3", one, zero, one, &[CANCELLED, PRESENT, CANCELLED]].concat();

    let (_server, address) = serve(8);
    let mut replies = vec![0; expected.len()];
    say(address, &queries).read_exact(&mut replies).unwrap();
    assert_eq!(replies, expected);
}

#[test]
fn connections_that_break_the_protocol_are_dropped_alone() {
    let (_server, address) = serve(8);
    let client = connect(address);
    for bytes in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0; GREETING.len()],
        [&GREETING[..], &[200]].concat(),
        [&GREETING[..], &[1], &u64::MAX.to_le_bytes()].concat(),
        conversation(&[Query::Set { key: b"k", value: b"text" }, Query::Add { key: b"k", delta: 1 }]),
    ] {
        assert!(hung_up(say(address, &bytes)), "{bytes:?}");
        client.add("alive", 1).unwrap();
    }
}

#[test]
fn stalled_connections_delay_nobody_and_half_a_query_does_nothing() {
    let (_server, address) = serve(8);
    let client = connect(address);
    client.set("large", &vec![0; 1 << 20]).unwrap();
    assert!(client.check(&["large"]).unwrap());

    let _silent = say(address, b"");
    let mut deaf = say(address, &conversation(&[Query::MultiGet { keys: vec![b"/large"; 32] }]));
    deaf.read_exact(&mut [0]).unwrap();
    let query = conversation(&[Query::MultiSet { entries: vec![(b"/a", b"1"), (b"/b", b"2")] }]);
    let (start, end) = query.split_at(query.len() - 1);
    let mut truncated = say(address, start);

    assert!(!connect(address).check(&["a"]).unwrap());
    truncated.write_all(end).unwrap();
    assert!(client.wait(&["b"], LIMIT).unwrap());
}

#[tokio::test]
async fn a_connection_that_never_finishes_its_greeting_is_dropped() {
    let (mut near, far) = crate::fuzz::socket_pair();
    near.write_all(&GREETING[..2]).unwrap();
    let outcome = read_greeting(far, Duration::from_millis(5)).await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(hung_up(near));
}

#[test]
fn silent_connections_make_way_for_a_client() {
    let (_server, address) = serve(1);
    let mut silent: Vec<_> = (0..PendingHandshakes::CAPACITY).map(|_| say(address, b"")).collect();
    assert_eq!(connect(address).add("k", 1).unwrap(), 1);
    // Far less than the time that a greeting may take.
    silent[0].set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert!(hung_up(silent.swap_remove(0)));
}

#[test]
fn a_client_too_many_is_hung_up_on_until_another_leaves() {
    let (_server, address) = serve(2);
    let (first, second) = (connect(address), connect(address));
    assert!(TcpStore::connect(address, LIMIT).is_err());
    drop(first);
    assert_eq!(second.add("k", 1).unwrap(), 1);
    assert!(crate::deadline::Deadline::after(LIMIT).pauses().any(|pause| {
        std::thread::sleep(pause);
        TcpStore::connect(address, LIMIT).is_ok()
    }));
}

#[test]
fn closing_or_dropping_the_server_fails_its_waiting_clients() {
    for close in [true, false] {
        let (server, address) = serve(1);
        let waiter = connect(address);
        let waiter = std::thread::spawn(move || waiter.wait(&["never"], LIMIT));
        if close {
            block_on(server.close())
        } else {
            drop(server)
        }
        assert!(waiter.join().unwrap().is_err());
    }
}

#[test]
fn a_full_store_hangs_up_on_a_writer() {
    let (_server, address) = serve(8);
    let (client, value) = (connect(address), vec![0; 8 << 20]);
    (0..32).for_each(|_| client.append("log", &value).unwrap());
    assert!(client.add("count", 1).is_err());
    assert!(client.check(&["log"]).unwrap());
}
