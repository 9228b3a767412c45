//! Every async method says what dropping it does, and does that wherever it is dropped.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::store::MemoryStore;
use collectix::{Builder, Compare, ErrorKind, Group, Symmetric, Transfer, Work};
use futures::FutureExt;
use futures::executor::block_on;

use crate::cluster::{Link, Port, finish};

type Call<'a> = Pin<Box<dyn Future<Output = bool> + 'a>>;

fn call<'a, T: 'a>(work: Work<T>) -> Call<'a> {
    Box::pin(work.map(|result| result.map(drop).is_ok()))
}

/// Polls at most so many times, and gives the other threads time in between. Returns whether the call has ended.
fn poll_times(call: &mut (impl Future + Unpin), polls: usize) -> bool {
    (0..polls).any(|_| {
        std::thread::sleep(Duration::from_micros(300));
        Pin::new(&mut *call).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    })
}

/// Drops rank 0's call after each number of polls until it ends by itself, both before and after rank 1 makes its own.
/// Rank 1's must succeed all the same, and the ranks must still be in step.
fn drop_at_every_await<'a>(groups: &'a [Group], name: &str, start: impl Fn(&'a Group) -> Call<'a>) {
    for polls in 0.. {
        let mut early = start(&groups[0]);
        poll_times(&mut early, polls.min(2));
        drop(early);
        assert!(block_on(start(&groups[1])), "{name}, dropped before rank 1 called");

        let (mut dropped, other) = (start(&groups[0]), start(&groups[1]));
        let has_ended = poll_times(&mut dropped, polls);
        drop(dropped);
        assert!(block_on(other), "{name}, dropped after {polls} polls");
        let sums = finish(groups.iter().map(|group| group.all_reduce([polls], Sum)));
        assert_eq!(sums, [[2 * polls]; 2], "after {name}");
        if has_ended {
            return;
        }
    }
}

#[test]
fn a_collective_that_is_dropped_at_any_await_still_completes_for_the_other_rank() {
    let groups = Link::Shm.groups(2);
    let (data, parts) = (|| vec![1_u32; 40_000], [10_000, 30_000]);
    let part = |group: &Group| vec![1_u32; parts[group.rank()]];
    let half = || vec![0_u32; 20_000];
    macro_rules! check {
        ($group:ident: $($method:ident $(::<$element:ty>)? ($($argument:expr),*)),* $(,)?) => {$(
            drop_at_every_await(&groups, stringify!($method), |$group| call($group.$method$(::<$element>)?($($argument),*)));
        )*};
    }
    check! { group:
        all_reduce(data(), Sum),
        reduce(data(), Sum, 0),
        broadcast(data(), 1),
        scan(data(), Sum),
        exclusive_scan(data(), Sum),
        barrier(),
        all_gather(data()),
        all_gather(vec![1_u8; 3 << 20]),
        all_gather_into(half(), data()),
        gather(data(), 0),
        gather_into(half(), data(), 0),
        scatter(data(), 20_000, 1),
        scatter_into(data(), half(), 1),
        reduce_scatter(data(), Sum),
        reduce_scatter_into(data(), half(), Sum),
        all_to_all(data()),
        all_to_all_into(data(), data()),
        all_gather_uneven(part(group), &parts),
        all_gather_uneven_into(part(group), data(), &parts),
        gather_uneven(part(group), &parts, 0),
        gather_uneven_into(part(group), data(), &parts, 0),
        scatter_uneven(data(), &parts, 1),
        scatter_uneven_into(data(), part(group), &parts, 1),
        reduce_scatter_uneven(data(), &parts, Sum),
        reduce_scatter_uneven_into(data(), part(group), &parts, Sum),
        all_to_all_uneven(data(), &[20_000; 2], &[20_000; 2]),
        all_to_all_uneven_into(data(), data(), &[20_000; 2], &[20_000; 2]),
        all_reduce_coalesced(vec![data(), half()], Sum),
        broadcast_coalesced(vec![data(), half()], 1),
        all_gather_coalesced(vec![half()], vec![data()]),
        reduce_scatter_coalesced(vec![data()], vec![half()], Sum),
        all_reduce_sparse(&[3], &data(), 40_000, Sum),
        all_reduce_sparse_owned(vec![3], data(), 40_000, Sum),
        broadcast_value(Some(&half()), 1),
        broadcast_value_owned(Some(half()), 1),
        gather_value(&half(), 0),
        gather_value_owned(half(), 0),
        all_gather_value(&half()),
        all_gather_value_owned(half()),
        agree(true),
        split(0, 0),
        new_group(&[0, 1]),
        symmetric::<u8>("buffer", 100),
    }
}

#[test]
fn a_message_whose_send_or_receive_is_dropped_at_any_await_still_travels_once() {
    let groups = Link::Shm.groups(2);
    let data = || vec![1_u32; 40_000];
    let exchange =
        |name, dropped: &dyn Fn(&Group) -> Call<'static>, other: &dyn Fn(&Group) -> Call<'static>| {
            drop_at_every_await(
                &groups,
                name,
                |group| if group.rank() == 0 { dropped(group) } else { other(group) },
            );
            assert_eq!(
                finish([groups[0].send([2_u8], 1, 1), groups[1].recv([0], 0, 1)]),
                [[2]; 2],
                "after {name}"
            );
            assert_eq!(
                finish([groups[1].send([3_u8], 0, 1), groups[0].recv([0], 1, 1)]),
                [[3]; 2],
                "after {name}"
            );
        };
    let send = |group: &Group| call(group.send(data(), 1 - group.rank(), 1));
    let recv = |group: &Group| call(group.recv(data(), 1 - group.rank(), 1));
    let send_value = |group: &Group| call(group.send_value(&data(), 1 - group.rank(), 1));
    let recv_value = |group: &Group| call(group.recv_value::<Vec<u32>>(1 - group.rank(), 1));
    let batch = |group: &Group| {
        let peer = 1 - group.rank();
        call(group.batch([
            Transfer::Send { buffer: data(), to: peer, tag: 1 },
            Transfer::Recv { buffer: data(), from: peer, tag: 1 },
        ]))
    };
    exchange("send", &send, &recv);
    exchange("recv", &recv, &send);
    exchange("recv_any", &|group| call(group.recv_any(data(), 1)), &send);
    exchange("send_value", &send_value, &recv_value);
    exchange("recv_value", &recv_value, &send_value);
    exchange("batch", &batch, &batch);
}

#[test]
fn an_inbox_whose_future_is_dropped_at_any_await_keeps_its_message() {
    let groups = Link::Shm.groups(2);
    let (mut elements, mut values) = (groups[0].inbox::<usize>(1), groups[0].value_inbox::<Vec<usize>>(2));
    for number in 0..10 {
        let message = vec![number; 20_000];
        let sent = (groups[1].send(message.clone(), 0, 1), groups[1].send_value(&message, 0, 2));
        for inbox in [&mut elements, &mut values] {
            let received = std::iter::repeat_with(|| inbox.recv().now_or_never()).flatten().next().flatten();
            assert!(received.unwrap().unwrap() == (message.clone(), 1));
        }
        sent.0.wait().and(sent.1.wait()).unwrap();
    }
}

#[test]
fn a_symmetric_call_that_is_dropped_at_any_await_still_takes_effect() {
    let groups = Link::Tcp.groups(2);
    let buffers: Vec<Symmetric<u64>> = finish(groups.iter().map(|group| group.symmetric("buffer", 20_000)));
    macro_rules! check {
        ($buffer:ident: $($method:ident($($argument:expr),*)),* $(,)?) => {$(
            drop_at_every_await(&groups, stringify!($method), |group| {
                let $buffer = &buffers[group.rank()];
                call($buffer.$method($($argument),*))
            });
        )*};
    }
    check! { buffer: all_reduce(Sum), broadcast(1), all_gather() }
    check! { buffer:
        put(vec![0; 10_000], 1, 10_000),
        put_signal(vec![0; 10_000], 1, 10_000, buffer.set(9, 1)),
        get(vec![0; 10_000], 1, 10_000),
        fetch_and(1, 1, 0),
        fetch_or(1, 1, 0),
        fetch_xor(1, 1, 0),
        swap(1, 1, 0),
        compare_swap(1, 1, 0, 0),
        wait_until(2, Compare::Equal(0)),
        wait_until_any(&[2, 3], Compare::Equal(0)),
    }
    drop_at_every_await(&groups, "quiet", |group| call(buffers[group.rank()].quiet()));
    for polls in 0..5 {
        poll_times(&mut buffers[0].fetch_add(1, 1, 5), polls);
        poll_times(&mut buffers[0].wait_until(0, Compare::Equal(1)), polls);
    }
    assert_eq!(buffers[0].fetch_add(0, 1, 5).wait().unwrap(), 5);
}

#[test]
fn a_rank_that_drops_its_join_its_shrink_or_its_grow_has_left_the_new_group() {
    for polls in [0, 1, 3, 10] {
        let port = Port::reserve();
        let [mut dropped, kept] = [0, 1].map(|rank| port.builder(rank, 2).init());
        poll_times(&mut dropped, polls);
        drop(dropped);
        assert_eq!(kept.wait().unwrap().barrier().wait().unwrap_err().kind(), ErrorKind::PeerLost);

        for regroup in [Group::shrink, Group::grow] {
            let mut groups = Link::Local.groups(2);
            let (mut dropped, kept) = (regroup(&groups[0]), regroup(&groups[1]));
            poll_times(&mut dropped, polls);
            drop((dropped, groups.remove(0)));
            assert_eq!(kept.wait().unwrap().barrier().wait().unwrap_err().ranks(), [0]);
        }

        let builder = Builder::new().store(Arc::new(MemoryStore::new())).dump_dir(None);
        let founders = finish([0, 1].map(|rank| builder.clone().rank(rank, 2).init()));
        let mut dropped = builder.join_running();
        poll_times(&mut dropped, polls);
        drop(dropped);
        for group in finish(founders.iter().map(|group| group.grow_to(3..))) {
            assert_eq!(group.recv([0_u8], 2, 0).wait().unwrap_err().ranks(), [2]);
        }
    }
}

#[test]
fn a_watch_that_is_dropped_at_any_await_changes_nothing() {
    let groups = Link::Shm.groups(2);
    for polls in 0..4 {
        assert!(!poll_times(&mut groups[0].failed(), polls));
        assert_eq!(finish(groups.iter().map(|group| group.all_reduce([1], Sum))), [[2]; 2]);
    }
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn every_documented_async_method_has_a_section_on_cancel_safety() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let train = ["burn", "candle", "synchronizer"].map(|module| format!("collectix-train/src/{module}"));
    let roots =
        ["collectix/src/api", "collectix/src/lib.rs"].into_iter().chain(train.iter().map(String::as_str));
    let (mut checked, mut lacking) = (0, Vec::new());
    for file in roots.flat_map(|root| sources(crates.join(root))) {
        let is_internal = ["untyped.rs", "receipt.rs", "allocation.rs", "copies.rs"]
            .iter()
            .any(|name| file.ends_with(name));
        for item in
            fs::read_to_string(&file).unwrap().replace('\r', "").split("\n\n").filter(|_| !is_internal)
        {
            let Some((docs, rest)) = item.split_once("pub fn ").or(item.split_once("pub async fn ")) else {
                continue;
            };
            let signature = rest.split('{').next().unwrap();
            let is_async = item.contains("pub async fn ")
                || ["-> Work<", "-> impl Future"].iter().any(|it| signature.contains(it));
            if is_async && !docs.contains("doc(hidden)") {
                checked += 1;
                if !docs.contains("cancel_safety!") && !docs.contains("# Cancel safety") {
                    lacking.push(format!("{}: {signature}", file.display()));
                }
            }
        }
    }
    assert!(checked > 70 && lacking.is_empty(), "of {checked} methods, these lack it: {lacking:#?}");
}
