//! NCCL's functions, for non-blocking communicators only.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::cuda::current_device;
use crate::error::{broken, require};
use crate::gpu::Gpu;
use crate::machine::machine;
use crate::nccl::*;
use crate::work::StreamOp;

/// 2.27.3.
const VERSION: c_int = 22703;

static COMMUNICATORS: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Between the start of a group and its end: the communicator and the stream, once known, and the work.
    static GROUP: RefCell<Option<(usize, usize, Kernel)>> = const { RefCell::new(None) };
}

#[repr(C)]
struct UniqueId([u8; 128]);

/// The fields of `ncclConfig_t` that every version has.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

/// Counts a call against the current device, and runs `body` there unless a fault is due.
fn call(name: &'static str, body: impl FnOnce(&'static Gpu) -> Result<Status, Status>) -> Status {
    let gpu = &machine().gpus[current_device()];
    *gpu.calls.lock().entry(name).or_default() += 1;
    gpu.faults.pass(name).map_err(status_of).and_then(|_| body(gpu)).unwrap_or_else(|status| status)
}

fn find(handle: usize) -> Arc<Communicator> {
    let found = COMMUNICATORS.lock().get(&handle).cloned();
    let found = found.unwrap_or_else(|| broken("a communicator must be alive to be used"));
    require(
        found.gpu.ordinal == current_device(),
        "a communicator must be used while its own device is current",
    );
    found
}

fn register(communicator: &Arc<Communicator>, place: &AtomicUsize) {
    static HANDLES: AtomicUsize = AtomicUsize::new(16);
    let handle = HANDLES.fetch_add(16, SeqCst);
    COMMUNICATORS.lock().insert(handle, communicator.clone());
    place.store(handle, SeqCst);
}

fn check(config: &Config) {
    let is_sound =
        config.magic == 0xcafe_beef && config.size >= size_of::<Config>() && config.version <= VERSION as u32;
    require(is_sound && config.blocking == 0, "a communicator must be configured as non-blocking");
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> Status {
    *version = VERSION;
    call("ncclGetVersion", |_| Ok(SUCCESS))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    c"emulated".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Status {
    call("ncclGetUniqueId", |_| {
        let name = format!("emulated-nccl-{}_{:x}\0", std::process::id(), fastrand::u64(..));
        id.0[..name.len()].copy_from_slice(name.as_bytes());
        Ok(SUCCESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    place: &AtomicUsize,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> Status {
    call("ncclCommInitRankConfig", |gpu| {
        check(config);
        let id =
            CStr::from_bytes_until_nul(&id.0).ok().filter(|id| !id.is_empty() && (0..size).contains(&rank));
        let new = Communicator::new(
            id.ok_or(INVALID_ARGUMENT)?.to_string_lossy().into(),
            rank as usize,
            size as usize,
            gpu,
        );
        register(&new, place);
        Ok(new.defer(|new| new.rendezvous()))
    })
}

/// The new handle is written late, as NCCL does.
#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: usize,
    color: c_int,
    key: c_int,
    place: &'static AtomicUsize,
    config: &Config,
) -> Status {
    call("ncclCommSplit", |gpu| {
        check(config);
        Ok(find(parent).defer(move |parent| {
            let wishes = parent.all_gather(bytemuck::bytes_of(&[color, key, fastrand::i32(0..)]))?;
            let wishes: Vec<[i32; 3]> =
                wishes.iter().map(|wish| bytemuck::pod_read_unaligned(wish)).collect();
            let mut members = Vec::from_iter((0..parent.size).filter(|&rank| wishes[rank][0] == color));
            members.sort_by_key(|&rank| wishes[rank][1]);
            let rank = members.iter().position(|&rank| rank == parent.rank).ok_or(INVALID_USAGE)?;
            let new = Communicator::new(
                format!("{}_{:x}", parent.id, wishes[members[0]][2]),
                rank,
                members.len(),
                gpu,
            );
            new.defer(|new| new.rendezvous());
            register(&new, place);
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: usize, status: &mut Status) -> Status {
    *status = find(handle).status();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: usize) -> Status {
    call(
        "ncclCommFinalize",
        |_| Ok(find(handle).defer(|communicator| communicator.all_gather(&[]).map(drop))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> Status {
    call("ncclCommDestroy", |_| {
        require(find(handle).status() == SUCCESS, "only an idle and healthy communicator may be destroyed");
        COMMUNICATORS.lock().remove(&handle);
        Ok(SUCCESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> Status {
    call("ncclCommAbort", |_| {
        find(handle).abort();
        COMMUNICATORS.lock().remove(&handle);
        Ok(SUCCESS)
    })
}

/// Builds a kernel that sends and receives parts of equal size.
struct KernelBuilder {
    communicator: Arc<Communicator>,
    bytes: usize,
    kernel: Kernel,
}

impl KernelBuilder {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.communicator.size
    }

    fn share(&self, start: usize, part: usize, peers: impl IntoIterator<Item = usize>) -> PeerRange {
        let span = machine().span_on(self.communicator.gpu, start + part * self.bytes, self.bytes);
        PeerRange { span, peers: peers.into_iter().collect() }
    }

    fn send(&mut self, start: usize, part: usize, to: impl IntoIterator<Item = usize>) {
        self.kernel.sends.push(self.share(start, part, to));
    }

    fn receive(&mut self, start: usize, part: usize, from: impl IntoIterator<Item = usize>) {
        self.kernel.receives.push(self.share(start, part, from));
    }

    fn is_at(&self, root: c_int) -> bool {
        self.communicator.rank == root as usize
    }
}

fn operate(
    name: &'static str,
    (count, dtype, op): (usize, u32, Option<u32>),
    handle: usize,
    stream: usize,
    describe: impl FnOnce(&mut KernelBuilder),
) -> Status {
    call(name, |_| {
        let bytes = count * size_of_type(dtype).ok_or(INVALID_ARGUMENT)?;
        let grouped = GROUP.take();
        let is_grouped = grouped.is_some();
        let kernel =
            Kernel { arithmetic: op.map(|op| Arithmetic { dtype, op }), ..grouped.unwrap_or_default().2 };
        let mut plan = KernelBuilder { communicator: find(handle), bytes, kernel };
        describe(&mut plan);
        if is_grouped {
            GROUP.set(Some((handle, stream, plan.kernel)));
            return Ok(SUCCESS);
        }
        Ok(launch(handle, stream, plan.kernel))
    })
}

/// The kernel reaches its stream only while the communicator is in progress.
fn launch(handle: usize, stream: usize, kernel: Kernel) -> Status {
    find(handle).defer(move |communicator| {
        let (stream, communicator) =
            (machine().working_stream(stream, communicator.gpu).map_err(status_of)?, communicator.clone());
        machine().streams.lock().submit(
            stream,
            StreamOp::Kernel(Box::new(move || kernel.run(&communicator))),
            None,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    require(GROUP.replace(Some(Default::default())).is_none(), "groups may not nest here");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    match GROUP.take().unwrap_or_else(|| broken("only a group that was started may be ended")) {
        (0, ..) => SUCCESS,
        (handle, stream, kernel) => call("ncclGroupEnd", |_| Ok(launch(handle, stream, kernel))),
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
    operate("ncclSend", (count, dtype, None), comm, stream, |plan| plan.send(source, 0, [peer as usize]))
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
    operate("ncclRecv", (count, dtype, None), comm, stream, |plan| plan.receive(target, 0, [peer as usize]))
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
    operate("ncclAllReduce", (count, dtype, Some(op)), comm, stream, |plan| {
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
    operate("ncclReduce", (count, dtype, Some(op)), comm, stream, |plan| {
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
    operate("ncclReduceScatter", (count, dtype, Some(op)), comm, stream, |plan| {
        plan.all().for_each(|peer| plan.send(input, peer, [peer]));
        plan.receive(output, 0, plan.all());
    })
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
    operate("ncclBroadcast", (count, dtype, None), comm, stream, |plan| {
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
    operate("ncclAllGather", (count, dtype, None), comm, stream, |plan| {
        plan.send(input, 0, plan.all());
        plan.all().for_each(|peer| plan.receive(output, peer, [peer]));
    })
}
