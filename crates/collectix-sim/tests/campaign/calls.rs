//! One step's calls. Any result that comes back as a success must be right.

use std::ops::Range;

use collectix::ReduceOp::Sum;
use collectix::{Codec, Group, Result, Work};
use collectix_core::algorithm::Collective::*;
use futures::future::{join, try_join_all};

use crate::scenario::{Pattern, Step};

/// `salt` differs from one attempt to the next, so that stale data cannot pass for new.
pub async fn run(group: &Group, step: &Step, salt: u64) -> Result<()> {
    if let Some(codec) = step.codec() {
        return try_join_all([0, 1].map(|turn| compressed(group, step, codec, salt * 4 + turn)))
            .await
            .map(drop);
    }
    let (rank, size, call) =
        (group.rank(), group.size(), |group, turn| Call::start(group, step, salt * 4 + turn));
    match step.pattern {
        Pattern::Awaited => call(group, 0).finish().await,
        Pattern::Blocking => {
            let call = call(group, 0);
            assert!(call.work.as_ref().map_or(true, |work| work.wait_timeout(std::time::Duration::MAX)));
            call.finish().await?;
            group.blocking().barrier()
        }
        Pattern::Pipelined => try_join_all([0, 1, 2].map(|turn| call(group, turn).finish())).await.map(drop),
        Pattern::Split | Pattern::Listed => {
            let color = |rank: usize| (rank + step.choice) % (2 + step.choice % 2);
            let part = match step.pattern {
                Pattern::Split => group.split(color(rank), size - rank),
                _ => group.new_group(&Vec::from_iter((0..size).filter(|&other| color(other) == color(rank)))),
            };
            let part = part.await?;
            let (whole, part) =
                join(call(group, 0).finish(), Call::start(&part, step, salt * 4 + 1).finish()).await;
            whole.and(part)
        }
        Pattern::SendRecv => {
            let message = |rank| values(group, salt, rank, 0..step.len * 8);
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            let (sent, received) =
                (group.send(message(rank), next, 0), group.recv(message(rank), previous, 0));
            call(group, 0).finish().await?;
            assert!(received.await? == message(previous), "a wrong message");
            sent.await.map(drop)
        }
    }
}

async fn compressed(group: &Group, step: &Step, codec: Codec, salt: u64) -> Result<()> {
    let (me, size, len) = (group.rank(), group.size(), step.len);
    let terms = |rank, range| values(group, salt, rank, range).into_iter().map(|value| (value >> 52) as f32);
    let (work, at) = match step.collective {
        AllReduce => (group.compressed(codec).all_reduce(terms(me, 0..len).collect::<Vec<_>>(), Sum), 0),
        _ => (
            group.compressed(codec).reduce_scatter(terms(me, 0..size * len).collect::<Vec<_>>(), Sum),
            me * len,
        ),
    };
    let mut errors = work.await?;
    for rank in 0..size {
        errors.iter_mut().zip(terms(rank, at..at + len)).for_each(|(error, term)| *error -= term);
    }
    // No term is above 15.
    let bound = 15.0 * size as f32 * if codec == Codec::Int4 { 0.16 } else { 0.0081 };
    assert!(errors.len() == len && errors.iter().all(|error| error.abs() <= bound), "a wrong result");
    Ok(())
}

struct Call {
    /// A barrier has no data.
    work: Result<Work<Vec<u64>>, Work<()>>,
    /// Absent where a rank gets nothing.
    expected: Option<Vec<u64>>,
}

impl Call {
    fn start(group: &Group, step: &Step, salt: u64) -> Self {
        let (me, size, len, root) = (group.rank(), group.size(), step.len, step.choice % group.size());
        let of = |rank, at: usize| values(group, salt, rank, at..at + len);
        let part = || of(me, 0);
        let whole = || values(group, salt, me, 0..size * len);
        let sum = |ranks: usize, at: usize| {
            let mut sums = vec![0; len];
            (0..ranks)
                .for_each(|rank| sums.iter_mut().zip(of(rank, at)).for_each(|(sum, value)| *sum += value));
            sums
        };
        let joined = |at| Vec::from_iter((0..size).map(|rank| of(rank, at))).concat();
        let start = |group: &Group| match step.collective {
            AllReduce => Ok(group.all_reduce(part(), Sum)),
            Reduce => Ok(group.reduce(part(), Sum, root)),
            Broadcast => Ok(group.broadcast(part(), root)),
            AllGather => Ok(group.all_gather(part())),
            Gather => Ok(group.gather(part(), root)),
            Scatter => Ok(group.scatter(if me == root { whole() } else { Vec::new() }, len, root)),
            ReduceScatter => Ok(group.reduce_scatter(whole(), Sum)),
            AllToAll => Ok(group.all_to_all(whole())),
            Scan => Ok(group.scan(part(), Sum)),
            ExclusiveScan => Ok(group.exclusive_scan(part(), Sum)),
            Barrier => Err(group.barrier()),
        };
        let expected = match step.collective {
            AllReduce => Some(sum(size, 0)),
            Reduce => (me == root).then(|| sum(size, 0)),
            Broadcast => Some(of(root, 0)),
            AllGather => Some(joined(0)),
            Gather => (me == root).then(|| joined(0)),
            Scatter => Some(of(root, me * len)),
            ReduceScatter => Some(sum(size, me * len)),
            AllToAll => Some(joined(me * len)),
            Scan => Some(sum(me + 1, 0)),
            ExclusiveScan => (me > 0).then(|| sum(me, 0)),
            Barrier => None,
        };
        let forced = step.algorithm.map(|algorithm| group.with_algorithm(algorithm));
        Self { work: start(forced.as_ref().unwrap_or(group)), expected }
    }

    async fn finish(self) -> Result<()> {
        let found = match self.work {
            Ok(work) => work.await?,
            Err(barrier) => return barrier.await,
        };
        assert!(self.expected.is_none_or(|expected| found == expected), "a wrong result");
        Ok(())
    }
}

/// They go by the world's ranks, so members that differ on who is in the group differ on the result.
fn values(group: &Group, salt: u64, rank: usize, indices: Range<usize>) -> Vec<u64> {
    let key = salt << 44 | (group.world_rank(rank).unwrap() as u64) << 32;
    indices.map(|index| (key | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 8).collect()
}
