//! Between hosts, a long exchange waits for its partner.

use collectix::Algorithm::{HalvingDoubling, RecursiveDoubling, TwoLevel};
use collectix::ReduceOp::Sum;
use collectix::{ErrorKind, bf16};
use collectix_sim::{Blank, Fault, Simulation, compute};

use super::*;

/// How many frames leave ranks 0 to 2 in a call that rank 3 never makes.
fn frames_without_rank_3(bytes: usize) -> u64 {
    let simulation = Simulation::new(4).network(plain_network(1, "")).timing_only().timeout(SECOND);
    let report = simulation.run(async |group| {
        if group.rank() == 3 {
            return compute(10 * SECOND).await;
        }
        let call = group.with_algorithm(RecursiveDoubling).all_reduce(Blank::<u8>::new(bytes), Sum);
        let error = call.await.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[3][..]));
    });
    report.unwrap().messages()
}

#[test]
fn a_partner_that_has_not_come_to_the_exchange_gets_only_two_frames() {
    // Ranks 0 and 1 complete their exchange. The messages from 2 to 3, from 0 to 2 and from 1 to 3 are held.
    let frames = |each_way: u64| 2 * each_way + 3 * 2;
    assert_eq!([2, 3].map(|each_way| frames_without_rank_3(each_way << 18)), [2, 3].map(frames));
}

#[test]
fn long_exchanges_end_with_the_right_result_however_late_the_ranks_are() {
    const LEN: usize = 1_200_000;
    for (seed, (ranks, ranks_per_host)) in (0..).zip([(3, 1), (4, 1), (6, 1), (8, 2)]) {
        let simulation = Simulation::new(ranks).seed(seed).network(plain_network(ranks_per_host, ""));
        let report = simulation.fault(Fault::slow_link(0, 2, 3.0)).run(async |group| {
            let (me, total) = (group.rank(), (ranks * (ranks - 1) / 2) as u32);
            let own = || vec![me as u32; LEN];
            for (turn, algorithm) in [HalvingDoubling, RecursiveDoubling, TwoLevel].into_iter().enumerate() {
                compute(((me + turn) % 3) as u32 * 5 * MILLISECOND).await;
                let sums = group.with_algorithm(algorithm).all_reduce(own(), Sum).await.unwrap();
                assert!(sums == vec![total; LEN]);
            }
            let (halving, doubling) =
                (group.with_algorithm(HalvingDoubling), group.with_algorithm(RecursiveDoubling));
            let sums = halving.reduce(own(), Sum, 1).await.unwrap();
            assert!(me != 1 || sums == vec![total; LEN]);
            let part = halving.reduce_scatter(own(), Sum).await.unwrap();
            assert!(part == vec![total; LEN / ranks]);
            let whole = doubling.all_gather(vec![me as u32; LEN / ranks]).await.unwrap();
            assert!(whole.chunks(LEN / ranks).zip(0..).all(|(part, rank)| part == vec![rank; LEN / ranks]));
            // The partial results of this type are wider than its elements, and live in scratch memory.
            let sums = halving.all_reduce(vec![bf16::ONE; 2 * LEN], Sum).await.unwrap();
            assert!(sums == vec![bf16::from_f32(ranks as f32); 2 * LEN]);
        });
        assert_eq!(report.unwrap().survivors().count(), ranks);
    }
}
