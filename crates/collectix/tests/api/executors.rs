//! No call holds its executor. These tests count polls and name threads; `benches/executor` has the times.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use collectix::ReduceOp::Sum;
use collectix::{Buffer, BufferMut, Compare, Elements, ElementsMut, ErrorKind, Group};
use futures::FutureExt;
use futures::executor::{LocalPool, block_on};
use futures::task::SpawnExt;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cluster::{TIMEOUT, finish, on_every_link, with_every_link};
use crate::reference::{assert_error, assert_healthy};

/// 16 MiB of `u32`, which is twice what one hold of a rank's lock may move.
const LONG: usize = 4 << 20;

fn alone() -> Group {
    collectix::local(1).unwrap().remove(0)
}

/// Makes calls that are complete by their first poll, until another task has run.
async fn call_until(has_run: Arc<AtomicBool>) {
    let (group, deadline) = (alone(), Instant::now() + TIMEOUT);
    while !has_run.load(Relaxed) {
        assert!(Instant::now() < deadline, "the other task starves");
        group.all_reduce([1], Sum).await.unwrap();
    }
}

#[tokio::test]
async fn a_loop_of_ready_calls_lets_a_tokio_timer_fire() {
    let has_run = Arc::new(AtomicBool::new(false));
    let calls = tokio::spawn(call_until(has_run.clone()));
    tokio::time::sleep(Duration::from_millis(5)).await;
    has_run.store(true, Relaxed);
    calls.await.unwrap();
}

#[test]
fn a_loop_of_ready_calls_yields_to_another_executor() {
    let (mut pool, has_run) = (LocalPool::new(), Arc::new(AtomicBool::new(false)));
    pool.spawner().spawn(call_until(has_run.clone())).unwrap();
    pool.spawner().spawn(async move { has_run.store(true, Relaxed) }).unwrap();
    pool.run();
}

#[tokio::test]
async fn another_executor_may_run_inside_a_tokio_task() {
    let group = alone();
    for step in 0..5000 {
        assert_eq!(block_on(group.all_reduce([step], Sum)).unwrap(), [step]);
    }
}

#[test]
fn a_work_that_is_known_to_be_complete_never_yields() {
    let group = alone();
    for step in 0..5000 {
        let work = group.all_reduce([step], Sum);
        assert!(work.wait_timeout(TIMEOUT));
        assert_eq!(work.now_or_never().unwrap().unwrap(), [step]);
    }
}

#[test]
fn now_or_never_takes_a_result_however_long_the_thread_has_worked() {
    let group = alone();
    for step in 0..20 {
        thread::sleep(Duration::from_millis(1));
        assert_eq!(group.all_reduce([step], Sum).now_or_never().unwrap().unwrap(), [step]);
    }
}

/// Notes every thread that writes it.
struct Watched(Vec<u32>, Vec<ThreadId>);

impl Buffer for Watched {
    type Element = u32;

    fn elements(&self) -> Elements<'_, u32> {
        self.0.elements()
    }
}

impl BufferMut for Watched {
    fn elements_mut(&mut self) -> ElementsMut<'_, u32> {
        self.1.push(thread::current().id());
        self.0.elements_mut()
    }
}

impl Watched {
    #[track_caller]
    fn assert_written_elsewhere(&self, value: u32) {
        assert!(!self.1.is_empty() && !self.1.contains(&thread::current().id()));
        assert!(self.0 == vec![value; LONG]);
    }
}

#[test]
fn a_long_awaited_call_runs_on_another_thread_and_is_polled_a_few_times() {
    on_every_link(2, |group| {
        let (mut work, mut polls) = (pin!(group.all_reduce(Watched(vec![3; LONG], Vec::new()), Sum)), 0);
        let counted = poll_fn(|context| {
            polls += 1;
            work.as_mut().poll(context)
        });
        block_on(counted).unwrap().assert_written_elsewhere(6);
        // Two polls, and up to eight empty ones by which the thread repays its earlier work.
        assert!(polls <= 10, "{polls}");
    });
}

#[test]
fn a_long_call_that_allocates_has_dropped_its_input_when_it_ends() {
    on_every_link(2, |group| {
        let input: Arc<[u32]> = vec![group.rank() as u32; LONG / 2].into();
        let whole = block_on(group.all_gather(input.clone())).unwrap();
        assert!(whole == [vec![0; LONG / 2], vec![1; LONG / 2]].concat());
        assert_eq!(Arc::strong_count(&input), 1);
    });
}

#[test]
fn a_long_direct_access_runs_on_another_thread_and_none_overtakes_it() {
    let group = alone();
    let data = group.symmetric::<u32>("data", LONG).wait().unwrap();
    for round in 1..=5 {
        drop(data.put(vec![round; LONG], 0, 0));
        let got = data.get(Watched(vec![0; LONG], Vec::new()), 0, 0);
        let (added, short_put) = (data.fetch_add(10, 0, LONG - 1), data.put([7], 0, LONG - 2));
        let mut last = [0; 2];
        data.blocking().get(&mut last, 0, LONG - 2).unwrap();
        assert_eq!((last, added.wait().unwrap(), short_put.wait().unwrap()), ([7, round + 10], round, [7]));
        block_on(got).unwrap().assert_written_elsewhere(round);
    }
}

#[test]
fn a_wait_for_a_signal_follows_the_accesses_that_are_queued() {
    let group = alone();
    let data = group.symmetric::<u32>("data", LONG).wait().unwrap();
    let flags = group.symmetric::<u64>("flags", 1).wait().unwrap();
    for round in 1..=6 {
        drop(data.put_signal(vec![1; LONG], 0, 0, flags.set(0, round)));
        let any = Compare::AtLeast(0);
        let seen = if round % 2 == 0 {
            flags.wait_until(0, any).wait()
        } else {
            flags.blocking().wait_until(0, any)
        };
        assert_eq!(seen.unwrap(), round);
    }
}

#[test]
fn quiet_and_collectives_follow_a_long_put_that_nobody_awaits() {
    with_every_link(2, |groups| {
        let copies = finish(groups.iter().map(|group| group.symmetric::<u32>("data", LONG)));
        drop(copies[0].put(vec![1; LONG], 1, 0));
        copies[0].quiet().wait().unwrap();
        assert!(copies[1].to_vec().unwrap() == vec![1; LONG]);

        drop(copies[0].put(vec![2; LONG], 0, 0));
        finish(copies.iter().map(|copy| copy.all_reduce(Sum)));
        assert!(copies.iter().all(|copy| copy.to_vec().unwrap() == vec![3; LONG]));

        drop(copies[1].put(vec![4; LONG], 1, 0));
        finish(copies.iter().map(|copy| copy.all_gather()));
        assert!(copies[0].to_vec().unwrap() == [vec![3; LONG / 2], vec![4; LONG / 2]].concat());
        finish(copies.iter().map(|copy| copy.broadcast(1)));
    });
}

#[test]
fn racing_puts_and_gets_see_only_bytes_that_were_written() {
    let data = alone().symmetric::<u8>("data", 100_000).wait().unwrap();
    thread::scope(|scope| {
        for value in [0x0f, 0xf0] {
            let (data, source) = (&data, vec![value; data.len()]);
            scope.spawn(move || (0..200).for_each(|_| data.blocking().put(&source, 0, 0).unwrap()));
        }
        (0..20)
            .for_each(|_| assert!(data.to_vec().unwrap().iter().all(|byte| [0, 0x0f, 0xf0].contains(byte))));
    });
    assert!(data.to_vec().unwrap().iter().all(|byte| [0x0f, 0xf0].contains(byte)));
}

/// A text that notes every thread on which serde handles it. An empty one cannot be serialised.
#[derive(Debug, PartialEq)]
struct Traced(String);

static SERDE_THREADS: Mutex<Vec<ThreadId>> = Mutex::new(Vec::new());

impl Serialize for Traced {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SERDE_THREADS.lock().unwrap().push(thread::current().id());
        if self.0.is_empty() {
            Err(serde::ser::Error::custom("it is empty"))
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Traced {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SERDE_THREADS.lock().unwrap().push(thread::current().id());
        String::deserialize(deserializer).map(Self)
    }
}

#[test]
fn an_owned_value_meets_serde_on_another_thread_and_keeps_its_place_in_the_order() {
    on_every_link(2, |group| {
        let text = |rank: usize| Traced(rank.to_string().repeat(2 << 20));
        let broadcast = group.broadcast_value_owned(Some(text(group.rank())), 1);
        let (gather, all_gather) = (
            group.gather_value_owned(text(group.rank()), 0),
            group.all_gather_value_owned(text(group.rank())),
        );
        assert_eq!(group.all_reduce([1], Sum).wait().unwrap(), [2]);
        assert!(block_on(broadcast).unwrap() == text(1));
        assert!(
            block_on(gather).unwrap() == if group.rank() == 0 { vec![text(0), text(1)] } else { Vec::new() }
        );
        assert!(block_on(all_gather).unwrap() == [text(0), text(1)]);
        assert!(!SERDE_THREADS.lock().unwrap().contains(&thread::current().id()));
    });
}

#[test]
fn an_owned_value_that_cannot_be_serialised_is_named_on_every_rank() {
    on_every_link(2, |group| {
        let (work, phrase) = match group.rank() {
            0 => (group.all_gather_value(&Traced("fine".into())), "rank 1 could not serialise"),
            _ => (group.all_gather_value_owned(Traced(String::new())), "it is empty"),
        };
        let error = work.wait().unwrap_err();
        assert_error(&error, ErrorKind::InvalidData, &[phrase]);
        assert_eq!(error.ranks(), [1]);
        assert_healthy(&group);
    });
}

/// A value that serde cannot finish until a sender is dropped.
#[derive(Debug, Default)]
struct Stuck(Option<mpsc::Receiver<()>>);

impl Serialize for Stuck {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let _ = self.0.as_ref().map(mpsc::Receiver::recv);
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Stuck {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer).map(|()| Self(None))
    }
}

#[test]
fn a_rank_whose_worker_is_stuck_is_the_one_that_is_named() {
    let groups = collectix::Builder::new().timeout(Duration::from_secs(1)).dump_dir(None).local(4).unwrap();
    let (_release, stuck) = mpsc::channel();
    let values = [Stuck(None), Stuck(None), Stuck(None), Stuck(Some(stuck))];
    let works =
        Vec::from_iter(groups.iter().zip(values).map(|(group, value)| group.all_gather_value_owned(value)));
    for work in works {
        assert_eq!(work.wait().unwrap_err().ranks(), [3]);
    }
}

#[test]
fn owned_and_borrowed_sparse_rows_match() {
    let groups = collectix::local(2).unwrap();
    let (indices, values) = (Vec::from_iter(0..100_000), vec![1_u32; 100_000]);
    let borrowed = groups[0].all_reduce_sparse(&indices, &values, 1, Sum);
    let sum = block_on(groups[1].all_reduce_sparse_owned(indices.clone(), values, 1, Sum)).unwrap();
    assert!(sum.indices == indices && sum.values == [2; 100_000] && sum == borrowed.wait().unwrap());

    let mut refusal = groups[0].all_reduce_sparse_owned(vec![1], vec![1_u32; 3], 2, Sum).wait().unwrap_err();
    assert_eq!(refusal.take_buffer(), Some((vec![1_u64], vec![1_u32; 3])));
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_is_reported_although_its_flight_record_blocks() {
    use rustix::fs::{CWD, Mode, mkfifoat};

    let dir = tempfile::tempdir().unwrap();
    let fifo = dir.path().join("rank-0.partial");
    mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR).unwrap();
    let groups = collectix::Builder::new().dump_dir(Some(dir.path().into())).local(2).unwrap();
    let children = finish(groups.iter().map(|group| group.split(0, 0)));

    let works = [children[0].all_reduce(vec![1], Sum), children[1].all_reduce(vec![1, 2], Sum)];
    assert!(works.iter().all(|work| work.wait_timeout(TIMEOUT)));
    let [blocked, other] = works.map(|work| work.wait().unwrap_err());
    assert_eq!([blocked.kind(), other.kind()], [ErrorKind::Mismatch; 2]);
    assert!(!blocked.to_string().contains("flight record"), "{blocked}");
    assert_eq!(finish(groups.iter().map(|group| group.all_reduce([1], Sum))), [[2]; 2]);

    // The record was taken at the failure, and is written as soon as the disk allows.
    assert!(std::fs::read_to_string(fifo).unwrap().contains("the ranks disagree"));
}
