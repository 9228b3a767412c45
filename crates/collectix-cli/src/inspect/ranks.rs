//! Sets of ranks, held as runs so that a world of any size costs nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use rangemap::RangeInclusiveSet;

use super::format::LIMIT;

/// The runs of consecutive ranks, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ranks(RangeInclusiveSet<usize>);

impl Ranks {
    pub fn all(world_size: usize) -> Self {
        Self(world_size.checked_sub(1).map(|last| 0..=last).into_iter().collect())
    }

    /// The ranks that share each key, ordered by their lowest rank.
    pub fn by_key<K: Ord>(keys: impl IntoIterator<Item = (usize, K)>) -> Vec<(Self, K)> {
        let mut classes = BTreeMap::<K, Vec<usize>>::new();
        for (rank, key) in keys {
            classes.entry(key).or_default().push(rank);
        }
        let mut classes: Vec<_> = classes.into_iter().map(|(key, all)| (Self::from_iter(all), key)).collect();
        classes.sort();
        classes
    }

    /// These ranks, less the keys of `others`.
    pub fn without<T>(&self, others: &BTreeMap<usize, T>) -> Self {
        let mut runs = self.0.clone();
        others.keys().for_each(|&rank| runs.remove(rank..=rank));
        Self(runs)
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.contains(&rank)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        count(self.0.iter())
    }
}

fn count<'a>(runs: impl Iterator<Item = &'a RangeInclusive<usize>>) -> usize {
    runs.map(|run| run.end() - run.start() + 1).sum()
}

impl FromIterator<usize> for Ranks {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        Self(ranks.into_iter().map(|rank| rank..=rank).collect())
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.len() {
            0 => "no rank",
            1 => "rank",
            _ => "ranks",
        })?;
        for (index, run) in self.0.iter().take(LIMIT).enumerate() {
            write!(f, "{} {}", if index == 0 { "" } else { "," }, run.start())?;
            if run.start() != run.end() {
                write!(f, "-{}", run.end())?;
            }
        }
        let more = count(self.0.iter().skip(LIMIT));
        if more == 0 { Ok(()) } else { write!(f, " and {more} more") }
    }
}
