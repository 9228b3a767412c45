//! Runs agreements over a network that delays, partitions and kills at random.

use std::collections::VecDeque;

use fastrand::Rng;

use std::sync::Arc;
use std::time::Duration;

use super::agreement::{Agreement, DECISION_TIME};
use super::paxos::Electorate;
use crate::control::{Decision, PaxosMessage, Vote};

const TIMEOUT: Duration = Duration::from_secs(1);

enum Traffic {
    PaxosMessage(PaxosMessage),
    /// The end of a dead member's connection, which comes after all that it sent.
    Hangup,
}

struct Network {
    agreements: Vec<Agreement>,
    is_dead: Vec<bool>,
    /// Traffic passes only between members on the same side.
    side: Vec<bool>,
    /// By sender, then receiver.
    channels: Vec<Vec<VecDeque<Traffic>>>,
    now: Duration,
    rng: Rng,
}

impl Network {
    fn new(size: usize, seed: u64) -> Self {
        Self {
            agreements: (0..size).map(|me| among(me, size)).collect(),
            is_dead: vec![false; size],
            side: vec![false; size],
            channels: (0..size).map(|_| (0..size).map(|_| VecDeque::new()).collect()).collect(),
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
        }
    }

    /// What the member had not quite sent is lost.
    fn kill(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.is_dead[rank], true) {
            for line in &mut self.channels[rank] {
                line.truncate(self.rng.usize(..=line.len() + 2));
                line.push_back(Traffic::Hangup);
            }
        }
    }

    fn living(&self) -> Vec<usize> {
        (0..self.agreements.len()).filter(|&rank| !self.is_dead[rank]).collect()
    }

    /// Lets time pass, and each line deliver with the given odds.
    fn advance(&mut self, odds: f32) {
        self.now += Duration::from_millis(self.rng.u64(..30));
        for to in self.living() {
            for from in 0..self.agreements.len() {
                while self.side[from] == self.side[to] && self.rng.f32() < odds {
                    match self.channels[from][to].pop_front() {
                        Some(Traffic::PaxosMessage(message)) => {
                            self.agreements[to].handle_message(from, message)
                        }
                        Some(Traffic::Hangup) => self.agreements[to].mark_dead(from),
                        None => break,
                    }
                }
            }
            self.agreements[to].step(self.now);
            for (peer, message) in self.agreements[to].outbox() {
                self.channels[to][peer].push_back(Traffic::PaxosMessage(message));
            }
        }
        let decisions: Vec<_> = self.decisions().into_iter().flatten().collect();
        assert!(decisions.windows(2).all(|pair| pair[0] == pair[1]), "{decisions:?}");
    }

    fn settle(&mut self) {
        while self.living().iter().any(|&rank| self.agreements[rank].is_running()) {
            self.advance(1.0);
        }
    }

    fn vote_yes(&mut self, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| self.agreements[rank].vote(Vote::Plain(true), TIMEOUT));
    }

    fn decisions(&self) -> Vec<Option<Decision>> {
        self.living()
            .iter()
            .map(|&rank| self.agreements[rank].decision().map(|decision| (**decision).clone()))
            .collect()
    }
}

fn among(me: usize, size: usize) -> Agreement {
    Agreement::new(me, Electorate { size, voters: size })
}

/// A transitional group, of which only the first `voters` were members before.
fn transition(size: usize, voters: usize, seed: u64) -> Network {
    let agreements = (0..size).map(|me| Agreement::new(me, Electorate { size, voters })).collect();
    Network { agreements, ..Network::new(size, seed) }
}

fn without(missing: &[usize]) -> Option<Decision> {
    Some(Decision { missing: missing.to_vec(), dead: Vec::new(), approved: true, admitted: Vec::new() })
}

#[test]
fn one_no_defeats_the_agreement_without_waiting_out_the_vote() {
    let mut network = Network::new(5, 0);
    (0..5).for_each(|rank| network.agreements[rank].vote(Vote::Plain(rank != 3), TIMEOUT));
    network.settle();
    assert_eq!(
        network.decisions(),
        vec![
            Some(Decision { missing: Vec::new(), dead: Vec::new(), approved: false, admitted: Vec::new() });
            5
        ]
    );
    assert!(network.now < TIMEOUT / 4);
}

#[test]
fn the_last_member_alive_decides_alone() {
    let mut network = Network::new(4, 0);
    [0, 1, 3].into_iter().for_each(|rank| network.kill(rank));
    network.vote_yes([2]);
    network.settle();
    assert_eq!(
        network.decisions(),
        [Some(Decision {
            missing: vec![0, 1, 3],
            dead: vec![0, 1, 3],
            approved: true,
            admitted: Vec::new()
        })]
    );
}

#[test]
fn a_member_that_never_votes_is_left_out_when_the_vote_closes() {
    let mut network = Network::new(4, 0);
    network.vote_yes(1..4);
    network.settle();
    assert_eq!(network.decisions(), vec![without(&[0]); 4]);
    assert!(network.now >= TIMEOUT);
}

#[test]
fn only_the_larger_side_of_a_partition_decides() {
    let mut network = Network::new(5, 0);
    network.side[..2].fill(true);
    network.vote_yes(0..5);
    network.settle();
    assert_eq!(network.decisions(), [None, None, without(&[0, 1]), without(&[0, 1]), without(&[0, 1])]);
    assert_eq!(network.agreements[0].silent(), [2, 3, 4]);
}

#[test]
fn rank_zero_breaks_an_even_split() {
    let mut network = Network::new(4, 0);
    network.side[1..3].fill(true);
    network.vote_yes(0..4);
    network.settle();
    assert_eq!(network.decisions(), [without(&[1, 2]), None, None, without(&[1, 2])]);
}

#[test]
fn the_living_decide_alike_through_any_chaos_and_do_so_once_it_ends() {
    for seed in 0..5000 {
        let mut network = Network::new(2 + seed as usize % 6, seed);
        let (size, odds, deadliness) = (network.agreements.len(), network.rng.f32(), network.rng.u32(1..8));
        for _ in 0..network.rng.usize(..300) {
            let rank = network.rng.usize(..size);
            match network.rng.u32(..100) {
                roll if roll < deadliness => network.kill(rank),
                10..16 => network.side[rank] ^= true,
                16..20 => network.agreements[network.rng.usize(..size)].mark_absent(rank),
                20..40 => network.agreements[rank].vote(Vote::Plain(network.rng.bool()), TIMEOUT / 8),
                _ => {}
            }
            network.advance(odds);
        }
        network.side.fill(false);
        network.settle();
        network.vote_yes(network.living());
        network.settle();
        assert!(network.decisions().iter().all(Option::is_some), "seed {seed}");
    }
}

#[test]
fn a_decision_that_no_member_could_make_is_ignored() {
    for missing in [vec![3], vec![2, 1], vec![1; 1000]] {
        let mut agreement = among(0, 3);
        agreement.handle_message(
            1,
            PaxosMessage::Decided(Arc::new(Decision {
                missing,
                dead: Vec::new(),
                approved: true,
                admitted: Vec::new(),
            })),
        );
        assert_eq!(agreement.decision(), None);
    }
}

#[test]
fn a_member_gives_up_by_its_own_patience() {
    let mut agreement = among(0, 5);
    agreement.handle_message(1, PaxosMessage::Hello { vote: None, open_for: Duration::MAX });
    agreement.step(Duration::ZERO);
    agreement.vote(Vote::Plain(true), TIMEOUT);
    agreement.step(Duration::ZERO);
    assert_eq!(agreement.step(TIMEOUT + DECISION_TIME.1), None);
}

#[test]
fn newcomers_that_are_cut_off_neither_decide_nor_hold_the_members_up_for_their_timeout() {
    let mut network = transition(5, 2, 0);
    network.side[2..].fill(true);
    (0..5).for_each(|rank| network.agreements[rank].vote(Vote::Plain(true), Duration::from_secs(600)));
    network.settle();
    assert_eq!(network.decisions(), [without(&[2, 3, 4]), without(&[2, 3, 4]), None, None, None]);
    assert!(network.now < Duration::from_secs(11));
}

#[test]
fn newcomers_do_not_go_on_once_every_member_has_died() {
    let mut network = transition(4, 1, 0);
    network.kill(0);
    network.vote_yes(1..4);
    network.settle();
    assert_eq!(network.decisions(), [None, None, None]);
}

#[test]
fn the_living_of_a_transitional_group_decide_alike_through_any_chaos() {
    let mut decided = 0;
    for seed in 0..3000 {
        let size = 3 + seed as usize % 5;
        let mut network = transition(size, 1 + seed as usize / 5 % (size - 1), seed);
        let odds = network.rng.f32();
        for _ in 0..300 {
            let rank = network.rng.usize(..size);
            match network.rng.u32(..100) {
                0 => network.kill(rank),
                10..16 => network.side[rank] ^= true,
                20..40 => network.agreements[rank].vote(Vote::Plain(true), TIMEOUT / 8),
                _ => {}
            }
            network.advance(odds);
        }
        decided += usize::from(network.decisions().iter().any(Option::is_some));
    }
    assert!(decided > 1500, "{decided}");
}
