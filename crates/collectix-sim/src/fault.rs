//! What can be made to go wrong.

use std::fmt;
use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use collectix_core::fault::name_ranks;

use crate::Error;
use crate::world;

/// Something that happens to a simulated cluster: at the start and for good, unless said otherwise.
///
/// ```
/// use std::time::Duration;
/// use collectix_sim::{Fault, Simulation};
///
/// let second = Duration::from_secs(1);
/// let split = Fault::partition([0, 1]).within(second..2 * second).lasting(30 * second);
/// let report = Simulation::new(5).fault(split).run(async |group| {
///     collectix_sim::compute(2 * second).await;
///     group.barrier().await.unwrap();
/// })?;
/// assert!(report.elapsed() > 31 * second);
/// # Ok::<(), collectix_sim::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Fault {
    pub(crate) harm: Harm,
    /// The seed picks a moment in this. If it is empty, the moment is its start.
    pub(crate) window: Range<Duration>,
    pub(crate) duration: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Harm {
    Crash(usize),
    Pause(usize),
    Straggler(usize, f64),
    SlowLink([usize; 2], f64),
    /// In ascending order.
    Partition(Vec<usize>),
}

impl Fault {
    /// Ends a rank as `kill -9` would. Its connections close, and what it had yet to send is lost.
    pub fn crash(rank: usize) -> Self {
        Self::new(Harm::Crash(rank))
    }

    /// Stops a rank as `SIGSTOP` would. Its connections stay open, and it answers nothing.
    pub fn pause(rank: usize) -> Self {
        Self::new(Harm::Pause(rank))
    }

    /// Makes a rank take `factor` times as long to [compute](crate::compute) and to start a message.
    pub fn straggler(rank: usize, factor: f64) -> Self {
        Self::new(Harm::Straggler(rank, factor))
    }

    /// Multiplies the latency between two ranks by `factor`, and divides their bandwidth by it.
    pub fn slow_link(one: usize, other: usize, factor: f64) -> Self {
        Self::new(Harm::SlowLink([one, other], factor))
    }

    /// Lets nothing pass between these ranks and the rest. When it heals, what was sent meanwhile arrives.
    pub fn partition(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        ranks.dedup();
        Self::new(Harm::Partition(ranks))
    }

    /// It strikes at this moment.
    pub fn at(self, moment: Duration) -> Self {
        self.within(moment..moment)
    }

    /// It strikes at a moment that the seed picks.
    pub fn within(self, window: Range<Duration>) -> Self {
        Self { window, ..self }
    }

    /// It heals after this long, which a crash cannot.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    fn new(harm: Harm) -> Self {
        Self { harm, window: Duration::ZERO..Duration::ZERO, duration: None }
    }

    pub(crate) fn check(&self, size: usize) -> Result<(), Error> {
        let complaint = match (&self.harm, self.harm.ranks().iter().find(|&&rank| rank >= size)) {
            (_, Some(rank)) => format!("there is no rank {rank} among {size}"),
            (Harm::Crash(_), _) if self.duration.is_some() => "it cannot heal; use a pause".to_owned(),
            (Harm::Straggler(_, factor) | Harm::SlowLink(_, factor), _) if !(1.0..=1e9).contains(factor) => {
                format!("its factor is {factor}, and must be from 1 to 1e9")
            }
            (Harm::Partition(ranks), _) if ranks.is_empty() || ranks.len() == size => {
                "it needs a rank on each side".to_owned()
            }
            _ if self.window.start > self.window.end => "its window ends before it starts".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::settings(complaint).within(&self.harm))
    }
}

impl Harm {
    pub fn ranks(&self) -> &[usize] {
        match self {
            Self::Crash(rank) | Self::Pause(rank) | Self::Straggler(rank, _) => std::slice::from_ref(rank),
            Self::SlowLink(ranks, _) => ranks,
            Self::Partition(ranks) => ranks,
        }
    }
}

impl fmt::Display for Harm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Crash(rank) => write!(f, "crash of rank {rank}"),
            Self::Pause(rank) => write!(f, "pause of rank {rank}"),
            Self::Straggler(rank, _) => write!(f, "straggling of rank {rank}"),
            Self::SlowLink([one, other], _) => write!(f, "slow link between rank {one} and rank {other}"),
            Self::Partition(ranks) if ranks.is_empty() => f.write_str("partition"),
            Self::Partition(ranks) => write!(f, "partition of {}", name_ranks(ranks)),
        }
    }
}

/// Adds a fault from within a rank's program, with its moment counted from now.
///
/// This ties a fault to a point in the code. A rank that crashes itself at once never returns from here.
///
/// # Panics
///
/// Outside a simulation, or if the fault makes no sense.
pub async fn inject(fault: Fault) {
    let planned = world::with(|world| fault.check(world.size()).map(|()| world.plan(&fault)));
    planned.expect("a fault is injected within a simulation").unwrap_or_else(|error| panic!("{error}"));
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
