//! Litmus tests of symmetric memory's ordering model, for real ranks and simulated ones. Each needs three ranks.

use collectix::Compare::AtLeast;
use collectix::{Group, ReduceOp, Result};

pub async fn all(group: &Group, rounds: u64) -> Result<()> {
    message_passing(group, rounds).await?;
    order_across_buffers(group, rounds).await?;
    store_buffering(group, rounds).await?;
    causality(group, rounds).await?;
    mutual_exclusion(group, rounds).await
}

/// Whoever sees a signal sees the puts before it, though the signal is short and they are long.
async fn message_passing(group: &Group, rounds: u64) -> Result<()> {
    const LEN: usize = 3000;
    let (data, flags) = (group.symmetric::<u64>("data", 2 * LEN).await?, group.symmetric("flags", 1).await?);
    for round in 1..=rounds {
        if group.rank() == 0 {
            let early = data.put(vec![round; LEN], 1, 0);
            let late = data.put_signal(vec![round; LEN], 1, LEN, flags.set(0, round));
            flags.wait_until(0, AtLeast(round)).await?;
            early.await.and(late.await)?;
        } else if group.rank() == 1 {
            flags.wait_until(0, AtLeast(round)).await?;
            assert!(
                data.get(vec![0; 2 * LEN], 1, 0).await? == [round; 2 * LEN],
                "stale data in round {round}"
            );
            data.put_signal([], 0, 0, flags.add(0, 1)).await?;
        }
    }
    data.quiet().await.and(group.barrier().await)
}

/// A reader that sees the later of two writes sees the earlier, and a get sees its own rank's earlier put only.
async fn order_across_buffers(group: &Group, rounds: u64) -> Result<()> {
    let (first, second) =
        (group.symmetric::<u64>("first", 1).await?, group.symmetric::<u64>("second", 2).await?);
    for round in 1..=rounds {
        if group.rank() == 0 {
            let swaps = [first.swap(round, 1, 0), second.swap(round, 1, 0)];
            let (before, seen, after) =
                (second.put([round], 1, 1), second.get([0], 1, 1), second.put([0], 1, 1));
            assert_eq!(seen.await?, [round]);
            before.await.and(after.await)?;
            for swap in swaps {
                assert_eq!(swap.await?, round - 1);
            }
        } else if group.rank() == 2 {
            let (later, earlier) = (second.fetch_or(0, 1, 0), first.fetch_or(0, 1, 0));
            assert!(later.await? <= earlier.await?);
        }
    }
    first.quiet().await.and(group.barrier().await)
}

/// Of two ranks that each put, are quiet, and then read the other's place, one at least sees the other's put.
async fn store_buffering(group: &Group, rounds: u64) -> Result<()> {
    let (cells, me) = (group.symmetric::<u8>("cells", rounds as usize).await?, group.rank());
    for round in 0..rounds as usize {
        let mut seen = [0];
        if me < 2 {
            cells.put([1], 1 - me, round).await?;
            cells.quiet().await?;
            seen = cells.get(seen, me, round).await?;
        }
        assert_ne!(
            group.all_reduce(seen, ReduceOp::Sum).await?,
            [0],
            "both missed the other in round {round}"
        );
    }
    Ok(())
}

/// What is quiet is there for a third rank that hears of it.
async fn causality(group: &Group, rounds: u64) -> Result<()> {
    let (data, flags) = (group.symmetric::<u64>("data", 500).await?, group.symmetric("flags", 1).await?);
    for round in 1..=rounds {
        if group.rank() == 0 {
            data.put([round; 500], 2, 0).await?;
            data.quiet().await?;
            data.put_signal([], 1, 0, flags.set(0, round)).await?;
            flags.wait_until(0, AtLeast(round)).await?;
        } else if group.rank() == 1 {
            flags.wait_until(0, AtLeast(round)).await?;
            assert!(data.get([0; 500], 2, 0).await? == [round; 500], "stale data in round {round}");
            data.put_signal([], 0, 0, flags.set(0, round)).await?;
        }
    }
    data.quiet().await.and(group.barrier().await)
}

/// Under a ticket lock, plain gets and puts lose no increment.
async fn mutual_exclusion(group: &Group, rounds: u64) -> Result<()> {
    let (lock, counter) =
        (group.symmetric::<u64>("lock", 2).await?, group.symmetric::<u32>("counter", 1).await?);
    for _ in 0..rounds {
        let ticket = lock.fetch_add(1, 0, 0).await?;
        lock.wait_until(1, AtLeast(ticket)).await?;
        let [count] = counter.get([0], 1, 0).await?;
        counter.put([count + 1], 1, 0).await?;
        counter.quiet().await?;
        for rank in 0..group.size() {
            counter.put_signal([], rank, 0, lock.add(1, 1)).await?;
        }
    }
    counter.quiet().await.and(group.barrier().await)?;
    assert_eq!(counter.get([0], 1, 0).await?, [rounds as u32 * group.size() as u32]);
    group.barrier().await
}
