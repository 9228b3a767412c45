//! Cuts a stream of frames anywhere, and reads it in every way that the engine does.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;

use collectix_core::frame::{GroupId, Header, Kind};
use collectix_core::link::Link;
use collectix_core::signature::{Method, Signature};

use super::TcpLink;
use crate::fuzz::{RUNTIME, socket_pair};
use crate::telemetry::LinkMeters;
use crate::transport::resumable::fuzz::Encoder;
use crate::transport::resumable::{Connection, ResumableStream};
use crate::transport::stream::MaybeTlsStream;

/// No more is written ahead of the reader than any kernel takes without blocking.
const AHEAD: usize = 32 << 10;

/// The far end of a link, which passes the bytes of its records on as slowly as a test wants.
pub(super) struct Relay {
    encoder: Encoder,
    wire: VecDeque<u8>,
    socket: TcpStream,
}

impl Relay {
    pub fn new(has_checksums: bool) -> (Self, TcpLink) {
        let (socket, far) = RUNTIME.with(|runtime| runtime.block_on(async { socket_pair() }));
        let stream = Arc::new(ResumableStream::for_data(has_checksums));
        stream.attach(connection(far));
        (
            Self { encoder: Encoder::new(has_checksums), wire: VecDeque::new(), socket },
            TcpLink::new(stream, LinkMeters::open("tcp", 0, 1)),
        )
    }

    /// Makes a record.
    pub fn write(&mut self, payload: &[u8]) {
        self.wire.extend(self.encoder.encode(payload));
    }

    pub fn waiting(&self) -> usize {
        self.wire.len()
    }

    pub fn pass(&mut self, limit: usize) {
        let bytes: Vec<u8> = self.wire.drain(..limit.min(self.waiting())).collect();
        self.socket.write_all(&bytes).unwrap();
    }
}

fn connection(socket: tokio::net::TcpStream) -> Connection {
    Connection::new(MaybeTlsStream { socket, session: None }, 0)
}

#[cfg(test)]
pub(super) fn attach_pair(streams: &[Arc<ResumableStream>; 2]) {
    let handle = RUNTIME.with(|runtime| runtime.handle().clone());
    let _context = handle.enter();
    let (near, far) = socket_pair();
    near.set_nonblocking(true).unwrap();
    streams[0].attach(connection(tokio::net::TcpStream::from_std(near).unwrap()));
    streams[1].attach(connection(far));
}

/// Sends good frames and then the input itself, and compares with a reading of the uncut stream.
pub fn tcp(input: &[u8]) {
    let mut choices = input.iter().copied().chain([u8::MAX]).cycle().map(usize::from);
    let mut choose = |among: &[usize]| among[choices.next().unwrap_or(0) % among.len()];
    let mut stream = Vec::new();
    for seq in 0..choose(&[0, 1, 3, 8]) {
        let len = choose(&[0, 1, 16, 32, 96, 1000, 16_320, 40_000]);
        let header = Header::new(Kind::Data, GroupId::WORLD, seq as u32, Signature::bare(Method::Barrier));
        stream.extend(Header { len: len as u32, ..header }.as_bytes());
        stream.extend((0..len).map(|index| ((index + seq) % 251) as u8));
    }
    stream.extend(input);

    let (mut relay, mut link) = Relay::new(choose(&[0, 1]) == 1);

    let mut records = stream.chunks(choose(&[AHEAD / 2, 500, 5000]));
    // The reader is at `read`, in a frame that ends at `end`.
    let (mut written, mut read, mut end) = (0, 0, None);
    // The input may choose to move nothing for ever, so after a while everything is moved.
    for step in 0.. {
        let mut choose = |among: &[usize]| if step < 400 { choose(among) } else { among[0] };

        if written < read + AHEAD / 2
            && let Some(record) = records.next()
        {
            relay.write(record);
            written += record.len();
        }
        relay.pass(choose(&[AHEAD, 0, 1, 7, 43, 45, 500]));

        let peeked = link.peek();
        if end.is_none() {
            let Some(expected) = stream[read..].first_chunk().map(Header::decode) else {
                return assert!(matches!(peeked, Ok(None)));
            };
            let Some(found) = peeked.transpose() else { continue };
            assert_eq!(found.map(|arrival| arrival.header), expected);
            let Ok(header) = expected else { return };
            read += Header::SIZE;
            end = Some(read + header.len as usize);
        }
        let remaining = peeked.unwrap().unwrap().remaining;
        assert_eq!(end, Some(read + remaining));

        let (wanted, unit) = (choose(&[1 << 16, 1, 32, 33, 64, 700, 20_000]), choose(&[1, 0, 2, 8, 32]));
        let moved = if unit > 0 && remaining.is_multiple_of(unit) {
            let mut target = vec![0; wanted.next_multiple_of(unit).min(remaining)];
            let landed = link.land(&mut target, unit);
            assert!(landed.is_multiple_of(unit));
            target[..landed].to_vec()
        } else {
            let payload = link.payload();
            let taken = payload[..wanted.min(payload.len())].to_vec();
            link.consume(taken.len());
            taken
        };
        assert!(stream[read..].starts_with(&moved));
        read += moved.len();
        if end.take_if(|end| *end == read).is_none() && read == stream.len() {
            return;
        }
    }
}
