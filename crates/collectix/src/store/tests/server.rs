use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{bounded, connect, serve, socket_pair, use_every_verb};
use crate::store::protocol::{CANCELLED, GREETING, PRESENT, Query};
use crate::store::server::{ACCEPT_PAUSE, persist};
use crate::store::session::Session;

async fn say(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

fn conversation(queries: &[Query]) -> Vec<u8> {
    GREETING.into_iter().chain(queries.iter().flat_map(|query| query.encode().unwrap())).collect()
}

/// A hang-up reads as the end of the stream or as a reset, depending on the system.
async fn hung_up(mut stream: TcpStream) -> bool {
    stream.read_u8().await.is_err()
}

#[tokio::test]
async fn every_verb_of_the_client_is_served() {
    let (_server, address) = serve().await;
    bounded(use_every_verb(address)).await;
}

#[tokio::test]
async fn pipelined_queries_are_answered_in_order() {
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

    let (_server, address) = serve().await;
    let mut replies = vec![0; expected.len()];
    bounded(say(address, &queries).await.read_exact(&mut replies)).await.unwrap();
    assert_eq!(replies, expected);
}

#[tokio::test]
async fn connections_that_break_the_protocol_are_dropped_alone() {
    bounded(async {
        let (_server, address) = serve().await;
        let mut client = connect(address).await;
        for bytes in [
            b"GET / HTTP/1.1\r\n\r\n".to_vec(),
            vec![0; GREETING.len()],
            [&GREETING[..], &[200]].concat(),
            [&GREETING[..], &[1], &u64::MAX.to_le_bytes()].concat(),
            conversation(&[Query::Set { key: b"k", value: b"text" }, Query::Add { key: b"k", delta: 1 }]),
        ] {
            assert!(hung_up(say(address, &bytes).await).await, "{bytes:?}");
            client.add("alive", 1).await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn stalled_connections_delay_nobody_and_half_a_query_does_nothing() {
    bounded(async {
        let (_server, address) = serve().await;
        let mut client = connect(address).await;
        client.set("large", &vec![0; 1 << 20]).await.unwrap();
        assert!(client.check("large").await.unwrap());

        let _silent = say(address, b"").await;
        let mut deaf = say(address, &conversation(&[Query::MultiGet { keys: vec![b"/large"; 32] }])).await;
        deaf.read_u8().await.unwrap();
        let query = conversation(&[Query::MultiSet { entries: vec![(b"/a", b"1"), (b"/b", b"2")] }]);
        let (start, end) = query.split_at(query.len() - 1);
        let mut truncated = say(address, start).await;

        assert!(!connect(address).await.check("a").await.unwrap());
        truncated.write_all(end).await.unwrap();
        assert_eq!(client.get("b").await.unwrap(), b"2");
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_never_finishes_its_greeting_is_dropped() {
    let (mut near, far) = socket_pair().await;
    near.write_all(&GREETING[..2]).await.unwrap();
    let outcome = bounded(Session::new(0, Arc::default()).run(far, Duration::from_millis(5))).await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(bounded(hung_up(near)).await);
}

#[tokio::test]
async fn failures_to_accept_are_retried_after_a_pause() {
    let mut outcomes =
        vec![Ok(()), Err(io::Error::other("no descriptors")), Err(ErrorKind::OutOfMemory.into())];
    let start = Instant::now();
    bounded(persist(|| std::future::ready(outcomes.pop().unwrap()))).await;
    assert!(start.elapsed() >= 2 * ACCEPT_PAUSE);
}

#[tokio::test]
async fn closing_frees_the_port_at_once() {
    let (server, address) = serve().await;
    bounded(server.close()).await;
    // A blocking call, which gives the runtime no further turn.
    std::net::TcpListener::bind(address).unwrap();
}

#[tokio::test]
async fn closing_or_dropping_the_server_fails_its_waiting_clients() {
    for close in [true, false] {
        let (server, address) = serve().await;
        let mut client = bounded(connect(address)).await;
        let stop = async { if close { server.close().await } else { drop(server) } };
        let (value, ()) = bounded(async { tokio::join!(client.get("never"), stop) }).await;
        assert!(value.is_err());
    }
}

#[tokio::test]
async fn a_full_store_hangs_up_on_a_writer() {
    let (_server, address) = serve().await;
    let (mut client, value) = (connect(address).await, vec![0; 8 << 20]);
    bounded(async {
        for _ in 0..32 {
            client.append("log", &value).await.unwrap();
        }
        assert!(client.add("count", 1).await.is_err());
        assert!(connect(address).await.check("log").await.unwrap());
    })
    .await;
}
