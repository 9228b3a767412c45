//! Sums the numbers below 500, one in each step, through the deaths and replacements of any ranks.

use std::time::Duration;

use collectix::{Group, ReduceOp, Result};

const STEPS: u64 = 500;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut group = collectix::init().await?;
    println!("pid {}", std::process::id());
    let (mut step, mut total) = (0, 0);
    while step < STEPS {
        let result = take_step(&group, step, total).await;
        let must_regroup = match (group.agree(result.is_ok()).await?, result) {
            (true, Ok([next_step, next_total, waiting])) => {
                (step, total) = (next_step, next_total);
                waiting > 0
            }
            _ => true,
        };
        if must_regroup && step < STEPS {
            group = group.grow().await?;
            println!("step {step}: rank {} of {}", group.rank(), group.size());
        }
    }
    println!("total {total}");
    Ok(())
}

/// Returns the next step, the next total, and whether newcomers are waiting.
async fn take_step(group: &Group, step: u64, total: u64) -> Result<[u64; 3]> {
    // A newcomer has zeros, so the maximum gives it the members' state.
    let own = [step, total, group.newcomers_waiting() as u64];
    let [step, total, waiting] = group.all_reduce(own, ReduceOp::Max).await?;
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok([step + 1, total + step, waiting])
}

#[test]
fn the_manual_shows_this_program() {
    let lines = include_str!("rejoin.rs").lines().skip_while(|line| !line.starts_with("use "));
    let program = Vec::from_iter(lines.take_while(|&line| line != "#[test]")).join("\n");
    let manual = Vec::from_iter(include_str!("../../docs/joining.md").lines()).join("\n");
    assert!(manual.contains(program.trim()));
}
