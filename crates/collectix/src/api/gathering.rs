//! Collectives on bytes whose length only their owner knows. The ranks exchange the lengths first and then the bytes,
//! as two stages of one call.

use std::sync::Arc;

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Call;
use collectix_core::dtype::{DType, NoMemory, try_zeroed};
use collectix_core::fault::name_ranks;
use collectix_core::layout::{Layout, Parts};
use collectix_core::operation::{Buffers, Stages, Step};
use collectix_core::roster::Roster;
use collectix_core::signature::Method;

use super::Group;
use super::descriptor::Descriptor;
use super::memory::{Sink, Source};
use crate::Work;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::Runtime;
use crate::runtime::job::Job;
use crate::runtime::worker::{LARGE_BYTES, dispose};

/// The most that all ranks together may contribute, since peers decide how much is allocated.
const LIMIT: u64 = 4 << 30;
/// The length that a rank states if it could not make its bytes.
const FAILED: u64 = u64::MAX;

/// Why a rank could not make its bytes.
pub(super) enum EncodeError {
    /// Its value is at fault. The other ranks are told, and the group lives.
    Value(Error),
    NoMemory(NoMemory),
}

/// A rank's bytes.
pub(super) type Encoded = Result<Vec<u8>, EncodeError>;

/// Who gets whose bytes.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub method: Method,
    /// Broadcast, gather or all-gather.
    pub collective: Collective,
    pub root: Option<usize>,
}

impl Pattern {
    /// The first stage, which tells every rank the lengths.
    pub fn lengths_call(self, group: &Group) -> Result<Call> {
        let (collective, layout) = if self.collective == Broadcast {
            (Broadcast, Layout::Flat(1))
        } else {
            (AllGather, Layout::Even(1))
        };
        let call =
            Descriptor::of(collective).named(self.method).call(group, DType::U64, layout)?.with_stages();
        self.root
            .into_iter()
            .try_fold(call, |call, root| Ok(call.rooted(group.check_rank(self.method, "the root", root)?)))
    }
}

/// The buffers and the stages of such a call.
pub(super) struct Gathering {
    pattern: Pattern,
    roster: Arc<Roster>,
    runtime: Arc<dyn Runtime>,
    stage: Stage,
    /// Why this rank has no bytes.
    own_error: Option<Error>,
    own_length: [u64; 1],
    lengths: Vec<u64>,
    own: Vec<u8>,
    all: Vec<u8>,
}

enum Stage {
    Encoding(Job<Encoded>),
    Lengths,
    Allocating(Job<Result<Vec<u8>, NoMemory>>),
    Bytes,
}

impl Group {
    /// Starts `lengths`, once `own` has made this rank's bytes. `conclude` gets the call when it has succeeded.
    #[track_caller]
    pub(super) fn gather_bytes<T>(
        &self,
        pattern: Pattern,
        lengths: Call,
        own: Job<Encoded>,
        conclude: impl FnOnce(Gathering) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let gathering = Gathering {
            pattern,
            roster: Arc::clone(&self.member.roster),
            runtime: Arc::clone(self.member.rank.runtime()),
            stage: Stage::Encoding(own),
            own_error: None,
            own_length: [0],
            lengths: vec![0; if pattern.collective == Broadcast { 1 } else { self.size() }],
            own: Vec::new(),
            all: Vec::new(),
        };
        self.automatic().start(Ok(lengths), gathering, |gathering, result| {
            result.and_then(|_| gathering.check()).and_then(|()| conclude(gathering))
        })
    }
}

impl Gathering {
    /// How many bytes this rank has received.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// The bytes that this rank has received, each with the world rank of their owner.
    pub fn parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let mut rest = &self.all[..];
        self.stated()
            .filter(|_| self.receives())
            .map_while(move |(peer, len)| Some((peer, rest.split_off(..len as usize)?)))
    }

    /// The length that each contributing world rank has stated.
    fn stated(&self) -> impl Iterator<Item = (usize, u64)> {
        let first = self.pattern.root.filter(|_| self.pattern.collective == Broadcast).unwrap_or(0);
        (first..).zip(&self.lengths).map(|(rank, &len)| (self.roster.peer(rank), len))
    }

    fn total(&self) -> u64 {
        self.lengths.iter().fold(0, |total, &length| total.saturating_add(length))
    }

    fn is_root(&self) -> bool {
        self.pattern.root == Some(self.roster.rank)
    }

    fn receives(&self) -> bool {
        self.pattern.collective != Gather || self.is_root()
    }

    /// Explains a call that ended after the lengths.
    fn check(&self) -> Result<()> {
        let failed: Vec<usize> =
            self.stated().filter(|&(_, len)| len == FAILED).map(|(peer, _)| peer).collect();
        let (method, total) = (self.pattern.method, self.total());
        let message = match &self.own_error {
            _ if total <= LIMIT => return Ok(()),
            Some(error) => error.to_string(),
            None if failed.is_empty() => {
                format!("{method}: the ranks have {total} bytes in all, and the limit is {LIMIT}")
            }
            None => format!("{method}: {} could not serialise its value", name_ranks(&failed)),
        };
        Err(Error::new(ErrorKind::InvalidData, message).blaming(failed))
    }

    /// Makes room for the bytes, unless there are too many. All ranks see the same lengths, so all stop or none does.
    fn allocate(&mut self) -> Option<Job<Result<Vec<u8>, NoMemory>>> {
        // Some algorithms hand a rank its own length back, and a false one would overrun its bytes.
        if self.pattern.collective != Broadcast {
            self.lengths[self.roster.rank] = self.own_length[0];
        }
        let total = usize::try_from(self.total()).ok().filter(|_| self.total() <= LIMIT)?;
        Some(match self.pattern.collective {
            Broadcast if self.is_root() => Job::ready(Ok(std::mem::take(&mut self.own))),
            _ if !self.receives() => Job::ready(Ok(Vec::new())),
            _ if total < LARGE_BYTES => Job::ready(try_zeroed(total)),
            _ => Job::spawn(&self.runtime, move || try_zeroed(total)),
        })
    }

    fn bytes_call(&self) -> Call {
        let Pattern { method, collective, root } = self.pattern;
        let layout = match collective {
            Broadcast => Layout::Flat(self.all.len()),
            _ => Layout::Uneven(
                Parts::new(self.lengths.iter().map(|&len| len as usize))
                    .expect("the total is within the limit"),
            ),
        };
        root.into_iter().fold(Call::new(collective, DType::U8, layout).named(method), Call::rooted)
    }
}

impl Buffers for Gathering {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let (input_at, output_at) = (input_at.unwrap_or(0), output_at.unwrap_or(0));
        match self.stage {
            Stage::Bytes => (self.own.read_from(input_at), self.all.write_from(output_at)),
            _ => (self.own_length.read_from(input_at), self.lengths.write_from(output_at)),
        }
    }
}

impl Stages for Gathering {
    fn step(&mut self) -> Step {
        const WAITING: Step = Step::Waiting { on_device: false };
        match &mut self.stage {
            Stage::Encoding(job) => {
                match job.try_take() {
                    None => return WAITING,
                    Some(Ok(own)) => (self.own_length, self.own) = ([own.len() as u64], own),
                    Some(Err(EncodeError::NoMemory(lack))) => return Step::NoMemory(lack),
                    Some(Err(EncodeError::Value(error))) => {
                        (self.own_length, self.own_error) = ([FAILED], Some(error))
                    }
                }
                self.lengths.fill(self.own_length[0]);
                self.stage = Stage::Lengths;
                Step::Begin
            }
            Stage::Lengths => {
                let Some(job) = self.allocate() else { return Step::Done };
                self.stage = Stage::Allocating(job);
                self.step()
            }
            Stage::Allocating(job) => match job.try_take() {
                None => WAITING,
                Some(Err(lack)) => Step::NoMemory(lack),
                Some(Ok(all)) => {
                    (self.all, self.stage) = (all, Stage::Bytes);
                    Step::Run(self.bytes_call())
                }
            },
            Stage::Bytes => Step::Done,
        }
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        if self.own.len() + self.all.len() >= LARGE_BYTES {
            dispose([&mut self.own, &mut self.all].map(std::mem::take));
        }
    }
}

#[cfg(test)]
mod tests {
    use collectix_core::topology::Topology;

    use super::*;

    #[test]
    fn a_rank_believes_no_peer_about_its_own_length() {
        let group = crate::local(1).unwrap().remove(0);
        let mut gathering = Gathering {
            pattern: Pattern { method: Method::AllGatherValue, collective: AllGather, root: None },
            roster: Arc::new(Roster::world(1, Arc::new(Topology::one_host(2)))),
            runtime: Arc::clone(group.member.rank.runtime()),
            stage: Stage::Lengths,
            own_error: None,
            own_length: [3],
            lengths: vec![5, 1000],
            own: vec![0; 3],
            all: Vec::new(),
        };
        assert!(matches!(gathering.step(), Step::Run(call) if call.signature().bytes() == 8));
    }
}
