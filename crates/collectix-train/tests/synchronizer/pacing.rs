//! No poll and no drop does work in proportion to the model. Polls and bytes are counted, and nothing is timed.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

use collectix::bf16;
use collectix_sim::Simulation;
use collectix_train::{Options, Parameter, Synchronizer, Wire};

use crate::{on_ranks, start};

/// One parameter, so that yielding between parameters or buckets is not enough.
const LEN: usize = 1 << 20;
/// The least number of polls for one pass over the model.
const POLLS_PER_PASS: usize = LEN / (32 << 10);

async fn count_polls<T>(future: impl Future<Output = T>) -> (T, usize) {
    let (mut future, mut polls) = (pin!(future), 0);
    let output = poll_fn(|context| {
        polls += 1;
        future.as_mut().poll(context)
    });
    (output.await, polls)
}

/// The polls of `new`, `finish` and `gather`. In the simulator a collective takes a fixed, small number of them.
fn polls_of_a_step(options: &Options, has_gradient: bool) -> [usize; 3] {
    let step = async |group| {
        let mut weights = vec![bf16::ONE; LEN];
        let parameters = [Parameter::new("w", &[LEN], &mut weights)];
        let (sync, new) = count_polls(Synchronizer::new(&group, parameters, options.clone())).await;
        let mut sync = sync.unwrap();
        sync.accumulate(2).unwrap();
        if has_gradient {
            sync.push(0, &vec![0.5_f32; LEN]).unwrap();
        }
        let (step, finish) = count_polls(sync.finish()).await;
        assert!(step.unwrap().norm().is_none_or(|norm| norm == 0.5 * (LEN as f64).sqrt()));
        let averaged = sync.gradients().flat_map(|(_, gradient)| gradient).filter(|&&value| value == 0.5);
        assert_eq!(averaged.count(), if has_gradient { LEN } else { 0 });
        let (gathered, gather) = count_polls(sync.gather([&mut weights])).await;
        gathered.unwrap();
        assert!(weights.iter().all(|&weight| weight == bf16::ONE));
        [new, finish, gather]
    };
    Simulation::new(1).run(step).unwrap().into_results().remove(0).unwrap()
}

#[test]
fn every_pass_over_the_model_takes_many_polls() {
    // Zeroing fresh memory counts as eight passes. `new` reads the weights and writes them, and leaves its zeroing to
    // the worker. `finish` leaves the scaling and the norm to the worker too, so those take no polls.
    let cases = [
        (Options::new(), true, [2, 0, 0]),
        // It zeroes the missing gradient.
        (Options::new(), false, [2, 1, 0]),
        (Options::new().clip_norm(f64::INFINITY), true, [2, 0, 0]),
        // It zeroes and fills a second buffer.
        (Options::new().wire(Wire::Bf16), true, [2, 9, 0]),
        (Options::new().survive(true), true, [2, 9, 0]),
        // It zeroes its part. `gather` zeroes a buffer, reads the weights and writes them.
        (Options::new().sharded(true), true, [2, 8, 10]),
    ];
    for (options, has_gradient, passes) in cases {
        let polls = polls_of_a_step(&options, has_gradient);
        assert_eq!(polls.map(|polls| polls / POLLS_PER_PASS), passes, "{polls:?} polls with {options:?}");
    }
}

thread_local! {
    static LARGEST_FREED: Cell<usize> = const { Cell::new(0) };
}

struct WatchedAllocator;

#[global_allocator]
static ALLOCATOR: WatchedAllocator = WatchedAllocator;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for WatchedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that it needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LARGEST_FREED.set(LARGEST_FREED.get().max(layout.size()));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn dropping_a_synchronizer_frees_no_large_buffer_on_the_caller() {
    on_ranks(1, async |group| {
        let mut sync = start(&group, &[LEN], Options::new().sharded(true).survive(true)).await;
        sync.begin(1).unwrap();
        sync.finish().await.unwrap();
        sync.gather([vec![0.0; LEN]]).await.unwrap();
        LARGEST_FREED.set(0);
        drop(sync);
        assert!((1..LEN).contains(&LARGEST_FREED.get()), "{} bytes", LARGEST_FREED.get());
    });
}
