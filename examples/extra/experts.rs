//! Mixture of experts over symmetric memory: every rank routes its tokens to experts on other ranks, and gets their
//! answers back. Nobody knows beforehand how many it will be sent. Each step is checked against all_to_all.
//!
//! ```text
//! cargo run --release --example experts
//! ```

use std::process::ExitCode;

use collectix::Compare::AtLeast;
use collectix::launch::{self, Job};
use collectix::{Group, Result, Symmetric};

const RANKS: usize = 4;
const STEPS: u64 = 20;
/// The most tokens that a rank has in a step, and the numbers in each.
const TOKENS: usize = 64;
const WIDTH: usize = 32;
/// The room that each rank has on every other.
const SLOT: usize = TOKENS * WIDTH;

/// One direction of the traffic.
struct Mailbox {
    slots: Symmetric<f32>,
    lengths: Symmetric<u64>,
    /// By sender, the last step that has arrived.
    arrived: Symmetric<u64>,
}

impl Mailbox {
    async fn new(group: &Group, name: &str) -> Result<Self> {
        Ok(Self {
            slots: group.symmetric(name, group.size() * SLOT).await?,
            lengths: group.symmetric("lengths", group.size()).await?,
            arrived: group.symmetric("arrived", group.size()).await?,
        })
    }

    async fn post(&self, step: u64, to: usize, tokens: Vec<f32>) -> Result<()> {
        let me = self.slots.group().rank();
        self.lengths.put([tokens.len() as u64], to, me).await?;
        self.slots.put_signal(tokens, to, me * SLOT, self.arrived.set(me, step)).await.map(drop)
    }

    /// The tokens of whichever of these senders comes first, which is taken off the list.
    async fn take(&self, step: u64, senders: &mut Vec<usize>) -> Result<(usize, Vec<f32>)> {
        let (me, (from, _)) =
            (self.slots.group().rank(), self.arrived.wait_until_any(senders, AtLeast(step)).await?);
        senders.retain(|&sender| sender != from);
        let [len] = self.lengths.get([0], me, from).await?;
        Ok((from, self.slots.get(vec![0.0; len as usize], me, from * SLOT).await?))
    }
}

fn expert(rank: usize, tokens: Vec<f32>) -> Vec<f32> {
    tokens.into_iter().map(|value| (value * (rank + 1) as f32).tanh()).collect()
}

/// Random tokens, by the expert that a gate has chosen for each.
fn route(random: &mut fastrand::Rng, experts: usize) -> Vec<Vec<f32>> {
    let mut batches = vec![Vec::new(); experts];
    for _ in 0..random.usize(..=TOKENS) {
        batches[random.usize(..experts)].extend((0..WIDTH).map(|_| random.f32()));
    }
    batches
}

/// A slot is never overwritten before it is read, because its writer cannot start the next step until the reader has
/// answered.
async fn one_sided(
    dispatch: &Mailbox,
    combine: &Mailbox,
    step: u64,
    batches: Vec<Vec<f32>>,
) -> Result<Vec<f32>> {
    let (me, ranks) = (dispatch.slots.group().rank(), batches.len());
    for (to, tokens) in batches.into_iter().enumerate() {
        dispatch.post(step, to, tokens).await?;
    }
    let mut senders = Vec::from_iter(0..ranks);
    while !senders.is_empty() {
        let (from, tokens) = dispatch.take(step, &mut senders).await?;
        combine.post(step, from, expert(me, tokens)).await?;
    }
    let (mut experts, mut answers) = (Vec::from_iter(0..ranks), vec![Vec::new(); ranks]);
    while !experts.is_empty() {
        let (from, tokens) = combine.take(step, &mut experts).await?;
        answers[from] = tokens;
    }
    Ok(answers.concat())
}

/// The same with collectives, which must exchange the counts first.
async fn two_sided(group: &Group, batches: &[Vec<f32>]) -> Result<Vec<f32>> {
    let sent = Vec::from_iter(batches.iter().map(Vec::len));
    let received = group.all_to_all(sent.clone()).await?;
    let tokens = group.all_to_all_uneven(batches.concat(), &sent, &received).await?;
    group.all_to_all_uneven(expert(group.rank(), tokens), &received, &sent).await
}

/// Returns how many tokens this rank has routed.
async fn run(group: Group) -> Result<usize> {
    let (dispatch, combine) =
        (Mailbox::new(&group, "dispatch").await?, Mailbox::new(&group, "combine").await?);
    let (mut random, mut tokens) = (fastrand::Rng::with_seed(group.rank() as u64), 0);
    for step in 1..=STEPS {
        let batches = route(&mut random, group.size());
        let answers = one_sided(&dispatch, &combine, step, batches.clone()).await?;
        assert_eq!(answers, two_sided(&group, &batches).await?, "step {step}");
        tokens += answers.len() / WIDTH;
    }
    Ok(tokens)
}

fn main() -> ExitCode {
    let outcome: Result<(), Box<dyn std::error::Error>> = if launch::is_rank() {
        let tokens = futures::executor::block_on(async { run(collectix::init().await?).await });
        tokens
            .map(|tokens| println!("{tokens} tokens in {STEPS} steps, all as all_to_all has them"))
            .map_err(Into::into)
    } else {
        Job::this_program(RANKS).run().map_err(Into::into)
    };
    outcome.map_or_else(
        |error| {
            eprintln!("experts: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

#[test]
fn it_matches_all_to_all_in_any_interleaving() {
    for seed in 0..10 {
        let ranks = collectix_sim::Simulation::new(RANKS).seed(seed).run(run).unwrap().into_results();
        assert!(ranks.into_iter().all(|tokens| tokens.unwrap().unwrap() > 0));
    }
}
