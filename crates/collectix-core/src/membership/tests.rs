//! Runs councils over a network that delays, partitions and kills at random.

use std::collections::VecDeque;

use fastrand::Rng;

use super::*;

const PATIENCE: Duration = Duration::from_secs(1);

enum Traffic {
    Word(Word),
    /// The end of a dead member's connection, which comes after all that it sent.
    Hangup,
}

struct Network {
    councils: Vec<Council>,
    is_dead: Vec<bool>,
    /// Traffic passes only between members on the same side.
    side: Vec<bool>,
    /// By sender, then receiver.
    lines: Vec<Vec<VecDeque<Traffic>>>,
    now: Duration,
    rng: Rng,
}

impl Network {
    fn new(size: usize, seed: u64) -> Self {
        Self {
            councils: (0..size).map(|me| Council::new(me, size)).collect(),
            is_dead: vec![false; size],
            side: vec![false; size],
            lines: (0..size).map(|_| (0..size).map(|_| VecDeque::new()).collect()).collect(),
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
        }
    }

    /// What the member had not quite sent is lost.
    fn kill(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.is_dead[rank], true) {
            for line in &mut self.lines[rank] {
                line.truncate(self.rng.usize(..=line.len() + 2));
                line.push_back(Traffic::Hangup);
            }
        }
    }

    fn living(&self) -> Vec<usize> {
        (0..self.councils.len()).filter(|&rank| !self.is_dead[rank]).collect()
    }

    /// Lets time pass, and each line deliver with the given odds.
    fn advance(&mut self, odds: f32) {
        self.now += Duration::from_millis(self.rng.u64(..30));
        for to in self.living() {
            for from in 0..self.councils.len() {
                while self.side[from] == self.side[to] && self.rng.f32() < odds {
                    match self.lines[from][to].pop_front() {
                        Some(Traffic::Word(word)) => self.councils[to].hear(from, word),
                        Some(Traffic::Hangup) => self.councils[to].bury(from),
                        None => break,
                    }
                }
            }
            self.councils[to].step(self.now);
            for (peer, word) in self.councils[to].outbox() {
                self.lines[to][peer].push_back(Traffic::Word(word));
            }
        }
        let decisions: Vec<_> = self.decisions().into_iter().flatten().collect();
        assert!(decisions.windows(2).all(|pair| pair[0] == pair[1]), "{decisions:?}");
    }

    fn settle(&mut self) {
        while self.living().iter().any(|&rank| self.councils[rank].is_sitting()) {
            self.advance(1.0);
        }
    }

    fn vote_yes(&mut self, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| self.councils[rank].vote(true, PATIENCE));
    }

    fn decisions(&self) -> Vec<Option<Decision>> {
        self.living()
            .iter()
            .map(|&rank| self.councils[rank].decision().map(|decision| (**decision).clone()))
            .collect()
    }
}

fn without(missing: &[usize]) -> Option<Decision> {
    Some(Decision { missing: missing.to_vec(), dead: Vec::new(), approved: true })
}

#[test]
fn one_no_defeats_the_motion_without_waiting_out_the_vote() {
    let mut network = Network::new(5, 0);
    (0..5).for_each(|rank| network.councils[rank].vote(rank != 3, PATIENCE));
    network.settle();
    assert_eq!(
        network.decisions(),
        vec![Some(Decision { missing: Vec::new(), dead: Vec::new(), approved: false }); 5]
    );
    assert!(network.now < PATIENCE / 4);
}

#[test]
fn the_last_member_alive_decides_alone() {
    let mut network = Network::new(4, 0);
    [0, 1, 3].into_iter().for_each(|rank| network.kill(rank));
    network.vote_yes([2]);
    network.settle();
    assert_eq!(
        network.decisions(),
        [Some(Decision { missing: vec![0, 1, 3], dead: vec![0, 1, 3], approved: true })]
    );
}

#[test]
fn a_member_that_never_votes_is_left_out_when_the_vote_closes() {
    let mut network = Network::new(4, 0);
    network.vote_yes(1..4);
    network.settle();
    assert_eq!(network.decisions(), vec![without(&[0]); 4]);
    assert!(network.now >= PATIENCE);
}

#[test]
fn only_the_larger_side_of_a_partition_decides() {
    let mut network = Network::new(5, 0);
    network.side[..2].fill(true);
    network.vote_yes(0..5);
    network.settle();
    assert_eq!(network.decisions(), [None, None, without(&[0, 1]), without(&[0, 1]), without(&[0, 1])]);
    assert_eq!(network.councils[0].silent(), [2, 3, 4]);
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
        let (size, odds, deadliness) = (network.councils.len(), network.rng.f32(), network.rng.u32(1..8));
        for _ in 0..network.rng.usize(..300) {
            let rank = network.rng.usize(..size);
            match network.rng.u32(..100) {
                roll if roll < deadliness => network.kill(rank),
                10..16 => network.side[rank] ^= true,
                16..20 => network.councils[network.rng.usize(..size)].excuse(rank),
                20..40 => network.councils[rank].vote(network.rng.bool(), PATIENCE / 8),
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
        let mut council = Council::new(0, 3);
        council.hear(1, Word::Decided(Arc::new(Decision { missing, dead: Vec::new(), approved: true })));
        assert_eq!(council.decision(), None);
    }
}

#[test]
fn a_member_gives_up_by_its_own_patience() {
    let mut council = Council::new(0, 5);
    council.hear(1, Word::Hello { vote: None, open_for: Duration::MAX });
    council.step(Duration::ZERO);
    council.vote(true, PATIENCE);
    council.step(Duration::ZERO);
    assert_eq!(council.step(PATIENCE + DELIBERATION.1), None);
}
