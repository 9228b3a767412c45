//! Cuts a stream of frames anywhere, and reads it in every way that the engine does.

use std::io::Write;

use collectix_core::frame::{GroupId, Header, Kind};
use collectix_core::link::Link;
use collectix_core::signature::{Method, Signature};

use super::TcpLink;
use crate::fuzz::{RUNTIME, socket_pair};

/// No more is written ahead of the reader than any kernel takes without blocking.
const AHEAD: usize = 32 << 10;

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

    let (mut near, far) = RUNTIME.with(|runtime| runtime.block_on(async { socket_pair() }));
    let mut link =
        TcpLink::new(crate::transport::stream::MaybeTlsStream { socket: far, session: None }).unwrap();
    // The reader is at `read`, in a frame that ends at `end`.
    let (mut written, mut read, mut end) = (0, 0, None);
    // The input may choose to move nothing for ever, so after a while everything is moved.
    for step in 0.. {
        let mut choose = |among: &[usize]| if step < 400 { choose(among) } else { among[0] };
        let cut = (written + choose(&[AHEAD, 0, 1, 7, 43, 45, 500])).min(read + AHEAD).min(stream.len());
        near.write_all(&stream[written..cut]).unwrap();
        written = cut;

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
