//! Decodes every kind of control message, and uses it as a rank would.

use std::net::Ipv4Addr;
use std::sync::Arc;

use collectix_core::notice::Notice;
use futures::executor::block_on;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Directory;
use super::directory::Card;
use super::rendezvous::{Arrival, Refusal, review};
use crate::codec;
use crate::link::control::Control;
use crate::link::handshake::{Greeting, PREAMBLE, Reply};
use crate::link::ring::Shape;

/// Reads the input as a message, as the body of one, and as edits to good ones. Nothing is dialled.
pub fn control(input: &[u8]) {
    let card =
        Card { address: (Ipv4Addr::LOCALHOST, 1).into(), key: 2, memory_domain: Some(3), core_domain: None };
    let arrival = |rank| codec::encode(&Arrival { version: PREAMBLE, rank, size: 2, must_share: true, card });
    let directory = codec::encode(&Control::Directory(Arc::new(Directory(vec![card; 3]))));
    try_all(input);
    try_all(&[&(input.len() as u32).to_le_bytes(), input].concat());
    for mut good in [[arrival(0), arrival(1)].concat(), directory] {
        for &[at, byte] in input.as_chunks().0.iter().take(4) {
            let at = usize::from(at) % good.len();
            good[at] = byte;
        }
        try_all(&good);
    }
}

fn try_all(mut bytes: &[u8]) {
    let _ = (read::<Greeting>(bytes), read::<Reply>(bytes), read::<Refusal>(bytes));
    match read(bytes) {
        Some(Control::Directory(directory)) => consult(&directory),
        Some(Control::Notice(Notice::Failed { fault, .. })) => drop((fault.to_string(), fault.culprits())),
        _ => {}
    }
    let arrivals: Vec<Arrival> = std::iter::from_fn(|| codec::decode(&mut bytes).ok()).collect();
    for size in 1..4 {
        if let Some(Ok(directory)) = review(&arrivals, size) {
            assert_eq!(directory.size(), size);
            consult(&directory);
        }
    }
}

/// A stream and a slice must read alike, and what was read must survive being passed on.
fn read<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let streamed = block_on(codec::read::<T>(&mut &*bytes, codec::LIMIT)).ok();
    let encoded = streamed.as_ref().map(codec::encode);
    assert_eq!(codec::decode::<T>(&mut &*bytes).ok().as_ref().map(codec::encode), encoded);
    assert!(encoded.is_none_or(|encoded| codec::decode::<T>(&mut &encoded[..]).is_ok()));
    streamed
}

fn consult(directory: &Directory) {
    assert_eq!(directory.topology().ranks(), directory.size());
    directory.job();
    for rank in 0..directory.size() {
        assert!(directory.rivals(rank) > 0);
        let route = directory.route(0, rank, Ipv4Addr::LOCALHOST.into(), false);
        assert!(route.neighbours.is_none_or(|ranks| Shape::among(ranks).bytes() < 2 << 20));
    }
}
