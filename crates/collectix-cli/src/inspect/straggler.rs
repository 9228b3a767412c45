//! Which ranks keep the others waiting.
//!
//! A synchronising call ends everywhere at about the same moment, so the rank that spent the least
//! time in it came last. Each duration is read off one clock, which makes skew harmless.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use super::format::{counted, time, write_abridged};
use super::group::{CallIndex, Group, synchronised};

/// A shorter delay is scheduling noise, and so is one below a tenth of the call's own time.
const NOISE_NS: u64 = 100_000;
/// How often a group of equally fast ranks may be said to have a straggler.
const FALSE_ALARMS: f64 = 0.01;
/// A rank that came last fewer times than this is no straggler, whatever the statistics say.
const FEWEST_TIMES: usize = 3;

/// What the synchronising calls of all groups show.
#[derive(Default)]
pub struct Stragglers<'a> {
    compared: usize,
    /// The costliest first.
    found: Vec<Straggler<'a>>,
    longest: Option<(&'a Group<'a>, Arrival)>,
}

struct Straggler<'a> {
    rank: usize,
    group: &'a Group<'a>,
    compared: usize,
    /// Sorted, one for each time that it came last.
    delays_ns: Vec<u64>,
}

/// The last rank to begin a call.
#[derive(Clone, Copy)]
struct Arrival {
    index: CallIndex,
    rank: usize,
    /// How long after the median rank it came.
    delay_ns: u64,
    /// How long the call took from then on.
    call_ns: u64,
}

impl<'a> Stragglers<'a> {
    pub fn find(groups: &'a [Group<'a>]) -> Self {
        let mut all = Self::default();
        groups.iter().for_each(|group| all.examine(group));
        all.found.sort_by_key(|straggler| Reverse(straggler.total_ns()));
        all
    }

    /// The rank that has cost the most time, and its line of the report.
    pub fn costliest(&self) -> Option<(usize, String)> {
        self.found.first().map(|straggler| (straggler.rank, straggler.to_string()))
    }

    fn examine(&mut self, group: &'a Group<'a>) {
        let indices = group.parts.values().take(1).flat_map(|part| part.collectives.keys());
        let mut arrivals: Vec<_> = indices.filter_map(|&index| last_arrival(group, index)).collect();
        let compared = arrivals.len();
        self.compared += compared;
        arrivals.retain(|arrival| arrival.delay_ns >= NOISE_NS.max(arrival.call_ns / 10));
        arrivals.sort_by_key(|arrival| arrival.delay_ns);

        let longest = arrivals.last().map(|&arrival| (group, arrival));
        self.longest = self.longest.into_iter().chain(longest).max_by_key(|(_, arrival)| arrival.delay_ns);
        let mut delays = BTreeMap::<usize, Vec<u64>>::new();
        for arrival in &arrivals {
            delays.entry(arrival.rank).or_default().push(arrival.delay_ns);
        }
        delays.retain(|_, delays| is_beyond_chance(delays.len(), arrivals.len(), group.parts.len()));
        let found =
            delays.into_iter().map(|(rank, delays_ns)| Straggler { rank, group, compared, delays_ns });
        self.found.extend(found);
    }
}

/// Absent unless the call synchronised several ranks, and all of them still have its record.
fn last_arrival(group: &Group, index: CallIndex) -> Option<Arrival> {
    let durations = group.parts.iter().map(|(&rank, part)| {
        let call = part.collectives.get(&index).filter(|call| synchronised(call))?;
        // Without its predecessor's record, there is no telling how long a call was queued.
        let start_is_known = call.seq == Some(1) || part.collectives.contains_key(&(index - 1));
        start_is_known.then_some((call.ended_ns?.checked_sub(part.start_ns(index, call))?, rank))
    });
    let mut durations = durations.collect::<Option<Vec<_>>>().filter(|durations| durations.len() > 1)?;
    durations.sort_unstable();
    let ((call_ns, rank), (median_ns, _)) = (durations[0], durations[durations.len() / 2]);
    Some(Arrival { index, rank, delay_ns: median_ns - call_ns, call_ns })
}

/// Whether one of `ranks` equally fast ranks is unlikely to come last `times` times in `calls` calls, by Chernoff's
/// bound on the binomial tail. A fixed share would miss a slow host, whose ranks take turns at being last.
fn is_beyond_chance(times: usize, calls: usize, ranks: usize) -> bool {
    let (share, fair) = (times as f64 / calls as f64, 1.0 / ranks as f64);
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    let divergence = term(share, fair) + term(1.0 - share, 1.0 - fair);
    times >= FEWEST_TIMES && share > fair && ranks as f64 * (-divergence * calls as f64).exp() < FALSE_ALARMS
}

impl Straggler<'_> {
    fn total_ns(&self) -> u64 {
        self.delays_ns.iter().copied().fold(0, u64::saturating_add)
    }
}

impl fmt::Display for Straggler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, group, compared, delays_ns } = self;
        let times = delays_ns.len();
        let (median, total) = (time(delays_ns[times / 2]), time(self.total_ns()));
        write!(f, "rank {rank} came last to {times} of {compared} calls on {group}, ")?;
        write!(f, "typically by {median}, {total} in all")
    }
}

impl fmt::Display for Stragglers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.compared == 0 {
            writeln!(f, "stragglers: unknown, as no synchronising call can be compared across ranks")?;
        } else if self.found.is_empty() {
            writeln!(f, "stragglers: none stands out in {}", counted(self.compared, "call"))?;
        } else {
            writeln!(f, "stragglers")?;
            write_abridged(f, "  ", &self.found)?;
        }
        let Some((group, Arrival { index, rank, delay_ns, .. })) = self.longest else { return Ok(()) };
        writeln!(
            f,
            "  longest delay: rank {rank} came {} late to call #{} on {group}",
            time(delay_ns),
            index as u32
        )
    }
}
