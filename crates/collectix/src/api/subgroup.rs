//! Groups made from groups. They share their rank's actors and links, so making one opens nothing.

use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::Options;
use collectix_core::fault::Fault;
use collectix_core::frame::GroupId;
use collectix_core::layout::Layout;
use collectix_core::operation::Buffers;
use collectix_core::signature::{Method, stable_hash};
use rustc_hash::FxHashMap;

use super::Group;
use super::descriptor::Descriptor;
use super::memory::Pair;
use crate::error::{Error, Result};
use crate::gpu::{CommHandle, CommSplit};
use crate::progress::OwnedBuffers;

use crate::{DType, Work};

/// How many subgroups a member has made, from which all members derive the same identity for the next.
#[derive(Default)]
pub(super) struct Offspring {
    splits: u64,
    /// By a hash of the list of members.
    listed: FxHashMap<u64, u64>,
}

/// This member's colour, key and count of splits, and then everyone's. A communicator splits along with its group.
struct Wishes(Pair<[u64; 3], Vec<u64>>, Option<CommSplit>);

impl Buffers for Wishes {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.0.view(input_at, output_at)
    }
}

impl OwnedBuffers for Wishes {
    fn comm_split(&mut self) -> Option<CommSplit> {
        self.1.take()
    }
}

/// # Subgroups
///
/// A subgroup has its own order of calls and fails on its own. Its calls advance side by side with
/// those of other groups. It inherits the timeout, the reproducibility and the stream of the clone that made it,
/// and may outlive its parent.
impl Group {
    /// Divides the group by `color`, and ranks each new group by `key` and then by the old rank. This is
    /// a collective.
    ///
    /// ```
    /// let works: Vec<_> = collectix::local(5)?.iter().map(|group| group.split(group.rank() % 2, 0)).collect();
    /// let halves = works.into_iter().map(|work| work.wait()).collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!((halves[4].rank(), halves[4].size()), (2, 3));
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Work<Group> {
        let parent = self.automatic();
        let serial = {
            let mut offspring = self.member.offspring.lock();
            offspring.splits += 1;
            offspring.splits
        };
        let wish = [color as u64, key as u64, serial];
        let call =
            Descriptor::of(AllGather).named(Method::Split).call(self, DType::U64, Layout::Even(wish.len()));
        let comm = CommHandle::default();
        let comm_split = i32::try_from(color).ok().zip(i32::try_from(key).ok());
        let comm_split = comm_split.map(|(color, key)| CommSplit { color, key, child: comm.clone() });
        let wishes = Wishes(Pair(wish, vec![0; wish.len() * self.size()]), comm_split);
        parent.clone().start(call, wishes, move |Wishes(Pair(_, wishes), _), result| {
            result.inspect_err(|_| parent.disown(stable_hash([0, serial, wish[0]])))?;
            let wishes: &[[u64; 3]] = wishes.as_chunks().0;
            let mut ranks: Vec<usize> =
                (0..wishes.len()).filter(|&rank| wishes[rank][0] == wish[0]).collect();
            ranks.sort_by_key(|&rank| wishes[rank][1]);
            let child =
                parent.child(stable_hash([0, wishes[0][2], wish[0]]), &format!("color {color}"), &ranks)?;
            if child.member.comm.adopt(&comm) {
                child.member.rank.with_engine(|engine| engine.offload_from_the_start(child.member.roster.id));
            }
            Ok(child)
        })
    }

    /// Makes a group of the listed ranks, numbered in that order. Only they call it, all with the same
    /// list, and nothing is sent. Groups with the same list must be made in the same order on all of them.
    pub fn new_group(&self, ranks: &[usize]) -> Work<Group> {
        Work::ready(self.member.rank.check_process().and(self.check_members(ranks)).and_then(|()| {
            let list = stable_hash(ranks.iter().map(|&rank| rank as u64));
            let serial =
                *self.member.offspring.lock().listed.entry(list).and_modify(|made| *made += 1).or_default();
            let name = match ranks {
                [first, second, _, _, _, _, _, .., last] => format!("[{first}, {second}, …, {last}]"),
                _ => format!("{ranks:?}"),
            };
            self.child(stable_hash([1, serial, list]), &name, ranks)
        }))
    }

    /// A clone that leaves the algorithm to the cost model.
    pub(super) fn automatic(&self) -> Self {
        self.with(Options { algorithm: None, ..self.options })
    }

    fn check_members(&self, ranks: &[usize]) -> Result<()> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(&last) = sorted.last() {
            self.check_rank("new_group", "a member", last)?;
        }
        match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::invalid("new_group", format!("rank {} is listed twice", pair[0]))),
            None => Ok(()),
        }
    }

    /// A split that fails here may have succeeded elsewhere, and those ranks must not wait for this one.
    fn disown(&self, distinction: u64) {
        let (id, peer) = (self.child_id(distinction), self.member.roster.peer(self.rank()));
        self.member.rank.with_engine(|engine| engine.handle_failure(id, Fault::Aborted { peer }.into()));
    }

    fn child_id(&self, distinction: u64) -> GroupId {
        let GroupId { key, epoch } = self.member.roster.id;
        GroupId { key: stable_hash([key, epoch.into(), distinction]), epoch: 0 }
    }

    fn child(&self, distinction: u64, name: &str, ranks: &[usize]) -> Result<Group> {
        let (parent, id) = (&self.member.roster, self.child_id(distinction));
        let roster =
            parent.subgroup(id, format!("{}/{name}", parent.name).into(), ranks).ok_or_else(|| {
                Error::invalid(
                    "new_group",
                    format!("rank {} is not listed, and only members call it", self.rank()),
                )
            })?;
        Ok(self.derive(roster))
    }
}
