//! Two queue pairs with no device. Writes arrive when the test says so, and a cut leaves them in any state.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::super::cache::{Cache, Pinned};
use super::super::link::Connected;
use super::super::ring::Rings;
use super::super::sender::QUEUE_DEPTH;
use super::super::wire::Wire;
use super::LAYOUT;
use crate::platform::verbs::{Completion, RemoteMemory, WorkRequest};

pub(super) struct Network(Mutex<State>);

struct State {
    ends: [End; 2],
    random: fastrand::Rng,
    is_cut: bool,
}

struct End {
    memory: Arc<MmapRaw>,
    posted: VecDeque<WorkRequest>,
    completions: Vec<Completion>,
    has_failed: bool,
}

struct FakeWire(Arc<Network>, usize);

pub(super) fn locate(mapping: &MmapRaw) -> RemoteMemory {
    RemoteMemory { address: mapping.as_ptr().expose_provenance() as u64, key: 1 }
}

impl Network {
    pub fn connect(seed: u64) -> (Arc<Self>, [Connected; 2]) {
        let [(first, a), (second, b)] = [(); 2].map(|()| Rings::new(LAYOUT).unwrap());
        let peers = [locate(&b), locate(&a)];
        let ends = [a, b].map(|memory| End {
            memory,
            posted: VecDeque::new(),
            completions: Vec::new(),
            has_failed: false,
        });
        let network =
            Arc::new(Self(Mutex::new(State { ends, random: fastrand::Rng::with_seed(seed), is_cut: false })));
        let cache = Cache::new(usize::MAX, |mapping| {
            Ok(Pinned { memory: locate(&mapping), region: Box::new(mapping) })
        });
        let connected = [(0, first), (1, second)].map(|(side, rings)| {
            let wire = Arc::new(FakeWire(Arc::clone(&network), side));
            Connected { wire, rings, peer: peers[side], cache: Arc::clone(&cache) }
        });
        (network, connected)
    }

    pub fn carry(&self) {
        let state = &mut *self.0.lock();
        for side in [0, 1] {
            for _ in 0..state.random.usize(..4) {
                let Some(write) = state.ends[side].posted.pop_front().filter(|_| !state.is_cut) else {
                    break;
                };
                state.copy(side, &write, write.from.len());
                state.ends[1 - side].completions.extend(write.immediate.map(Completion::Immediate));
                state.ends[side].completions.push(Completion::Written(write.id));
            }
        }
    }

    /// Each direction's next write is torn, or arrives unacknowledged, or is acknowledged and lost. One end learns of it.
    pub fn cut(&self) {
        let state = &mut *self.0.lock();
        for side in [0, 1] {
            let Some(write) = state.ends[side].posted.pop_front() else { continue };
            match state.random.usize(..3) {
                0 => state.copy(side, &write, write.from.len() / 2),
                1 => {
                    state.copy(side, &write, write.from.len());
                    state.ends[1 - side].completions.extend(write.immediate.map(Completion::Immediate));
                }
                _ => state.ends[side].completions.push(Completion::Written(write.id)),
            }
        }
        (state.is_cut, state.ends[state.random.usize(..2)].has_failed) = (true, true);
    }

    /// Gives an end a notice that its peer has not sent.
    pub fn forge(&self, side: usize, immediate: u32) {
        self.0.lock().ends[side].completions.push(Completion::Immediate(immediate));
    }
}

impl State {
    fn copy(&self, side: usize, write: &WorkRequest, len: usize) {
        let source = &self.ends[side].memory;
        assert!(write.from.end <= source.len());
        let target = std::ptr::with_exposed_provenance_mut::<u8>(write.to.address as usize);
        // SAFETY: the link under test names only the peer's rings and its live registrations, and no other thread uses them.
        unsafe { target.copy_from(source.as_ptr().add(write.from.start), len) };
    }
}

impl Wire for FakeWire {
    fn post(&self, request: WorkRequest) -> io::Result<()> {
        let ends = &mut self.0.0.lock().ends;
        ends[self.1].posted.push_back(request);
        let count = |end: &End, is_own| {
            end.completions
                .iter()
                .filter(|completion| matches!(completion, Completion::Written(_)) == is_own)
                .count()
        };
        let unpolled = count(&ends[self.1], true).max(count(&ends[1 - self.1], false));
        assert!(ends[self.1].posted.len() + unpolled <= QUEUE_DEPTH as usize, "a queue has overflowed");
        Ok(())
    }

    fn poll(&self, handle: &mut dyn FnMut(Completion)) -> io::Result<()> {
        let (completions, has_failed) = {
            let end = &mut self.0.0.lock().ends[self.1];
            (std::mem::take(&mut end.completions), end.has_failed)
        };
        completions.into_iter().for_each(handle);
        if has_failed { Err(io::Error::other("the network has been cut")) } else { Ok(()) }
    }

    fn watch(self: Arc<Self>) -> io::Result<BoxFuture<'static, ()>> {
        Ok(tokio::task::yield_now().boxed())
    }
}
