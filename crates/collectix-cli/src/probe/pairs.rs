//! Checks that every pair of ranks connects.

use std::fmt::Write;

use collectix::{Group, Result};
use futures::future::{join, join_all};

const GREETING: u32 = 1;
const FINDINGS: u32 = 2;
/// How many pairs an error lists.
const SHOWN: usize = 20;

/// Two ranks, the lower first, and the error that one of them got.
pub type BrokenPair = (usize, usize, String);

/// Every rank greets every other, and all learn which pairs have failed.
pub async fn find_broken(group: &Group) -> Result<Vec<BrokenPair>> {
    let (me, isolated) = (group.rank(), group.isolated());
    let greet = async |peer: usize| {
        let (sent, received) =
            join(isolated.send([0_u8], peer, GREETING), isolated.recv([0_u8], peer, GREETING)).await;
        sent.and(received).err().map(|error| (me.min(peer), me.max(peer), error.to_string()))
    };
    let greeted = join_all((0..group.size()).filter(|&peer| peer != me).map(greet)).await;
    let mut broken = Vec::from_iter(greeted.into_iter().flatten());

    // A collective might need a broken pair. The binary tree along which the job started is known to work.
    let (tree, children) =
        (isolated.patient(), (2 * me + 1..=2 * me + 2).filter(|&child| child < group.size()));
    for child in children.clone() {
        broken.extend(tree.recv_value::<Vec<BrokenPair>>(child, FINDINGS).await?);
    }
    broken.sort();
    broken.dedup_by_key(|&mut (low, high, _)| (low, high));
    if let Some(parent) = me.checked_sub(1).map(|before| before / 2) {
        tree.send_value(&broken, parent, FINDINGS).await?;
        broken = tree.recv_value(parent, FINDINGS).await?;
    }
    for child in children {
        tree.send_value(&broken, child, FINDINGS).await?;
    }
    Ok(broken)
}

pub fn describe(broken: &[BrokenPair], ranks: usize) -> String {
    let mut text = format!("{} of {} pairs of ranks cannot connect", broken.len(), ranks * (ranks - 1) / 2);
    for (low, high, why) in broken.iter().take(SHOWN) {
        _ = write!(text, "\n  rank {low} and rank {high}: {}", why.lines().next().unwrap_or_default());
    }
    if broken.len() > SHOWN {
        _ = write!(text, "\n  and {} more", broken.len() - SHOWN);
    }
    text
}
