//! Sets of ranks, held as runs so that a world of any size costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::format::LIMIT;

/// The first and last rank of each run, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ranks(Vec<(usize, usize)>);

impl Ranks {
    pub fn all(world_size: usize) -> Self {
        Self(world_size.checked_sub(1).map(|last| (0, last)).into_iter().collect())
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
        let mut runs = Vec::new();
        for &(first, last) in &self.0 {
            let mut next = Some(first);
            for (&hole, _) in others.range(first..=last) {
                runs.extend(next.filter(|&next| next < hole).map(|next| (next, hole - 1)));
                next = hole.checked_add(1);
            }
            runs.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Self(runs)
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(self.0.partition_point(|&(_, last)| last < rank)).is_some_and(|&(first, _)| first <= rank)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        count(&self.0)
    }
}

fn count(runs: &[(usize, usize)]) -> usize {
    runs.iter().map(|(first, last)| last - first + 1).sum()
}

impl FromIterator<usize> for Ranks {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut runs = Vec::<(usize, usize)>::new();
        for rank in BTreeSet::from_iter(ranks) {
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == rank => *last = rank,
                _ => runs.push((rank, rank)),
            }
        }
        Self(runs)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.len() {
            0 => "no rank",
            1 => "rank",
            _ => "ranks",
        })?;
        let (shown, rest) = self.0.split_at(self.0.len().min(LIMIT));
        for (index, (first, last)) in shown.iter().enumerate() {
            write!(f, "{} {first}", if index == 0 { "" } else { "," })?;
            if first != last {
                write!(f, "-{last}")?;
            }
        }
        if rest.is_empty() { Ok(()) } else { write!(f, " and {} more", count(rest)) }
    }
}
