//! Collectives, sends and receives, and the groups that launch several as one kernel.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::sync::Arc;

use super::{call, find};
use crate::error::{broken, require};
use crate::machine::machine;
use crate::nccl::*;

thread_local! {
    /// How many groups this thread has started and not ended.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static PENDING: RefCell<Option<Launch>> = const { RefCell::new(None) };
}

/// The calls of a group, which become a kernel when it ends.
struct Launch {
    comm: usize,
    stream: usize,
    kernel: Kernel,
}

/// The arguments of a call, apart from its buffers.
struct Call {
    name: &'static str,
    count: usize,
    dtype: u32,
    op: Option<u32>,
    /// The other end of a send or a receive, or the root of a collective.
    peer: Option<c_int>,
    comm: usize,
    stream: usize,
}

/// Builds the transfers of a call, in parts of equal size.
struct Plan {
    communicator: Arc<Communicator>,
    bytes: usize,
    transfers: Transfers,
}

impl Plan {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.communicator.size
    }

    fn share(&self, start: usize, part: usize, peers: impl IntoIterator<Item = usize>) -> PeerRange {
        let span = machine().reachable_from(self.communicator.gpu, start + part * self.bytes, self.bytes);
        PeerRange { span, peers: peers.into_iter().collect() }
    }

    fn send(&mut self, start: usize, part: usize, to: impl IntoIterator<Item = usize>) {
        self.transfers.sends.push(self.share(start, part, to));
    }

    fn receive(&mut self, start: usize, part: usize, from: impl IntoIterator<Item = usize>) {
        self.transfers.receives.push(self.share(start, part, from));
    }

    fn is_at(&self, root: c_int) -> bool {
        self.communicator.rank == root as usize
    }
}

fn operate(arguments: Call, describe: impl FnOnce(&mut Plan)) -> Status {
    let Call { name, count, dtype, op, peer, comm, stream } = arguments;
    call(name, |_| {
        let bytes = count * size_of_type(dtype).ok_or(INVALID_ARGUMENT)?;
        let mut plan = Plan { communicator: find(comm), bytes, transfers: Transfers::default() };
        if peer.is_some_and(|peer| !plan.all().contains(&(peer as usize))) {
            return Err(INVALID_ARGUMENT);
        }
        plan.communicator.check_ready()?;
        describe(&mut plan);
        let mut launch = PENDING.take().unwrap_or(Launch { comm, stream, kernel: Kernel::default() });
        require(
            (launch.comm, launch.stream) == (comm, stream),
            "a group must keep to one communicator and one stream here",
        );
        launch.kernel.name = if launch.kernel.name.is_empty() { name } else { "ncclGroupEnd" };
        if matches!(name, "ncclSend" | "ncclRecv") {
            launch.kernel.point_to_point.sends.extend(plan.transfers.sends);
            launch.kernel.point_to_point.receives.extend(plan.transfers.receives);
        } else {
            launch.kernel.collectives.push(Collective {
                signature: format!("{name} {bytes} {peer:?};"),
                transfers: plan.transfers,
                arithmetic: op.map(|op| Arithmetic { dtype, op }),
            });
        }
        if DEPTH.get() == 0 {
            return launch.start();
        }
        PENDING.set(Some(launch));
        Ok(SUCCESS)
    })
}

impl Launch {
    fn start(self) -> Result<Status, Status> {
        find(self.comm).launch(self.kernel, self.stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    DEPTH.set(DEPTH.get() + 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    DEPTH.set(
        DEPTH.get().checked_sub(1).unwrap_or_else(|| broken("only a group that was started may be ended")),
    );
    match PENDING.with_borrow_mut(|pending| pending.take_if(|_| DEPTH.get() == 0)) {
        Some(launch) => call("ncclGroupEnd", |_| launch.start()),
        None => SUCCESS,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    source: usize,
    count: usize,
    dtype: u32,
    peer: c_int,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclSend", count, dtype, op: None, peer: Some(peer), comm, stream }, |plan| {
        plan.send(source, 0, [peer as usize])
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    target: usize,
    count: usize,
    dtype: u32,
    peer: c_int,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclRecv", count, dtype, op: None, peer: Some(peer), comm, stream }, |plan| {
        plan.receive(target, 0, [peer as usize])
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    input: usize,
    output: usize,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclAllReduce", count, dtype, op: Some(op), peer: None, comm, stream }, |plan| {
        plan.send(input, 0, plan.all());
        plan.receive(output, 0, plan.all());
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduce(
    input: usize,
    output: usize,
    count: usize,
    dtype: u32,
    op: u32,
    root: c_int,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclReduce", count, dtype, op: Some(op), peer: Some(root), comm, stream }, |plan| {
        plan.send(input, 0, [root as usize]);
        if plan.is_at(root) {
            plan.receive(output, 0, plan.all());
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    input: usize,
    output: usize,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> Status {
    operate(
        Call { name: "ncclReduceScatter", count, dtype, op: Some(op), peer: None, comm, stream },
        |plan| {
            plan.all().for_each(|peer| plan.send(input, peer, [peer]));
            plan.receive(output, 0, plan.all());
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    input: usize,
    output: usize,
    count: usize,
    dtype: u32,
    root: c_int,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclBroadcast", count, dtype, op: None, peer: Some(root), comm, stream }, |plan| {
        if plan.is_at(root) {
            plan.send(input, 0, plan.all());
        }
        plan.receive(output, 0, [root as usize]);
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    input: usize,
    output: usize,
    count: usize,
    dtype: u32,
    comm: usize,
    stream: usize,
) -> Status {
    operate(Call { name: "ncclAllGather", count, dtype, op: None, peer: None, comm, stream }, |plan| {
        plan.send(input, 0, plan.all());
        plan.all().for_each(|peer| plan.receive(output, peer, [peer]));
    })
}
