//! Kills or stops a random rank at a random moment. `scripts/soak` does so many times.

use std::env;
use std::time::Duration;

use collectix::{ErrorKind, Group, Result};
use fastrand::Rng;

use crate::check::{self, assert_blames, assert_healthy, assert_within_a_second};
use crate::stage::{Job, Link, board, fate};

const DEADLINE: Duration = Duration::from_millis(700);

#[derive(Debug)]
struct Round {
    size: usize,
    link: Link,
    victim: usize,
    /// Or else it is killed.
    is_stopped: bool,
    delay: Duration,
    /// Whether the ranks vote on every step, or shrink at their first error.
    votes: bool,
    calls: Rng,
}

impl Round {
    fn draw(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_stopped = random.u8(..3) == 0;
        // One of two cannot tell a stopped peer from a partition.
        let size = random.usize(2 + usize::from(is_stopped)..=8);
        Self {
            size,
            link: random.choice([Link::Shm, Link::Tcp, Link::Mixed]).unwrap(),
            victim: random.usize(..size),
            is_stopped,
            delay: Duration::from_micros(random.u64(..40_000)),
            votes: random.bool(),
            calls: random.fork(),
        }
    }

    fn play(mut self, world: &Group) {
        println!("{self:?}");
        if world.rank() == self.victim {
            fate::after(self.delay, if self.is_stopped { fate::stop } else { fate::die });
        }
        let group = if self.is_stopped { world.with_timeout(DEADLINE) } else { world.clone() };
        let mut steps = 0;
        loop {
            let result = call(&group, &mut self.calls, steps).inspect_err(|error| {
                let (kind, what, allowed) = match self.is_stopped {
                    true => (ErrorKind::Timeout, "naming a stopped rank, after the deadline", DEADLINE),
                    false => (ErrorKind::PeerLost, "naming a killed rank", Duration::ZERO),
                };
                assert_blames(error, kind, self.victim, "");
                assert_within_a_second(what, board::since("fault").saturating_sub(allowed));
            });
            if !(if self.votes { group.agree(result.is_ok()).wait().unwrap() } else { result.is_ok() }) {
                break;
            }
            assert!(result.is_ok(), "a step counted that failed here");
            steps += 1;
        }
        let survivors = Vec::from_iter((0..self.size).filter(|&rank| rank != self.victim));
        assert_healthy(&group.shrink().wait().unwrap(), &survivors);
        if self.votes {
            board::assert_alike("steps", &steps.to_string());
        }
    }
}

/// Makes a random call, and checks any result that it has.
fn call(group: &Group, random: &mut Rng, salt: u64) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let count = random.choice([1, 1, 100, 100, 5000, 200_000]).unwrap();
    let part = |rank: usize, count| vec![salt << 8 | rank as u64; count];
    match random.u8(..6) {
        0 => {
            let root = random.usize(..size);
            assert!(group.broadcast(part(rank, count), root).wait()? == part(root, count));
        }
        1 => {
            let whole = Vec::from_iter((0..size).map(|rank| part(rank, count / size))).concat();
            assert!(group.all_gather(part(rank, count / size)).wait()? == whole);
        }
        2 => {
            let behind = (rank + size - 1) % size;
            let sent = group.send(part(rank, count), (rank + 1) % size, 0);
            assert!(group.recv(part(rank, count), behind, 0).wait()? == part(behind, count));
            sent.wait()?;
        }
        3 => group.barrier().wait()?,
        _ => check::sum(group, count, salt)?,
    }
    Ok(())
}

#[test]
fn survivors_name_a_random_victim_and_go_on() {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let first = number("TEST_SEED", 0);
    for seed in first..first + number("TEST_ROUNDS", 6) {
        let round = Round::draw(seed);
        if env::var_os("RANK").is_none() {
            println!("seed {seed}");
        }
        Job::new(round.size, round.link).run(|group| round.play(group));
    }
}
