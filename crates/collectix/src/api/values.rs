//! Collectives on data whose length only its owner knows. The lengths go first, as a stage of the
//! same call.

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Call;
use collectix_core::dtype::DType;
use collectix_core::layout::{Layout, Parts};
use collectix_core::operation::Buffers;
use collectix_core::signature::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use super::memory::{Sink, Source};
use crate::Work;
use crate::error::{Error, ErrorKind, Result};
use crate::progress::OwnedBuffers;
use collectix_core::operation::{self, Step};

/// The most that all ranks together may contribute, since peers decide how much is allocated.
const LIMIT: u64 = 4 << 30;

/// # Values
///
/// These move anything that serde can, as CBOR, up to 4 GiB in all. As in most formats, `Some(None)`
/// and `Some(())` arrive as `None`. They ignore a forced algorithm.
///
/// ```
/// let groups = collectix::local(2)?;
/// let works = [groups[0].all_gather_value(&"short".to_owned()), groups[1].all_gather_value(&"rather longer".to_owned())];
/// for work in works {
///     assert_eq!(work.wait()?, ["short", "rather longer"]);
/// }
/// # Ok::<(), collectix::Error>(())
/// ```
impl Group {
    /// Gives every rank the root's value. The others' is ignored, and may be `None`.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        value: Option<&V>,
        root: usize,
    ) -> Work<V> {
        let method = Method::BroadcastValue;
        let bytes = match value {
            _ if root != self.rank() => Ok(Vec::new()),
            Some(value) => encode(method, value),
            None => Err(Error::invalid(method, "the root has no value")),
        };
        let sender = self.world_rank(root).unwrap_or(root);
        self.pool(self.lengths(method, Broadcast, Some(root)), Broadcast, bytes, move |parts| {
            decode(method, sender, parts[0])
        })
    }

    /// Gives the root every rank's value, and the others an empty vector.
    #[track_caller]
    pub fn gather_value<V: Serialize + DeserializeOwned>(&self, value: &V, root: usize) -> Work<Vec<V>> {
        self.pool_values(Method::GatherValue, Gather, value, Some(root))
    }

    /// Gives every rank every rank's value.
    #[track_caller]
    pub fn all_gather_value<V: Serialize + DeserializeOwned>(&self, value: &V) -> Work<Vec<V>> {
        self.pool_values(Method::AllGatherValue, AllGather, value, None)
    }

    #[track_caller]
    fn pool_values<V: Serialize + DeserializeOwned>(
        &self,
        method: Method,
        collective: Collective,
        value: &V,
        root: Option<usize>,
    ) -> Work<Vec<V>> {
        let roster = std::sync::Arc::clone(&self.member.roster);
        self.pool(self.lengths(method, collective, root), collective, encode(method, value), move |parts| {
            parts.iter().enumerate().map(|(rank, part)| decode(method, roster.peer(rank), part)).collect()
        })
    }

    /// The stage that tells every rank the lengths.
    pub(super) fn lengths(
        &self,
        method: Method,
        collective: Collective,
        root: Option<usize>,
    ) -> Result<Call> {
        let (first, layout) =
            if collective == Broadcast { (Broadcast, Layout::Flat(1)) } else { (AllGather, Layout::Even(1)) };
        let draft = self.draft(first).named(method);
        root.into_iter()
            .fold(draft, |draft, root| draft.root(root))
            .call(DType::U64, layout)
            .map(Call::with_stages)
    }

    /// Runs `lengths`, then moves the bytes by `collective`, then gives `conclude` what came here.
    #[track_caller]
    pub(super) fn pool<T>(
        &self,
        lengths: Result<Call>,
        collective: Collective,
        own: Result<Vec<u8>>,
        conclude: impl FnOnce(Vec<&[u8]>) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let (call, own) = match (lengths, own) {
            (Ok(call), Ok(own)) => (call, own),
            (Err(error), _) | (_, Err(error)) => return Work::ready(Err(error)),
        };
        let signature = call.signature();
        let root = (collective != AllGather).then_some(signature.root as usize);
        let pool = Pool {
            has_begun: false,
            collective,
            method: signature.method().expect("the call was made here"),
            root,
            rank: self.rank(),
            own_length: [own.len() as u64],
            lengths: vec![own.len() as u64; if collective == Broadcast { 1 } else { self.size() }],
            own,
            all: None,
        };
        self.automatic().start(Ok(call), pool, |pool, result| result.and_then(|_| conclude(pool.parts()?)))
    }
}

struct Pool {
    has_begun: bool,
    collective: Collective,
    method: Method,
    root: Option<usize>,
    rank: usize,
    own_length: [u64; 1],
    lengths: Vec<u64>,
    own: Vec<u8>,
    /// Present from the second stage on.
    all: Option<Vec<u8>>,
}

impl Pool {
    fn total(&self) -> u64 {
        self.lengths.iter().fold(0, |total, &length| total.saturating_add(length))
    }

    fn is_root(&self) -> bool {
        self.root == Some(self.rank)
    }

    fn receives(&self) -> bool {
        self.collective != Gather || self.is_root()
    }

    fn parts(&self) -> Result<Vec<&[u8]>> {
        let Some(mut rest) = self.all.as_deref() else {
            let why = format!(
                "{}: the ranks have {} bytes in all, and the limit is {LIMIT}",
                self.method,
                self.total()
            );
            return Err(Error::new(ErrorKind::InvalidData, why));
        };
        let lengths = self.lengths.iter().filter(|_| self.receives());
        Ok(lengths.map_while(|&length| rest.split_off(..length as usize)).collect())
    }
}

impl OwnedBuffers for Pool {
    fn stages(&mut self) -> Option<&mut dyn operation::Stages> {
        Some(self)
    }
}

impl operation::Stages for Pool {
    fn step(&mut self) -> Step {
        if std::mem::replace(&mut self.has_begun, true) {
            self.next_stage().map_or(Step::Done, Step::Run)
        } else {
            Step::Begin
        }
    }
}

impl Buffers for Pool {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let (input_at, output_at) = (input_at.unwrap_or(0), output_at.unwrap_or(0));
        match &mut self.all {
            None => (self.own_length.read_from(input_at), self.lengths.write_from(output_at)),
            Some(all) => (self.own.read_from(input_at), all.write_from(output_at)),
        }
    }
}

impl Pool {
    fn next_stage(&mut self) -> Option<Call> {
        // Some algorithms hand a rank its own length back, and a false one would overrun its bytes.
        if self.collective != Broadcast {
            self.lengths[self.rank] = self.own_length[0];
        }
        // All ranks see the same lengths, so all stop here or none does.
        let total =
            usize::try_from(self.total()).ok().filter(|_| self.all.is_none() && self.total() <= LIMIT)?;
        let layout = match self.collective {
            Broadcast => Layout::Flat(total),
            _ => Layout::Uneven(Parts::new(self.lengths.iter().map(|&length| length as usize))?),
        };
        self.all = Some(match self.collective {
            Broadcast if self.is_root() => std::mem::take(&mut self.own),
            _ => vec![0; if self.receives() { total } else { 0 }],
        });
        let call = Call::new(self.collective, DType::U8, layout).named(self.method);
        Some(self.root.into_iter().fold(call, Call::rooted))
    }
}

fn encode(method: Method, value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match ciborium::into_writer(value, &mut bytes) {
        Ok(()) => Ok(bytes),
        Err(error) => Err(Error::invalid(method, format!("the value cannot be serialised: {error}"))),
    }
}

pub(super) fn decode<V: DeserializeOwned>(method: Method, sender: usize, bytes: &[u8]) -> Result<V> {
    ciborium::from_reader(bytes).map_err(|error| {
        let why = match error {
            ciborium::de::Error::Semantic(_, why) => why,
            other => other.to_string(),
        };
        let message =
            format!("{method}: the value of rank {sender} is not a {}: {why}", std::any::type_name::<V>());
        Error::new(ErrorKind::InvalidData, message).blaming(vec![sender])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_believes_no_peer_about_its_own_length() {
        let mut pool = Pool {
            has_begun: false,
            collective: AllGather,
            method: Method::AllGatherValue,
            root: None,
            rank: 1,
            own_length: [3],
            lengths: vec![5, 1000],
            own: vec![0; 3],
            all: None,
        };
        assert_eq!({ pool.next_stage().unwrap().signature().count }, 8);
    }
}
