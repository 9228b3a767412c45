//! Between hosts, a long exchange waits for its partner.

use collectix::Algorithm::{self, Bruck, HalvingDoubling, RecursiveDoubling, TwoLevel};
use collectix::ReduceOp::Sum;
use collectix::{ErrorKind, bf16};
use collectix_sim::{Blank, Fault, Simulation, compute};

use super::*;

/// How many frames leave ranks 0 to 2 in a call that rank 3 never makes.
fn frames_without_rank_3(algorithm: Algorithm, bytes: usize) -> u64 {
    let simulation = Simulation::new(4).network(plain_network(1, "")).timing_only().timeout(SECOND);
    let report = simulation.run(async |group| {
        if group.rank() == 3 {
            return compute(10 * SECOND).await;
        }
        let call = group.with_algorithm(algorithm).all_reduce(Blank::<u8>::new(bytes), Sum);
        let error = call.await.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[3][..]));
    });
    report.unwrap().messages()
}

#[test]
fn a_partner_that_has_not_come_to_the_exchange_gets_only_two_frames() {
    // Ranks 0 and 1 complete their exchange. The messages from 2 to 3, from 0 to 2 and from 1 to 3 are held.
    let frames = |each_way: u64| 2 * each_way + 3 * 2;
    let counted = [2, 3].map(|each_way| frames_without_rank_3(RecursiveDoubling, each_way << 18));
    assert_eq!(counted, [2, 3].map(frames));
}

#[test]
fn a_rank_that_has_received_nothing_in_a_shift_sends_only_one_frame() {
    // Each part is a frame and a half. Ranks 0 and 2 give each other two parts. The messages from 1 to 3, from 0 to 1
    // and from 2 to 3 are held.
    assert_eq!(frames_without_rank_3(Bruck, 6 << 18), 2 * 3 + 3);
}

#[test]
fn ranks_stay_in_step_through_the_rounds_of_a_long_bruck_all_reduce() {
    let time = |algorithm| {
        let simulation = Simulation::new(8).network(plain_network(1, "")).timing_only();
        let report = simulation.run(async |group| {
            group.with_algorithm(algorithm).all_reduce(Blank::<u8>::new(64 << 20), Sum).await.unwrap();
        });
        report.unwrap().elapsed().as_secs_f64()
    };
    // The two algorithms send the same bytes in the same number of steps. Ranks that fall out of step take 1.7 times as long.
    let ratio = time(Bruck) / time(HalvingDoubling);
    assert!(ratio < 1.3, "{ratio}");
}

#[test]
fn long_exchanges_end_with_the_right_result_however_late_the_ranks_are() {
    const LEN: usize = 1_200_000;
    for (seed, (ranks, ranks_per_host)) in (0..).zip([(3, 1), (4, 1), (6, 1), (8, 2)]) {
        let simulation = Simulation::new(ranks).seed(seed).network(plain_network(ranks_per_host, ""));
        let report = simulation.fault(Fault::slow_link(0, 2, 3.0)).run(async |group| {
            let (me, total) = (group.rank(), (ranks * (ranks - 1) / 2) as u32);
            let own = || vec![me as u32; LEN];
            for (turn, algorithm) in
                [HalvingDoubling, RecursiveDoubling, TwoLevel, Bruck].into_iter().enumerate()
            {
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
            let bruck = group.with_algorithm(Bruck);
            assert!(bruck.reduce_scatter(own(), Sum).await.unwrap() == part);
            assert!(bruck.all_gather(vec![me as u32; LEN / ranks]).await.unwrap() == whole);
            // The partial results of this type are wider than its elements, and live in scratch memory.
            for group in [halving, bruck] {
                let sums = group.all_reduce(vec![bf16::ONE; 2 * LEN], Sum).await.unwrap();
                assert!(sums == vec![bf16::from_f32(ranks as f32); 2 * LEN]);
            }
        });
        assert_eq!(report.unwrap().survivors().count(), ranks);
    }
}
