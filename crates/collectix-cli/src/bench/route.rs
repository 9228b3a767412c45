//! Finds out from the flight record over which links, and by which algorithm, the timed calls ran.

use std::collections::BTreeSet;

use collectix::Group;

use crate::Outcome;

pub struct Route {
    /// The types of the links between the ranks, such as `shm+tcp`. A lone rank has none.
    pub link: Option<String>,
    /// Absent for what is no collective.
    pub algorithm: Option<String>,
}

impl Route {
    /// The algorithm of the collective that this rank has ended last.
    pub fn last_algorithm(group: &Group) -> Option<String> {
        let call = group.flight_record().calls.pop().filter(|call| call.seq.is_some())?;
        // A collective has no algorithm of ours if RCCL or NCCL has run it.
        Some(call.algorithm.unwrap_or_else(|| "vendor".to_owned()))
    }

    /// This is a collective.
    pub fn gather(group: &Group, algorithm: Option<String>) -> Outcome<Self> {
        let record = group.flight_record();
        let own =
            record.peers.into_iter().filter(|peer| peer.rank != record.rank).filter_map(|peer| peer.link);
        let all = group.all_gather_value(&BTreeSet::from_iter(own)).wait()?;
        let links = Vec::from_iter(BTreeSet::from_iter(all.into_iter().flatten()));
        Ok(Self { link: (!links.is_empty()).then(|| links.join("+")), algorithm })
    }
}
