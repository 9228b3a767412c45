//! Letters between rank 0 and the others, carried by a store.
//!
//! A guest appends its letter to one log, and waits for the answer under the letter's own ticket. Rank 0
//! believes only letters that bear the number of its meeting. Both are random, so nothing that an earlier
//! run left in the store passes for either, and both are under the seal, so only the job's members write them.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::roll::{Claim, Refusal};
use crate::codec;
use crate::secret::{Nonce, Seal, Secret};
use crate::store::Store;
use crate::transport::auth::PREAMBLE;
use crate::transport::directory::PeerInfo;

const LOG: &str = "collectix/letters";
const CHAIR: &str = "collectix/chair";
const TO_CHAIR: &str = "letter to rank 0";
const FROM_CHAIR: &str = "letter from rank 0";
/// The most keys in one request.
const BATCH: usize = 4096;

/// What a guest says.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Word {
    Knock,
    Claim(Claim),
    PeerInfo(PeerInfo),
    CannotListen(String),
    GaveUp(Duration),
}

/// What rank 0 answers.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    /// Asks for a claim, under this letter's meeting.
    Invited,
    /// All are here. Asks for a card.
    Listen(Layout),
    Formed,
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Layout {
    OneMachine,
    /// `store` is where some rank reached the store from another machine.
    Spread {
        store: Option<IpAddr>,
    },
}

/// Every version must keep this shape and its seal, so that versions can tell each other apart.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Heading {
    pub version: [u8; 8],
    pub meeting: Nonce,
    pub ticket: Nonce,
    pub from: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Letter {
    pub heading: Heading,
    body: Vec<u8>,
    seal: Seal,
}

/// Why a letter cannot be read.
pub(super) enum Foreign {
    Token,
    Version,
}

pub(super) struct Post {
    pub store: Arc<dyn Store>,
    pub secret: Secret,
    pub rank: usize,
    /// The meeting that letters are written for.
    pub meeting: Nonce,
}

/// A guest's side.
impl Post {
    pub fn send(&self, ticket: Nonce, word: &Word) -> io::Result<()> {
        self.store.append(LOG, &self.write(TO_CHAIR, ticket, word))
    }

    pub fn collect(&self, ticket: Nonce, patience: Duration) -> io::Result<Option<Letter>> {
        let key = pigeonhole(&ticket);
        if !self.store.wait(&[&key], patience)? {
            return Ok(None);
        }
        let bytes = self.store.get(&key)?.unwrap_or_default();
        // Only tidiness, and once rank 0 has seen it done the store may close before it confirms.
        let _ = self.store.delete(&key);
        let letter: Letter = codec::decode(&mut &bytes[..]).map_err(|_| junk())?;
        if letter.heading.ticket == ticket { Ok(Some(letter)) } else { Err(junk()) }
    }

    pub fn read_answer(&self, letter: &Letter) -> Result<Answer, Foreign> {
        self.read(FROM_CHAIR, letter)
    }
}

/// Rank 0's side.
impl Post {
    pub fn take_chair(&self) -> io::Result<()> {
        self.store.set(CHAIR, &self.meeting)
    }

    /// The letters beyond `seen`, to which they are added. Nothing, if another rank 0 has taken the chair.
    pub fn fetch(&self, seen: &mut Vec<u8>) -> io::Result<Option<Vec<Letter>>> {
        let mut values = self.store.multi_get(&[CHAIR, LOG])?.into_iter().map(Option::unwrap_or_default);
        if values.next().is_none_or(|chair| chair != self.meeting) {
            return Ok(None);
        }
        let old = std::mem::replace(seen, values.next().unwrap_or_default());
        let mut new = seen.strip_prefix(&old[..]).unwrap_or(seen);
        let letters =
            std::iter::from_fn(|| (!new.is_empty()).then(|| codec::decode(&mut new).map_err(|_| junk())));
        letters.collect::<io::Result<_>>().map(Some)
    }

    pub fn read_word(&self, letter: &Letter) -> Result<Word, Foreign> {
        self.read(TO_CHAIR, letter)
    }

    pub fn answer(&self, tickets: &[Nonce], answer: &Answer) -> io::Result<()> {
        tickets.chunks(BATCH).try_for_each(|tickets| {
            let write = |ticket| (pigeonhole(ticket), self.write(FROM_CHAIR, *ticket, answer));
            let letters: Vec<_> = tickets.iter().map(write).collect();
            self.store.multi_set(&Vec::from_iter(letters.iter().map(|(key, letter)| (&key[..], &letter[..]))))
        })
    }

    pub fn is_collected(&self, ticket: &Nonce) -> io::Result<bool> {
        Ok(!self.store.check(&[&pigeonhole(ticket)])?)
    }

    /// Empties the log, unless it has a letter beyond `seen`, which is for the next meeting to answer.
    pub fn clear(&self, seen: &[u8]) {
        // A log that stays does no harm.
        let _ = self.store.compare_set(LOG, seen, &[]);
    }
}

impl Post {
    fn write(&self, purpose: &str, ticket: Nonce, content: &impl Serialize) -> Vec<u8> {
        let heading = Heading { version: PREAMBLE, meeting: self.meeting, ticket, from: self.rank };
        let body = codec::encode(content);
        codec::encode(&Letter { heading, seal: self.secret.seal(purpose, &(heading, &body)), body })
    }

    fn read<T: DeserializeOwned>(&self, purpose: &str, letter: &Letter) -> Result<T, Foreign> {
        let Letter { heading, body, seal } = letter;
        if !self.secret.made(seal, purpose, &(heading, body)) {
            return Err(Foreign::Token);
        }
        codec::decode(&mut &body[..]).ok().filter(|_| heading.version == PREAMBLE).ok_or(Foreign::Version)
    }
}

fn pigeonhole(ticket: &Nonce) -> String {
    format!("collectix/answer/{}", hex::encode(ticket))
}

fn junk() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "something else has written to its keys under collectix/")
}
