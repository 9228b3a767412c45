//! Every public async call, on buffers of one size.
//!
//! The calls that borrow a value or sparse rows say in their documentation that they work on the caller, so they run at
//! short sizes only. A name that ends in `*` has no share to meet, because the call moves none of the bytes or
//! copies the caller's borrowed model between its yields.

use collectix::ReduceOp::{Max, Sum};
use collectix::device::{Device, DeviceBuffer};
use collectix::{Compare, Transfer};
use collectix_train::{Options, Parameter, Synchronizer};
use futures::future::{try_join, try_join_all};

use crate::Outcome;
use crate::probe::Probe;

/// Measures each call under its name. Its arguments are made by the expression before the closure.
macro_rules! cases {
    ($probe:expr; $($name:literal: $prepare:expr => $call:expr;)*) => {
        $($probe.measure($name, || $prepare, $call).await?;)*
    };
}

pub async fn run_all(probe: &mut Probe, bytes: usize) -> Outcome {
    probe.bytes = bytes;
    let ranks = probe.group.size();
    let len = (bytes / size_of::<f32>() / ranks).max(1) * ranks;
    // Boxed, or the futures of so many cases would overflow the stack while they are made.
    Box::pin(collectives(probe, len)).await?;
    Box::pin(symmetric(probe, len)).await?;
    Box::pin(on_device(probe, len)).await?;
    Box::pin(training(probe, len)).await?;
    if !probe.is_long() {
        Box::pin(short_only(probe, len)).await?;
    }
    Ok(())
}

async fn collectives(probe: &mut Probe, len: usize) -> Outcome {
    let group = &probe.group.clone();
    let (ranks, share) = (group.size(), len / group.size());
    let (next, previous) = ((group.rank() + 1) % ranks, (group.rank() + ranks - 1) % ranks);
    let (whole, part, lengths) = (|| vec![1.0_f32; len], || vec![1.0_f32; share], &vec![share; ranks][..]);
    let (text, rows) =
        (|| "a".repeat(len * 4), || (Vec::from_iter(0..share as u64 / 3 + 1), vec![1.0_f32; share / 3 + 1]));
    cases! { probe;
        "all_reduce": whole() => |a| group.all_reduce(a, Sum);
        "reduce": whole() => |a| group.reduce(a, Sum, 0);
        "broadcast": whole() => |a| group.broadcast(a, 0);
        "scan": whole() => |a| group.scan(a, Sum);
        "exclusive_scan": whole() => |a| group.exclusive_scan(a, Sum);
        "all_gather": part() => |a| group.all_gather(a);
        "all_gather_into": (part(), whole()) => |(a, b)| group.all_gather_into(a, b);
        "gather": part() => |a| group.gather(a, 0);
        "gather_into": (part(), whole()) => |(a, b)| group.gather_into(a, b, 0);
        "scatter": whole() => |a| group.scatter(a, share, 0);
        "scatter_into": (whole(), part()) => |(a, b)| group.scatter_into(a, b, 0);
        "reduce_scatter": whole() => |a| group.reduce_scatter(a, Sum);
        "reduce_scatter_into": (whole(), part()) => |(a, b)| group.reduce_scatter_into(a, b, Sum);
        "all_to_all": whole() => |a| group.all_to_all(a);
        "all_to_all_into": (whole(), whole()) => |(a, b)| group.all_to_all_into(a, b);
        "all_gather_uneven": part() => |a| group.all_gather_uneven(a, lengths);
        "all_gather_uneven_into": (part(), whole()) => |(a, b)| group.all_gather_uneven_into(a, b, lengths);
        "gather_uneven": part() => |a| group.gather_uneven(a, lengths, 0);
        "gather_uneven_into": (part(), whole()) => |(a, b)| group.gather_uneven_into(a, b, lengths, 0);
        "scatter_uneven": whole() => |a| group.scatter_uneven(a, lengths, 0);
        "scatter_uneven_into": (whole(), part()) => |(a, b)| group.scatter_uneven_into(a, b, lengths, 0);
        "reduce_scatter_uneven": whole() => |a| group.reduce_scatter_uneven(a, lengths, Sum);
        "reduce_scatter_uneven_into": (whole(), part()) => |(a, b)| group.reduce_scatter_uneven_into(a, b, lengths, Sum);
        "all_to_all_uneven": whole() => |a| group.all_to_all_uneven(a, lengths, lengths);
        "all_to_all_uneven_into": (whole(), whole()) => |(a, b)| group.all_to_all_uneven_into(a, b, lengths, lengths);
        "all_reduce_coalesced": vec![part(); ranks] => |a| group.all_reduce_coalesced(a, Sum);
        "broadcast_coalesced": vec![part(); ranks] => |a| group.broadcast_coalesced(a, 0);
        "all_gather_coalesced": (vec![part()], vec![whole()]) => |(a, b)| group.all_gather_coalesced(a, b);
        "reduce_scatter_coalesced": (vec![whole()], vec![part()]) => |(a, b)| group.reduce_scatter_coalesced(a, b, Sum);
        "send and recv": (whole(), whole()) => |(a, b)| try_join(group.send(a, next, 0), group.recv(b, previous, 0));
        "send and recv_any": (whole(), whole()) => |(a, b)| try_join(group.send(a, next, 0), group.recv_any(b, 0));
        "batch": [Transfer::Send { buffer: whole(), to: next, tag: 0 }, Transfer::Recv { buffer: whole(), from: previous, tag: 0 }] => |a| group.batch(a);
        "broadcast_value_owned": text() => |a| group.broadcast_value_owned(Some(a), 0);
        "gather_value_owned": text() => |a| group.gather_value_owned(a, 0);
        "all_gather_value_owned": text() => |a| group.all_gather_value_owned(a);
        "all_reduce_sparse_owned": rows() => |(a, b)| group.all_reduce_sparse_owned(a, b, 1, Sum);
    }
    Ok(())
}

async fn symmetric(probe: &mut Probe, len: usize) -> Outcome {
    let group = &probe.group.clone();
    let (next, whole) = ((group.rank() + 1) % group.size(), || vec![1.0_f32; len]);
    let (data, flags) =
        (&group.symmetric::<f32>("data", len).await?, &group.symmetric::<u64>("flags", 2).await?);
    cases! { probe;
        "symmetric, and its drop*": () => |()| async { group.symmetric::<f32>("new", len).await.map(drop) };
        "put": whole() => |a| data.put(a, next, 0);
        "put_signal": whole() => |a| data.put_signal(a, next, 0, flags.add(0, 1));
        "put and quiet": whole() => |a| try_join(data.put(a, next, 0), data.quiet());
        "get": whole() => |a| data.get(a, next, 0);
        "symmetric all_reduce": () => |()| data.all_reduce(Max);
        "symmetric broadcast": () => |()| data.broadcast(0);
        "symmetric all_gather": () => |()| data.all_gather();
    }
    if !probe.is_long() {
        cases! { probe;
            "fetch_add": () => |()| flags.fetch_add(1, next, 1);
            "fetch_and": () => |()| flags.fetch_and(1, next, 1);
            "fetch_or": () => |()| flags.fetch_or(1, next, 1);
            "fetch_xor": () => |()| flags.fetch_xor(1, next, 1);
            "swap": () => |()| flags.swap(1, next, 1);
            "compare_swap": () => |()| flags.compare_swap(1, 2, next, 1);
            "wait_until": () => |()| flags.wait_until(0, Compare::AtLeast(0));
            "wait_until_any": () => |()| flags.wait_until_any(&[0, 1], Compare::AtLeast(0));
        }
    }
    data.quiet().await?;
    Ok(group.barrier().await?)
}

async fn on_device(probe: &mut Probe, len: usize) -> Outcome {
    collectix_gpu_emulator::install_with(1);
    let (group, device) = (&probe.group.clone(), &Device::hip(0)?);
    let next = (group.rank() + 1) % group.size();
    let (data, flags) =
        (&group.symmetric_on::<f32>(device, "data", len).await?, &group.symmetric::<u64>("flags", 1).await?);
    let whole = || DeviceBuffer::<f32>::zeroed(device, len).expect("the emulator has the memory");
    cases! { probe;
        "symmetric_on, and its drop*": () => |()| async { group.symmetric_on::<f32>(device, "new", len).await.map(drop) };
        "device all_reduce, and its drop": whole() => |a| async { group.all_reduce(a, Sum).await.map(drop) };
        "all_reduce_replicas": vec![whole(), whole()] => |a| group.all_reduce_replicas(a, Sum);
        "device put": whole() => |a| data.put(a, next, 0);
        "device put_signal and quiet": whole() => |a| try_join(data.put_signal(a, next, 0, flags.add(0, 1)), data.quiet());
        "device get": whole() => |a| data.get(a, next, 0);
    }
    data.quiet().await?;
    Ok(group.barrier().await?)
}

async fn training(probe: &mut Probe, len: usize) -> Outcome {
    let (group, mut weights) = (probe.group.clone(), vec![1.0_f32; len]);
    let new = Synchronizer::new(&group, [Parameter::new("weights", &[len], &mut weights)], Options::new());
    let mut synchronizer = probe.measure_once("Synchronizer::new*", new).await?;
    synchronizer.begin(1)?;
    synchronizer.push(0, &weights[..])?;
    probe.measure_once("Synchronizer::finish", synchronizer.finish()).await?;
    probe.measure_once("Synchronizer::mean*", synchronizer.mean([1.0], 1)).await.map(drop)
}

async fn short_only(probe: &mut Probe, len: usize) -> Outcome {
    let group = &probe.group.clone();
    let (everyone, text) = (&Vec::from_iter(0..group.size()), &"a".repeat(len * 4));
    cases! { probe;
        "barrier": () => |()| group.barrier();
        "agree": () => |()| group.agree(true);
        "split": () => |()| group.split(0, 0);
        "new_group": () => |()| group.new_group(everyone);
        "shrink": () => |()| async { group.new_group(everyone).await?.shrink().await };
        "broadcast_value": () => |()| group.broadcast_value(Some(text), 0);
        "gather_value": () => |()| group.gather_value(text, 0);
        "all_gather_value": () => |()| group.all_gather_value(text);
        "all_reduce_sparse": () => |()| group.all_reduce_sparse(&[7], &[1.0_f32; 2], 2, Sum);
        "join_all of 30 all_reduces": () => |()| try_join_all((0..30).map(|_| group.all_reduce(vec![1.0_f32; len], Sum)));
        "join_all of 200 all_reduces": () => |()| try_join_all((0..200).map(|_| group.all_reduce(vec![1.0_f32; len], Sum)));
    }
    // One rank is late, so that the other's works are all pending and none can make progress.
    let pending = async {
        tokio::time::sleep(std::time::Duration::from_millis(50 * group.rank() as u64)).await;
        try_join_all((0..30).map(|_| group.barrier())).await
    };
    probe.measure_once("join_all of 30 that wait", pending).await.map(drop)
}
