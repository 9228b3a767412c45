//! The receives and the offers that have yet to find each other. A receive and an offer that match never wait together.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::frame::GroupId;
use crate::leniency::InboxRules;
use crate::operation::Operation;
use crate::transfer::{Transfer, TransferId};

/// The rank at the other end of an offer, and the offer's number among those between the two.
pub type OfferId = (usize, u32);

/// Both maps are ordered by group, tag, sender and age, so finding the oldest match takes no scan.
pub struct Unmatched<O> {
    receives: BTreeMap<TransferId, Transfer<O>>,
    /// Each offer is listed twice: under its sender, and under `None` for receives from any rank.
    offers: BTreeMap<TransferId, OfferId>,
}

impl<O: Operation> Unmatched<O> {
    pub fn new() -> Self {
        Self { receives: BTreeMap::new(), offers: BTreeMap::new() }
    }

    /// Returns the receive with the oldest offer that it matches, or for an inbox the next in turn. Otherwise keeps it.
    pub fn add_receive(&mut self, receive: Transfer<O>) -> Option<(OfferId, Transfer<O>)> {
        let found = match &receive.leniency.inbox {
            Some(rules) => self.next_in_turn(receive.id(), rules),
            None => self.offers.range(of_any_age(receive.id())).next(),
        };
        let Some((&listed, &offer)) = found else {
            self.receives.insert(receive.id(), receive);
            return None;
        };
        self.remove_offer(TransferId { peer: Some(offer.0), ..listed });
        Some((offer, receive))
    }

    /// The oldest offer of the first sender after the last, going round.
    fn next_in_turn(&self, receive: TransferId, rules: &InboxRules) -> Option<(&TransferId, &OfferId)> {
        let key = |peer, serial| TransferId { peer: Some(peer), serial, ..receive };
        let first_from = |mut lowest| loop {
            let found @ (_, &(sender, _)) =
                self.offers.range(key(lowest, 0)..=key(usize::MAX, u64::MAX)).next()?;
            if !rules.excluded.contains(&sender) {
                return Some(found);
            }
            lowest = sender + 1;
        };
        rules.last_sender.and_then(|last| first_from(last + 1)).or_else(|| first_from(0))
    }

    /// Removes an offer, given as it was to [`Self::add_offer`].
    pub fn remove_offer(&mut self, listed: TransferId) {
        for peer in [listed.peer, None] {
            self.offers.remove(&TransferId { peer, ..listed });
        }
    }

    /// Returns the oldest receive that an offer matches, or else keeps the offer. The serial of `listed` is the
    /// offer's place among all that have arrived.
    pub fn add_offer(&mut self, listed: TransferId, offer: OfferId) -> Option<Transfer<O>> {
        let ids = [listed.peer, None].map(|peer| TransferId { peer, ..listed });
        let oldest = ids.iter().filter_map(|&id| {
            Some(*self.receives.range(of_any_age(id)).find(|(_, it)| it.leniency.admits(offer.0))?.0)
        });
        let found = oldest.min_by_key(|id| id.serial);
        if found.is_none() {
            self.offers.extend(ids.map(|id| (id, offer)));
        }
        self.receives.remove(&found?)
    }

    pub fn receives(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.receives.values_mut()
    }

    pub fn receive(&mut self, id: TransferId) -> Option<&mut Transfer<O>> {
        self.receives.get_mut(&id)
    }

    pub fn take_receive(&mut self, id: TransferId) -> Option<Transfer<O>> {
        self.receives.remove(&id)
    }

    /// Removes those of a group's receives that are wanted.
    pub fn take_receives(
        &mut self,
        group: GroupId,
        is_wanted: impl Fn(&Transfer<O>) -> bool,
    ) -> Vec<Transfer<O>> {
        let wanted = self.receives.range(of_group(group)).filter(|(_, receive)| is_wanted(receive));
        let ids: Vec<TransferId> = wanted.map(|(&id, _)| id).collect();
        ids.into_iter().filter_map(|id| self.take_receive(id)).collect()
    }

    /// Removes a group's offers.
    pub fn take_offers(&mut self, group: GroupId) -> Vec<OfferId> {
        let ids: Vec<TransferId> = self.offers.range(of_group(group)).map(|(&id, _)| id).collect();
        ids.into_iter().filter_map(|id| self.offers.remove(&id).filter(|_| id.peer.is_some())).collect()
    }
}

fn of_any_age(id: TransferId) -> RangeInclusive<TransferId> {
    TransferId { serial: 0, ..id }..=TransferId { serial: u64::MAX, ..id }
}

fn of_group(group: GroupId) -> RangeInclusive<TransferId> {
    let first = TransferId { group, tag: 0, peer: None, serial: 0, offer: None };
    first..=TransferId { tag: u32::MAX, peer: Some(usize::MAX), serial: u64::MAX, ..first }
}
