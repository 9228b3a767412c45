//! The messages between the root and its clients, and how a store carries them.
//!
//! A client appends its message to one log, and waits for the reply under a key made from the message's request
//! id. The root believes only messages that carry its run id. Both ids are random, so nothing that an earlier run
//! left in the store is mistaken for this run's. Both are covered by a MAC, so only the job's members can write them.
//!
//! Ranks of different versions must be able to tell each other so. Every version therefore keeps the keys, the
//! [`Envelope`] and its MAC, and the encoding of `Hello`, `CannotListen`, `SendClaim` and `Failed`.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::registry::{Claim, JoinError};
use super::version::Version;
use crate::codec;
use crate::secret::{Mac, Nonce, Secret};
use crate::store::Store;
use crate::transport::directory::PeerInfo;

const LOG: &str = "collectix/letters";
const ROOT: &str = "collectix/chair";
const TO_ROOT: &str = "letter to rank 0";
const FROM_ROOT: &str = "letter from rank 0";
/// The first release reads no message that is marked otherwise.
const ENVELOPE_FORMAT: [u8; 8] = *b"cllctx\0\x01";
/// The most keys in one request.
const BATCH: usize = 4096;

/// What a client sends.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ClientMessage {
    Hello,
    Claim(Claim),
    PeerInfo(PeerInfo),
    CannotListen(String),
    GaveUp(Duration),
}

/// What rank 0 answers.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RootMessage {
    /// Asks for a claim, under the run id of this reply.
    SendClaim,
    /// Every rank has arrived. Asks the client to listen, and to send its addresses.
    Listen(Placement),
    Formed,
    Failed(JoinError),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Placement {
    OneMachine,
    /// `store` is where some rank reached the store from another machine.
    Spread {
        store: Option<IpAddr>,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct EnvelopeHeader {
    format: [u8; 8],
    pub run_id: Nonce,
    pub request_id: Nonce,
    pub from: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Envelope {
    pub header: EnvelopeHeader,
    /// The message, and then the sender's version. The first release sends no version, and ignores one.
    body: Vec<u8>,
    mac: Mac,
}

/// Why a message cannot be read.
pub(super) enum Unreadable {
    Token,
    Version(Version),
    Malformed,
}

pub(super) struct StoreChannel {
    pub store: Arc<dyn Store>,
    pub secret: Secret,
    pub rank: usize,
    /// The root's run id, as far as this rank knows it.
    pub run_id: Nonce,
}

/// A client's side.
impl StoreChannel {
    pub fn send(&self, request_id: Nonce, message: &ClientMessage) -> io::Result<()> {
        self.store.append(LOG, &self.write(TO_ROOT, request_id, message))
    }

    pub fn collect(&self, request_id: Nonce, wait: Duration) -> io::Result<Option<Envelope>> {
        let key = reply_key(&request_id);
        if !self.store.wait(&[&key], wait)? {
            return Ok(None);
        }
        let bytes = self.store.get(&key)?.unwrap_or_default();
        // An error is ignored: once the root sees the key gone, it may close the store before the store confirms.
        let _ = self.store.delete(&key);
        let envelope: Envelope = codec::decode(&mut &bytes[..]).map_err(|_| foreign_data())?;
        if envelope.header.request_id == request_id { Ok(Some(envelope)) } else { Err(foreign_data()) }
    }

    /// The ranks that have a message in the log. An earlier run that was killed may have left some of them.
    pub fn senders(&self) -> io::Result<HashSet<usize>> {
        let envelopes = envelopes(&self.store.get(LOG)?.unwrap_or_default())?;
        Ok(envelopes.iter().map(|envelope| envelope.header.from).chain([self.rank]).collect())
    }

    pub fn read_reply(&self, envelope: &Envelope) -> Result<RootMessage, Unreadable> {
        self.read(FROM_ROOT, envelope)
    }
}

/// The root's side.
impl StoreChannel {
    pub fn claim_root(&self) -> io::Result<()> {
        self.store.set(ROOT, &self.run_id)
    }

    /// Returns the messages that follow `seen` in the log, and updates `seen`. Returns nothing if another process
    /// has since claimed to be the root.
    pub fn fetch(&self, seen: &mut Vec<u8>) -> io::Result<Option<Vec<Envelope>>> {
        let mut values = self.store.multi_get(&[ROOT, LOG])?.into_iter().map(Option::unwrap_or_default);
        if values.next().is_none_or(|root| root != self.run_id) {
            return Ok(None);
        }
        let old = std::mem::replace(seen, values.next().unwrap_or_default());
        envelopes(seen.strip_prefix(&old[..]).unwrap_or(seen)).map(Some)
    }

    pub fn read_request(&self, envelope: &Envelope) -> Result<ClientMessage, Unreadable> {
        self.read(TO_ROOT, envelope)
    }

    pub fn answer(&self, request_ids: &[Nonce], answer: &RootMessage) -> io::Result<()> {
        request_ids.chunks(BATCH).try_for_each(|request_ids| {
            let write = |request_id| (reply_key(request_id), self.write(FROM_ROOT, *request_id, answer));
            let envelopes: Vec<_> = request_ids.iter().map(write).collect();
            self.store
                .multi_set(&Vec::from_iter(envelopes.iter().map(|(key, envelope)| (&key[..], &envelope[..]))))
        })
    }

    pub fn is_collected(&self, request_id: &Nonce) -> io::Result<bool> {
        Ok(!self.store.check(&[&reply_key(request_id)])?)
    }

    /// Empties the log, unless it has a message beyond `seen`. That one is for the next run to answer.
    pub fn clear(&self, seen: &[u8]) {
        // A log that stays does no harm.
        let _ = self.store.compare_set(LOG, seen, &[]);
    }
}

impl StoreChannel {
    fn write(&self, purpose: &str, request_id: Nonce, content: &impl Serialize) -> Vec<u8> {
        let header =
            EnvelopeHeader { format: ENVELOPE_FORMAT, run_id: self.run_id, request_id, from: self.rank };
        let body = [codec::encode(content), codec::encode(&Version::own())].concat();
        codec::encode(&Envelope { header, mac: self.secret.sign(purpose, &(header, &body)), body })
    }

    fn read<T: DeserializeOwned>(&self, purpose: &str, envelope: &Envelope) -> Result<T, Unreadable> {
        let Envelope { header, body, mac } = envelope;
        if !self.secret.verify(mac, purpose, &(header, body)) {
            return Err(Unreadable::Token);
        }
        let mut rest = &body[..];
        // This passes over the message even if it cannot decode it.
        let message = codec::decode(&mut rest);
        match codec::decode(&mut rest).unwrap_or_else(|_| Version::first()) {
            version if version == Version::own() => message.map_err(|_| Unreadable::Malformed),
            version => Err(Unreadable::Version(version)),
        }
    }
}

fn envelopes(mut log: &[u8]) -> io::Result<Vec<Envelope>> {
    std::iter::from_fn(|| (!log.is_empty()).then(|| codec::decode(&mut log).map_err(|_| foreign_data())))
        .collect()
}

fn reply_key(request_id: &Nonce) -> String {
    format!("collectix/answer/{}", hex::encode(request_id))
}

fn foreign_data() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "something else has written to its keys under collectix/")
}
