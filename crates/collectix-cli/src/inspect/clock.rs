//! How far the ranks' clocks are apart, judged by the calls that synchronised them.

use std::collections::BTreeMap;

use super::group::{Group, RankRecord, synchronised};

/// By how many nanoseconds each rank's clock is ahead of the lowest rank's in the largest group.
pub fn skews(groups: &[Group]) -> BTreeMap<usize, i128> {
    let mut skews = BTreeMap::new();
    for Group { parts, .. } in groups {
        let placed = parts.iter().find(|(rank, _)| skews.contains_key(*rank));
        let Some((anchor, reference)) = placed.or(parts.first_key_value()) else { continue };
        let base = skews.get(anchor).copied().unwrap_or(0);
        for (&rank, part) in parts {
            if let Some(skew) = skew(part, reference) {
                skews.entry(rank).or_insert(base + skew);
            }
        }
    }
    skews
}

/// The skew is zero unless one rank appears to end a call before the other made it. Calls end at only roughly
/// the same moment, so aligning on their ends would spoil clocks that already agree.
fn skew(part: &RankRecord, reference: &RankRecord) -> Option<i128> {
    let span = |part: &RankRecord, index| {
        let call = part.collectives.get(index).filter(|call| synchronised(call))?;
        Some((call.made_ns, call.ended_ns?))
    };
    let (mut gaps, mut impossible) = (Vec::new(), false);
    for index in part.collectives.keys() {
        if let Some(((made, ended), (their_made, their_ended))) =
            span(part, index).zip(span(reference, index))
        {
            impossible |= ended < their_made || their_ended < made;
            gaps.push(i128::from(ended) - i128::from(their_ended));
        }
    }
    gaps.sort_unstable();
    gaps.get(gaps.len() / 2).map(|&median| if impossible { median } else { 0 })
}
