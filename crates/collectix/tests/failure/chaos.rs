//! Runs checked calls while the network fails again and again, and allows no error. `scripts/chaos` runs this.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use collectix::{Group, ReduceOp};
use fastrand::Rng;

use crate::check::Reconnections;
use crate::stage::network::{self, Rule};
use crate::stage::{Job, Link, board};

/// Longer than any fault, and than the recovery from several at once.
const TIMEOUT: Duration = Duration::from_secs(30);
const FAULTS_PER_JOB: usize = 25;
/// Each layout gives the host of each rank.
const LAYOUTS: [&[usize]; 5] =
    [&[0, 1, 2, 3], &[0, 1, 2, 3, 4], &[0, 0, 1, 1, 2, 3], &[0, 1, 2, 3, 4, 5], &[0, 1, 2, 3, 4, 5, 6, 7]];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Reset,
    Flap,
    ForgottenFlows,
    OneWayLoss,
    FlippedBits,
}

#[derive(Debug)]
struct Fault {
    kind: Kind,
    host: usize,
    /// The only other host whose traffic is hit, if not all are.
    other: Option<usize>,
    duration: Duration,
    seed: u64,
}

impl Fault {
    fn draw(random: &mut Rng, hosts: usize) -> Self {
        use Kind::*;
        let host = random.usize(..hosts);
        let longest = if random.u8(..10) == 0 { 6000 } else { 500 };
        Self {
            kind: [Reset, Flap, ForgottenFlows, OneWayLoss, FlippedBits][random.usize(..5)],
            host,
            other: random.bool().then(|| (host + random.usize(1..hosts)) % hosts),
            duration: Duration::from_millis(random.u64(20..longest)),
            seed: random.u64(..),
        }
    }

    /// Returns once the fault is over. Flows stay forgotten for good.
    fn strike(&self) {
        let (host, mut random) = (self.host, Rng::with_seed(self.seed));
        let _rule = match self.kind {
            Kind::Reset => return network::reset(host, self.other),
            Kind::ForgottenFlows => return network::forget_flows(host, self.other, || random.u8(..3) > 0),
            Kind::Flap => {
                network::unplug(host);
                thread::sleep(self.duration);
                return network::plug(host);
            }
            Kind::OneWayLoss => Rule::drop_incoming(host, self.other),
            Kind::FlippedBits => {
                Rule::flip_bits(host, self.other, random.usize(..8 * 200), random.u32(2..30))
            }
        };
        thread::sleep(self.duration);
    }
}

/// Strikes up to three faults at once, and then waits until the job has moved again.
fn sabotage(faults: &[Fault], mut random: Rng, steps: &AtomicU64) {
    let mut rest = faults;
    while let Some(burst) =
        rest.split_off(..random.usize(1..=3).min(rest.len())).filter(|burst| !burst.is_empty())
    {
        println!("striking {burst:?}");
        thread::scope(|scope| burst.iter().for_each(|fault| _ = scope.spawn(|| fault.strike())));
        let (before, since) = (steps.load(Relaxed), Instant::now());
        board::until(|| steps.load(Relaxed) >= before + 4);
        println!("took {} ms: four steps, after a fault", since.elapsed().as_millis());
    }
}

/// One call whose every element depends on the step, its place and its rank.
fn checked_step(group: &Group, step: u64, random: &mut Rng) {
    let (me, size) = (group.rank(), group.size());
    let len = [1, 100, 3000, 40_000][random.usize(..4)] * if random.u8(..40) == 0 { 10 } else { 1 };
    let element = move |rank: usize, index: usize| (step + 1) * 1_000_003 * (rank as u64 + 1) + index as u64;
    let part = |rank: usize, skip: usize| (skip..skip + len).map(move |index| element(rank, index));
    let (result, expected): (Vec<u64>, Vec<u64>) = match random.u8(..5) {
        0 => {
            let sums = (0..len).map(|index| (0..size).map(|rank| element(rank, index)).sum());
            (group.all_reduce(Vec::from_iter(part(me, 0)), ReduceOp::Sum).wait().unwrap(), sums.collect())
        }
        1 => {
            let input = Vec::from_iter((0..size).flat_map(|to| part(me, to * len)));
            (
                group.all_to_all(input).wait().unwrap(),
                (0..size).flat_map(|from| part(from, me * len)).collect(),
            )
        }
        2 => {
            let root = random.usize(..size);
            (group.broadcast(Vec::from_iter(part(me, 0)), root).wait().unwrap(), part(root, 0).collect())
        }
        3 => {
            let shift = random.usize(1..size);
            let (to, from) = ((me + shift) % size, (me + size - shift) % size);
            let sent = group.send(Vec::from_iter(part(me, 0)), to, 0);
            let received = group.recv(vec![0; len], from, 0).wait().unwrap();
            sent.wait().unwrap();
            (received, part(from, 0).collect())
        }
        _ => return assert!(group.agree(true).wait().unwrap(), "step {step} left a rank out"),
    };
    assert!(result == expected, "step {step} has a wrong result");
}

fn run_job(seed: u64, faults: usize) -> Vec<Kind> {
    let mut random = Rng::with_seed(seed);
    let layout = LAYOUTS[random.usize(..LAYOUTS.len())];
    let faults = Vec::from_iter((0..faults).map(|_| Fault::draw(&mut random, layout[layout.len() - 1] + 1)));
    let (last, faults_before) = faults.split_last().unwrap();
    let job = Job::new(layout.len(), Link::Hosts(layout)).timeout(TIMEOUT).limit(20 * TIMEOUT);
    job.run_and_exit(|group| {
        let (steps, is_over, bursts) = (AtomicU64::new(0), AtomicBool::new(false), random.fork());
        thread::scope(|scope| {
            if group.rank() == 0 {
                scope.spawn(|| {
                    sabotage(faults_before, bursts, &steps);
                    is_over.store(true, Relaxed);
                });
            }
            // A panic must end the process, because the scope would wait for the saboteur.
            let _exit = scopeguard::guard_on_unwind((), |()| process::exit(101));
            while group.all_reduce(vec![u8::from(is_over.load(Relaxed))], ReduceOp::Max).wait().unwrap()
                == [0]
            {
                checked_step(&group, steps.fetch_add(1, Relaxed), &mut random);
            }
        });
        println!("counted {}: connection ends replaced", Reconnections::count());
        println!("counted {}: checked calls, over all ranks", steps.load(Relaxed));

        // The last fault meets ranks that exit as soon as their own part is done, with a goodbye or without.
        board::meet("last");
        if group.rank() == 0 {
            let last = Fault { kind: Kind::ForgottenFlows, ..*last };
            last.strike();
        }
        board::meet("struck");
        let root = random.usize(..group.size());
        assert_eq!(group.broadcast(vec![group.rank(); 1000], root).wait().unwrap(), [root; 1000]);
        if random.bool() {
            process::exit(0);
        }
    });
    faults_before.iter().map(|fault| fault.kind).chain([Kind::ForgottenFlows]).collect()
}

#[test]
#[ignore = "needs root"]
fn no_fault_that_is_shorter_than_the_timeout_is_seen_by_the_program() {
    let setting = |name, default| env::var(name).map_or(default, |text: String| text.parse().unwrap());
    let (first_seed, faults) = (setting("TEST_SEED", 0), setting("TEST_FAULTS", FAULTS_PER_JOB));
    Reconnections::record();
    let mut counts = BTreeMap::<Kind, usize>::new();
    for (seed, done) in (first_seed as u64..).zip((0..faults).step_by(FAULTS_PER_JOB)) {
        if !collectix::launch::is_rank() {
            println!("seed {seed}, after {done} faults");
        }
        let kinds = run_job(seed, FAULTS_PER_JOB.min(faults - done));
        kinds.into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
    }
    println!("{faults} faults were survived: {counts:?}");
}
