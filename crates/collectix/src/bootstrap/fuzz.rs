//! Decodes every kind of control message, and uses it as a rank would.

use std::sync::Arc;
use std::time::Duration;

use collectix_core::control::ControlMessage;
use futures::executor::block_on;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::messages::{ClientMessage, Envelope, RootMessage};
use super::registry::{Claim, Registry};
use crate::codec;
use crate::net::{Endpoint, LOOPBACK};
use crate::transport::control::Packet;
use crate::transport::directory::{Directory, PeerInfo, Route};
use crate::transport::handshake::{Hello, Reply};
use crate::transport::shm::RingLayout;

/// Reads the input as a message, as the body of one, and as edits to good ones. Nothing is dialled.
pub fn control(input: &[u8]) {
    let endpoint = Endpoint { machine: 4, addresses: vec![LOOPBACK], port: 1, is_on_loopback: true };
    let info = PeerInfo {
        endpoint,
        rails: Default::default(),
        key: 2,
        memory_domain: Some(3),
        core_domain: None,
        cores: 1,
        node: Some(5),
    };
    let messages = [ClientMessage::Claim(claim()), ClientMessage::PeerInfo(info.clone())];
    let messages = messages
        .iter()
        .flat_map(|message| [0_usize, 1].map(|rank| codec::encode(&(rank, message))))
        .flatten()
        .collect();
    let directory = codec::encode(&Packet::Directory(Arc::new(Directory::new(vec![info; 3]))));
    try_all(input);
    try_all(&[&(input.len() as u32).to_le_bytes(), input].concat());
    for mut good in [messages, directory] {
        for &[at, byte] in input.as_chunks().0.iter().take(4) {
            let at = usize::from(at) % good.len();
            good[at] = byte;
        }
        try_all(&good);
    }
}

fn try_all(mut bytes: &[u8]) {
    let _ = (read::<Hello>(bytes), read::<Reply>(bytes), read::<Envelope>(bytes), read::<RootMessage>(bytes));
    match read(bytes) {
        Some(Packet::Directory(directory)) => consult(&directory),
        Some(Packet::Message(ControlMessage::Failed { fault, .. })) => {
            drop((fault.to_string(), fault.culprits()))
        }
        _ => {}
    }
    let mut registry = Registry::new(claim(), None);
    while let Ok((rank, message)) = codec::decode(&mut bytes) {
        match message {
            ClientMessage::Claim(claim) => drop((registry.check_job(&claim), registry.admit(rank, claim))),
            ClientMessage::PeerInfo(info) => {
                registry.add_info(rank, info).map(Arc::new).iter().for_each(consult)
            }
            _ => registry.note_wrong_token(rank),
        }
    }
    registry.timeout_error(Duration::MAX);
}

fn claim() -> Claim {
    let (who, store, memory_domain) = (String::new(), Some(LOOPBACK), Some(3));
    Claim {
        size: 2,
        job: None,
        who,
        machine: 4,
        store,
        memory_domain,
        must_share: true,
        uses_tls: false,
        expects_newcomers: false,
        topology: None,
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

fn consult(directory: &Arc<Directory>) {
    for network in [None, Some(Arc::default())] {
        assert_eq!(directory.topology(network).ranks(), directory.size());
    }
    directory.job();
    for (rank, _) in directory.members() {
        assert!(
            directory.size() > 1
                || directory.is_oversubscribed(rank) == (directory.get(rank).unwrap().cores == 0)
        );
        Route { directory: Arc::clone(directory), from: rank, to: rank, links: Default::default() }
            .addresses();
        assert!(RingLayout::among(directory.ranks_sharing_memory_with(rank)).bytes() < 2 << 20);
    }
}
