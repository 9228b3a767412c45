//! NCCL's rules, between two members that one thread drives unless a test says otherwise.

mod ending;
mod jobs;
mod kernels;

use std::thread::{self, JoinHandle};

use crate::raw::*;

const OLD: &[(&str, &str)] = &[("HIP_EMULATOR_NCCL", "2.18.5")];
const IN_PROGRESS: u32 = 7;
const UINT32: u32 = 3;
const SUM: u32 = 0;
const COUNT: usize = LEN / 4;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

impl Id {
    fn new() -> Self {
        let mut id = Self([0; 128]);
        ok!(ncclGetUniqueId(&raw mut id));
        id
    }
}

/// The size, the magic number, the version and whether it blocks.
#[repr(C)]
struct Config(usize, u32, u32, i32);

/// One member, with a stream and memory of its own.
#[derive(Clone, Copy)]
struct Member {
    kit: Kit,
    comm: usize,
}

impl Member {
    fn join(id: Id, rank: i32, device: i32) -> Self {
        let (kit, mut comm) = (Kit::on(device), 0usize);
        let config = Config(size_of::<Config>(), 0xcafe_beef, 21800, 0);
        assert_eq!(status!(ncclCommInitRankConfig(&raw mut comm, 2, id, rank, &config)), IN_PROGRESS);
        Self { kit, comm }
    }

    /// Makes the member's device current, and gives its communicator.
    fn enter(self) -> usize {
        ok!(hipSetDevice(self.kit.device));
        self.comm
    }

    fn poll(self) -> u32 {
        let mut state = 0u32;
        ok!(ncclCommGetAsyncError(self.enter(), &raw mut state));
        state
    }

    fn settle(self) -> Self {
        until(|| self.poll() != IN_PROGRESS);
        assert_eq!(self.poll(), 0);
        self
    }

    fn all_reduce(self, count: usize, op: u32) -> u32 {
        let Kit { memory, stream, .. } = self.kit;
        status!(ncclAllReduce(memory, memory, count, UINT32, op, self.enter(), stream))
    }

    /// Returns once the kernel is on the stream.
    fn sum(self) {
        self.all_reduce(COUNT, SUM);
        self.settle();
    }

    fn send(self, peer: i32) -> u32 {
        status!(ncclSend(self.kit.memory, COUNT, UINT32, peer, self.enter(), self.kit.stream))
    }

    fn receive(self, peer: i32) -> u32 {
        status!(ncclRecv(self.kit.memory, COUNT, UINT32, peer, self.enter(), self.kit.stream))
    }

    fn abort(self) -> JoinHandle<()> {
        thread::spawn(move || ok!(ncclCommAbort(self.enter())))
    }
}

/// The members of a new communicator on devices 0 and 1. Each word of their memory is 1 and 2.
fn pair() -> [Member; 2] {
    let id = Id::new();
    let second = thread::spawn(move || Member::join(id, 1, 1).settle());
    [Member::join(id, 0, 0).settle(), second.join().unwrap()].map(|member| {
        member.enter();
        member.kit.set(0);
        member.kit.add(member.kit.device as u32 + 1);
        member
    })
}

/// A pair that has run one sum, so each word is 3.
fn connected_pair() -> [Member; 2] {
    let members = pair();
    let _ = members.map(|member| member.all_reduce(COUNT, SUM));
    assert_eq!(results(members), [3, 3]);
    members
}

fn results(members: [Member; 2]) -> [u32; 2] {
    members.map(|member| {
        member.settle().kit.synchronize();
        member.kit.first_word()
    })
}

fn abort_all<const N: usize>(members: [Member; N]) {
    for abort in members.map(Member::abort) {
        abort.join().unwrap();
    }
}
