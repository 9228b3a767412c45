//! Two striped streams, over loopback.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use collectix_core::connection::Ending;
use metrics::Counter;

use super::run_header::RunHeader;
use crate::fuzz::socket_pair;
use crate::transport::resumable::fuzz::Encoder;
use crate::transport::resumable::{Connection, MAX_RECORD, RailId, ResumableStream};
use crate::transport::stream::MaybeTlsStream;

fn connection(socket: tokio::net::TcpStream, striping: Option<u64>) -> Connection {
    Connection { striping, ..Connection::new(MaybeTlsStream { socket, session: None }, 0) }
}

fn connections(striping: Option<u64>) -> [Connection; 2] {
    let (near, far) = socket_pair();
    near.set_nonblocking(true).unwrap();
    [tokio::net::TcpStream::from_std(near).unwrap(), far].map(|socket| connection(socket, striping))
}

fn attach(streams: &[ResumableStream; 2], striping: u64) {
    streams.iter().zip(connections(Some(striping))).for_each(|(stream, end)| stream.attach(end));
}

/// Returns the count of the bytes that are sent on the new rail.
fn add_rail(streams: &[ResumableStream; 2], id: RailId) -> Arc<AtomicU64> {
    let sent = Arc::new(AtomicU64::new(0));
    for (stream, end) in streams.iter().zip(connections(None)) {
        stream.lock().add_rail(id, end, Counter::from_arc(Arc::clone(&sent)));
        stream.lock().open_rail(id);
    }
    sent
}

/// A stream whose ordering connection and rail 0 the test writes to itself.
fn receiver() -> (ResumableStream, [TcpStream; 2]) {
    let (stream, [ordering, rail]) = (ResumableStream::for_data(false), [(); 2].map(|()| socket_pair()));
    stream.attach(connection(ordering.1, Some(1)));
    stream.lock().add_rail(RailId { striping: 1, number: 0 }, connection(rail.1, None), Counter::noop());
    (stream, [ordering.0, rail.0])
}

async fn read_until_failure(stream: &ResumableStream) -> (Vec<u8>, Ending) {
    let mut all = Vec::new();
    loop {
        let mut piece = [0; 100];
        let len = stream.lock().read(&mut piece, 100);
        all.extend(&piece[..len]);
        if let Some(ending) = stream.lock().failure().take() {
            return (all, ending);
        }
        tokio::time::timeout(Duration::from_secs(30), stream.ready(false)).await.unwrap();
    }
}

#[tokio::test]
async fn bytes_arrive_in_order_while_rails_are_added_and_the_connections_replaced() {
    let pattern = Vec::from_iter((0..MAX_RECORD + 251).map(|index| (index % 251) as u8));
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let streams = [(); 2].map(|()| ResumableStream::for_data(seed % 2 == 0));
        let (mut id, mut written, mut read, mut rails) =
            (RailId { striping: 0, number: 0 }, 0, 0, Vec::new());
        attach(&streams, id.striping);
        for step in 0.. {
            let len = [1, 11, 100, 5000, 20_000, 70_000, MAX_RECORD][random.usize(..7)];
            match random.u8(..40) {
                _ if step >= 600 && read == written => break,
                0 if step < 600 => {
                    id = RailId { striping: id.striping + 1, number: 0 };
                    attach(&streams, id.striping);
                }
                1..5 if step < 600 => {
                    id.number += 1;
                    rails.push(add_rail(&streams, id));
                }
                5..18 if step < 600 => {
                    streams[0].lock().write([&pattern[written % 251..][..len], &[]]);
                    written += len;
                }
                0..26 => _ = streams[0].lock().flush(),
                _ => {
                    let mut target = vec![0; len];
                    let len = streams[1].lock().read(&mut target, random.usize(1..=len));
                    assert!(target[..len] == pattern[read % 251..][..len], "seed {seed}");
                    read += len;
                    let received = streams[1].lock().position().received;
                    streams[0].lock().acknowledge(received);
                }
            }
            assert!(streams.iter().all(|stream| stream.lock().failure().is_none()), "seed {seed}");
        }
        assert!(rails.iter().filter(|sent| sent.load(Relaxed) > 0).count() > 10, "seed {seed}");
    }
}

#[tokio::test]
async fn a_rail_of_an_earlier_connection_is_not_taken() {
    let streams = [(); 2].map(|()| ResumableStream::for_data(true));
    attach(&streams, 2);
    let [stale, current] = [1, 2].map(|striping| add_rail(&streams, RailId { striping, number: 0 }));
    streams[0].lock().write([&[0; 20_000], &[]]);
    streams[0].lock().flush();
    assert!(stale.load(Relaxed) == 0 && current.load(Relaxed) > 0);
}

#[tokio::test]
async fn what_was_sent_before_a_rail_ended_is_read() {
    let (stream, [mut ordering, mut rail]) = receiver();
    let record = Encoder::new(false).encode(b"first");
    ordering.write_all(&[RunHeader::encode(0, record.len()), RunHeader::encode(0, 9)].concat()).unwrap();
    rail.write_all(&record).unwrap();
    rail.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_until_failure(&stream).await, (b"first".to_vec(), Ending::Finished));
}

#[tokio::test]
async fn a_flipped_bit_in_a_header_and_an_unknown_rail_are_damage() {
    let flipped = |bit: usize| {
        let mut bytes = RunHeader::encode(0, 40);
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    };
    for header in (0..8 * RunHeader::SIZE).map(flipped).chain([RunHeader::encode(1, 40)]) {
        let (stream, [mut ordering, mut rail]) = receiver();
        rail.write_all(&Encoder::new(false).encode(b"12345678")).unwrap();
        ordering.write_all(&header).unwrap();
        assert_eq!(read_until_failure(&stream).await, (Vec::new(), Ending::Damaged));
    }
}
