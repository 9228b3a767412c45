use super::*;

#[test]
fn a_late_rank_is_found_whatever_the_clocks_say() {
    let mut scene = Scene::run(4, 10, |call, rank| call * 20 * MS + if rank == 2 { 5 * MS } else { 0 });
    scene.skew(1, 60_000 * MS);
    scene.says(
        "stragglers\n  rank 2 came last to 10 of 10 calls on group \"world\", typically by 5.0ms, 50.0ms",
    );
}

#[test]
fn jitter_makes_no_straggler() {
    for (seed, ranks) in [(1, 2), (2, 3), (3, 8), (4, 100)] {
        let mut roll = dice(seed);
        Scene::run(ranks, 200, |call, _| call * 20 * MS + roll(5 * MS)).says("stragglers: none");
    }
}

#[test]
fn one_long_pause_is_shown_but_is_no_habit() {
    let scene =
        Scene::run(4, 20, |call, rank| (call * 99 + if (call, rank) == (6, 3) { 80 } else { 0 }) * MS);
    scene.says("none stands out in 20 calls\n  longest delay: rank 3 came 80.0ms late to call #7");
}

#[test]
fn a_rank_whose_calls_are_still_queued_keeps_nobody_waiting() {
    // Rank 1 makes each call long after rank 0 does, but before the previous one has ended.
    Scene::run(2, 50, |call, rank| if rank == 1 { call * MS / 2 } else { 0 }).says("stragglers: none");
}

#[test]
fn a_rank_late_only_to_the_first_call_of_each_burst_is_found() {
    let scene = Scene::run(4, 100, |call, rank| call / 10 * 50 * MS + if rank == 1 { 3 * MS } else { 0 });
    scene.says("rank 1 came last to 10 of 100 calls");
}

#[test]
fn all_ranks_of_a_slow_host_are_found() {
    let mut roll = dice(7);
    let scene =
        Scene::run(64, 200, |call, rank| call * 20 * MS + roll(MS) + if rank < 4 { 5 * MS } else { 0 });
    (0..4).for_each(|rank| scene.says(&format!("rank {rank} came last")));
    assert_eq!(scene.report().matches("came last").count(), 4);
}

#[test]
fn a_root_that_leaves_a_broadcast_early_is_not_late() {
    let mut scene = Scene::new(2);
    for start in (0..20).map(|call| call * 10 * MS) {
        scene.done(0, start, start + 1).call = "broadcast(8 × u8, root 0)".into();
        scene.done(1, start, start + MS).call = "broadcast(8 × u8, root 0)".into();
    }
    scene.says("stragglers: unknown");
}
