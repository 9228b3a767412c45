use super::Place::*;
use super::*;

const WIDENED: Arithmetic = Arithmetic { widened: true, premultiplied: false, compressed: false };

fn in_place(chunks: usize, arithmetic: Arithmetic) -> Plan {
    Plan::new(1, BufferMap { chunks, input: 0..chunks, output: 0..chunks, in_place: true }, arithmetic)
}

fn apart(input: Chunks, output: Chunks) -> Plan {
    Plan::new(1, BufferMap { chunks: 4, input, output, in_place: false }, Arithmetic::default())
}

fn targets(schedule: &Schedule) -> Vec<Region> {
    schedule.writes.iter().map(|(write, _)| write.target().clone()).collect()
}

#[test]
fn a_step_trails_the_same_chunks_and_waits_for_overlapping_ones() {
    let mut plan = in_place(4, Arithmetic::default());
    plan.send(0, 0..2);
    plan.recv(0, 0..2);
    plan.recv(0, 2..3);
    plan.send(2, 1..4);
    plan.send(2, 2..3);
    let schedule = plan.schedule();
    let sends: Vec<_> = schedule.sends.iter().map(|&(_, dependency)| dependency).collect();
    let writes: Vec<_> = schedule.writes.iter().map(|&(_, dependency)| dependency).collect();
    assert_eq!(sends, [Dependency::None, Dependency::After(1), Dependency::Trailing(1)]);
    assert_eq!(writes, [Dependency::Trailing(0), Dependency::None]);
}

#[test]
fn messages_are_numbered_by_peer_and_direction() {
    let mut plan = in_place(1, Arithmetic::default());
    [2, 0, 2].into_iter().for_each(|peer| plan.send(peer, 0..1));
    plan.recv(2, 0..1);
    let schedule = plan.schedule();
    assert_eq!(schedule.sends.iter().map(|(send, _)| send.to.step).collect::<Vec<_>>(), [0, 0, 1]);
    assert_eq!(schedule.writes[0].0.message(), Some(Message::with(2)));
    assert_eq!(schedule.peers, [0, 2]);
}

#[test]
fn wide_results_stay_in_scratch_until_the_last_reduction_finishes_them() {
    let mut plan = in_place(1, WIDENED);
    plan.recv_reduce(0, 0..1);
    plan.recv_reduce(2, 0..1);
    plan.finish(0..1, 3);
    assert_eq!(targets(&plan.schedule()), [Sums.at(0..1), Output.at(0..1)]);
}

#[test]
fn a_single_wide_reduction_needs_no_scratch() {
    let mut plan = in_place(1, WIDENED);
    plan.recv_reduce(0, 0..1);
    plan.finish(0..1, 2);
    assert!(!plan.schedule().uses_sums);
}

#[test]
fn chunks_that_pass_through_are_united_in_transit() {
    let mut plan = apart(1..2, 0..0);
    plan.recv(2, 2..4);
    plan.send(0, 1..4);
    let schedule = plan.schedule();
    assert_eq!(targets(&schedule), [Transit.at(2..4), Transit.at(1..2)]);
    assert_eq!(schedule.sends[0].0.from, Transit.at(1..4));
}

#[test]
fn partial_results_never_pass_through_transit() {
    let mut plan = apart(0..4, 1..2);
    plan.recv_reduce(0, 1..2);
    plan.recv_reduce(2, 1..3);
    plan.finish(1..2, 3);
    assert!(!plan.schedule().uses_transit);
}

#[test]
#[should_panic(expected = "rank 1 does not hold 0..2")]
fn sending_a_chunk_that_never_arrived_panics() {
    apart(1..2, 0..4).send(0, 0..2);
}

#[test]
#[should_panic(expected = "rank 1 never finishes 0..1")]
fn leaving_a_wide_result_unfinished_panics() {
    let mut plan = in_place(1, WIDENED);
    plan.recv_reduce(0, 0..1);
    plan.schedule();
}
