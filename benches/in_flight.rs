//! Shows that time grows linearly with the number of calls in flight.
//!
//! Two processes run each pattern with 1,000 and with 10,000 calls in flight, and check the results. A figure is the
//! median of several rounds, of the slower rank's time and of both ranks' processor time. The exit status says whether
//! ten times the calls took at most [`GROWTH_LIMIT`] times the processor time. A rank spins while it waits, so even
//! that needs two idle cores.
//!
//! ```sh
//! cargo run --release -p collectix-benches --bin in_flight -- --transport shm
//! ```

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use collectix::launch::{self, Job};
use collectix::{Compare, Group, ReduceOp, Result, Work};
use cpu_time::ProcessTime;

const COUNTS: [usize; 2] = [1_000, 10_000];
/// Linear growth gives 10, and quadratic growth 100. The larger run no longer fits the processor's caches.
const GROWTH_LIMIT: f64 = 20.0;

#[derive(Parser)]
struct Args {
    /// shm or tcp
    #[arg(long, default_value = "shm")]
    transport: String,
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Run only the patterns whose name contains this
    #[arg(long, default_value = "")]
    only: String,
}

type Pattern = fn(&Group, usize) -> Result<()>;

const PATTERNS: [(&str, Pattern); 7] = [
    ("groups, in opposite orders", groups_in_opposite_orders),
    ("groups, answered one by one", groups_answered_one_by_one),
    ("agreements on one group", agreements),
    ("agreements on a group each", agreements_on_a_group_each),
    ("sends", sends),
    ("receives", receives),
    ("signal waits", signal_waits),
];

fn groups(world: &Group, count: usize) -> Result<Vec<Group>> {
    (0..count).map(|_| world.new_group(&[0, 1]).wait()).collect()
}

/// Starts a call for every index, and then checks each result.
fn all_at_once<T>(
    indices: impl Iterator<Item = usize>,
    start: impl Fn(usize) -> Work<T>,
    is_right: impl Fn(usize, T) -> bool,
) -> Result<()> {
    let works: Vec<_> = indices.map(|at| (at, start(at))).collect();
    works
        .into_iter()
        .try_for_each(|(at, work)| work.wait().map(|result| assert!(is_right(at, result), "call {at}")))
}

fn groups_in_opposite_orders(world: &Group, count: usize) -> Result<()> {
    let groups = groups(world, count)?;
    let order = (0..count).map(|at| if world.rank() == 0 { at } else { count - 1 - at });
    all_at_once(order, |at| groups[at].all_reduce([at], ReduceOp::Sum), |at, sum| sum == [2 * at])
}

/// A value call takes two exchanges, so rank 1 waits for rank 0 in each while all the other groups are pending there.
fn groups_answered_one_by_one(world: &Group, count: usize) -> Result<()> {
    let groups = groups(world, count)?;
    let (start, is_right) = (|at: usize| groups[at].all_gather_value(&at), |at, all| all == [at; 2]);
    match world.rank() {
        0 => all_at_once(0..count, start, is_right),
        _ => (0..count).rev().try_for_each(|at| all_at_once(at..=at, start, is_right)),
    }
}

fn agreements(world: &Group, count: usize) -> Result<()> {
    all_at_once(0..count, |at| world.agree(at % 3 != world.rank()), |at, answer| answer == (at % 3 == 2))
}

fn agreements_on_a_group_each(world: &Group, count: usize) -> Result<()> {
    let groups = groups(world, count)?;
    all_at_once(0..count, |at| groups[at].agree(at % 3 != world.rank()), |at, answer| answer == (at % 3 == 2))
}

/// Rank 1 takes the messages one by one, last first.
fn sends(world: &Group, count: usize) -> Result<()> {
    match world.rank() {
        0 => all_at_once(0..count, |at| world.send([at], 1, at as u32), |at, sent| sent == [at]),
        _ => (0..count)
            .rev()
            .try_for_each(|at| world.recv([0], 0, at as u32).wait().map(|got| assert_eq!(got, [at]))),
    }
}

/// Rank 1 sends the messages one by one, last first.
fn receives(world: &Group, count: usize) -> Result<()> {
    match world.rank() {
        0 => all_at_once(0..count, |at| world.recv([0], 1, at as u32), |at, got| got == [at]),
        _ => (0..count).rev().try_for_each(|at| world.blocking().send(&[at], 0, at as u32)),
    }
}

/// Each wait has a word of its own. Rank 1 sets the next word only once rank 0 has answered the last.
fn signal_waits(world: &Group, count: usize) -> Result<()> {
    let (signals, other) = (world.symmetric::<u64>("signals", count).wait()?, 1 - world.rank());
    let waits: Vec<_> = (0..count).map(|at| signals.wait_until(at, Compare::Equal(at as u64 + 1))).collect();
    let raise = |at| signals.blocking().put_signal(&[], other, 0, signals.set(at, at as u64 + 1));
    for (at, wait) in waits.into_iter().enumerate() {
        if world.rank() == 1 {
            raise(at)?;
        }
        assert_eq!(wait.wait()?, at as u64 + 1);
        if world.rank() == 0 {
            raise(at)?;
        }
    }
    world.barrier().wait()
}

/// The elapsed time and the processor time of one round, in milliseconds.
fn time(world: &Group, pattern: Pattern, count: usize) -> Result<[f64; 2]> {
    world.barrier().wait()?;
    let (started, used) = (Instant::now(), ProcessTime::now());
    pattern(world, count)?;
    let [elapsed, used] = [started.elapsed(), used.elapsed()].map(|time| [time.as_secs_f64() * 1e3]);
    Ok([
        world.all_reduce(elapsed, ReduceOp::Max).wait()?[0],
        world.all_reduce(used, ReduceOp::Sum).wait()?[0],
    ])
}

/// The median times for each of [`COUNTS`]. The counts alternate, so that a change in the machine's load hits both.
fn measure(world: &Group, pattern: Pattern, rounds: u8) -> Result<[[f64; 2]; 2]> {
    let round = |_| Ok([time(world, pattern, COUNTS[0])?, time(world, pattern, COUNTS[1])?]);
    let mut samples = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let mut median = |count: usize, clock: usize| {
        samples.sort_by(|a, b| a[count][clock].total_cmp(&b[count][clock]));
        samples[samples.len() / 2][count][clock]
    };
    Ok([0, 1].map(|count| [0, 1].map(|clock| median(count, clock))))
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args = Args::parse();
    if !launch::is_rank() {
        Job::this_program(2).env("COLLECTIX_TRANSPORT", &args.transport).prefix_output(false).run()?;
        return Ok(ExitCode::SUCCESS);
    }
    let world = collectix::init().wait()?;
    let print = |line: String| (world.rank() == 0).then(|| println!("{line}"));
    print(format!("{:30}{:>28}{:>28}", "", "elapsed, ms", "processor, ms"));
    print(format!(
        "{:30}{}",
        "in flight",
        format!("{:>10}{:>10}{:>8}", COUNTS[0], COUNTS[1], "growth").repeat(2)
    ));
    let mut is_linear = true;
    for (name, pattern) in PATTERNS.into_iter().filter(|(name, _)| name.contains(&args.only)) {
        let [few, many] = measure(&world, pattern, args.rounds)?;
        let cells = [0, 1].map(|at| format!("{:10.1}{:10.1}{:7.1}×", few[at], many[at], many[at] / few[at]));
        print(format!("{name:30}{}", cells.concat()));
        is_linear &= many[1] / few[1] <= GROWTH_LIMIT;
    }
    if !is_linear {
        print(format!("some processor time grew more than {GROWTH_LIMIT}-fold"));
    }
    Ok(ExitCode::from(u8::from(!is_linear && world.rank() == 0)))
}
