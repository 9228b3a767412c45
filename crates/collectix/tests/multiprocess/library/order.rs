//! The library's calls are ordered on streams, and the host runs ahead of them.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::Stream;
use collectix_device::Event;

use crate::cluster::finish;
use crate::kernels::{Kernels, alias};
use crate::rank::{self, Path, Rank};

/// Each kernel overwrites what the call before it has summed, and a copy records each sum in between.
#[test]
fn the_host_queues_100_pairs_of_kernel_and_call_before_the_first_has_ended() {
    rank::run(2, Path::Library, |rank| {
        let _first = rank.warm_up(&rank.group);
        // A host that waits for its stream is behind any kernel. One that is only overloaded is ahead of the longer.
        let is_ahead =
            |seconds| rank.group.agree(queue_pairs(&rank, Duration::from_secs(seconds))).wait().unwrap();
        assert!(is_ahead(3) || is_ahead(20));
    });
}

/// Returns whether all the pairs were queued before the first kernel, which takes this long, had ended.
fn queue_pairs(rank: &Rank, first_kernel: Duration) -> bool {
    let stream = Stream::new(&rank.device).unwrap();
    let (group, mut buffer) = (rank.group.after(&stream), rank.upload(&[0; 4]));
    let seen = Vec::from_iter((0..100).map(|_| rank.upload(&[0; 4])));
    let kernels = Kernels::on(&stream);
    rank.group.barrier().wait().unwrap();

    kernels.fill(&buffer, 0, first_kernel);
    let first_kernel = Event::after(&stream).unwrap();
    let mut works = Vec::new();
    for (step, seen) in (0..).zip(&seen) {
        let given;
        (given, buffer) = alias(buffer);
        kernels.fill(&buffer, step + rank.me as u8, Duration::ZERO);
        let work = group.all_reduce(given, Sum);
        work.wait_on(&stream).unwrap();
        kernels.copy(&buffer, seen);
        works.push(work);
    }
    let is_ahead = !first_kernel.is_done().unwrap();

    stream.synchronize().unwrap();
    finish(works);
    for (step, seen) in (0..).zip(&seen) {
        assert_eq!(seen.to_vec().unwrap(), [2 * step + 1; 4]);
    }
    is_ahead
}

/// On rank 0 the first group's stream is late, and on rank 1 the second's. Kernels that were launched as their
/// streams became ready would be launched in opposite orders.
#[test]
fn calls_of_two_groups_end_whichever_stream_is_late() {
    rank::run(2, Path::Library, |rank| {
        let groups = [rank.group.clone(), rank.group.split(0, 0).wait().unwrap()];
        let _first = groups.each_ref().map(|group| rank.warm_up(group));
        let streams = [(); 2].map(|()| Stream::new(&rank.device).unwrap());
        let buffers = [1, 2].map(|value| rank.upload(&[value; 4]));
        let kernels = Kernels::on(&streams[rank.me]);
        kernels.fill(&buffers[rank.me], 10, Duration::from_millis(200));
        let calls = groups.iter().zip(&streams).zip(buffers);
        let sums = finish(calls.map(|((group, stream), buffer)| group.after(stream).all_reduce(buffer, Sum)));
        assert_eq!([sums[0].to_vec().unwrap(), sums[1].to_vec().unwrap()], [[11; 4], [12; 4]]);
    });
}
