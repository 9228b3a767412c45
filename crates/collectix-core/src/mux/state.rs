//! What a link keeps for each of its channels.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::frame::{GroupId, Header};
use crate::link::Placement;

/// What a frame counts for beyond its payload, against credits and the limit on unexpected frames.
pub const FRAME_OVERHEAD: usize = 128;
/// What a channel counts for while it holds unexpected frames. This bounds how many groups a peer can invent.
pub const CHANNEL_OVERHEAD: usize = 16 << 10;
/// How many channels of a link are found without hashing.
const LISTED_CHANNELS: usize = 4;

#[derive(Default)]
pub struct ChannelState {
    /// Bytes sent since a credit was last asked for.
    pub uncredited: u32,
    pub credits_awaited: u32,
    pub credits_owed: u32,
    /// The link's `written` after this channel's last frame.
    pub mark: u64,
    pub rare: Option<Box<RareState>>,
}

/// What most channels never need.
#[derive(Default)]
pub struct RareState {
    pub unexpected: VecDeque<Unexpected>,
    /// The latest that the group's collectives have given. It ends when the group is forgotten, if not before.
    pub placement: Option<Placement>,
}

impl ChannelState {
    pub fn unexpected_bytes(&self) -> usize {
        match self.rare.as_ref().filter(|rare| !rare.unexpected.is_empty()) {
            None => 0,
            Some(rare) => CHANNEL_OVERHEAD + rare.unexpected.iter().map(Unexpected::bytes).sum::<usize>(),
        }
    }
}

/// A frame that was copied out of the link, because it was in another channel's way.
pub struct Unexpected {
    pub header: Header,
    pub payload: Box<[u8]>,
    pub taken: usize,
    /// It stands for a lent frame that was revoked, and is never taken.
    pub is_void: bool,
}

impl Unexpected {
    pub fn new(header: Header, payload: &[u8]) -> Self {
        Self { header, payload: payload.into(), taken: 0, is_void: false }
    }

    pub fn void(header: Header) -> Self {
        Self { is_void: true, ..Self::new(header, &[]) }
    }

    pub fn bytes(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }
}

/// The channels of one link. Most links have one, for which a hash table would be four times the size.
#[derive(Default)]
pub struct ChannelTable {
    listed: Vec<(GroupId, ChannelState)>,
    overflow: Option<Box<FxHashMap<GroupId, ChannelState>>>,
}

impl ChannelTable {
    #[inline]
    pub fn get(&self, id: GroupId) -> Option<&ChannelState> {
        match self.position(id) {
            Some(index) => Some(&self.listed[index].1),
            None => self.overflow.as_ref()?.get(&id),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: GroupId) -> Option<&mut ChannelState> {
        match self.position(id) {
            Some(index) => Some(&mut self.listed[index].1),
            None => self.overflow.as_mut()?.get_mut(&id),
        }
    }

    #[inline]
    pub fn get_or_open(&mut self, id: GroupId) -> &mut ChannelState {
        match self.position(id) {
            Some(index) => &mut self.listed[index].1,
            None => self.get_or_open_unlisted(id),
        }
    }

    pub fn remove(&mut self, id: GroupId) -> Option<ChannelState> {
        match self.position(id) {
            Some(index) => Some(self.listed.swap_remove(index).1),
            None => self.overflow.as_mut()?.remove(&id),
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn iter(&self) -> impl Iterator<Item = (GroupId, &ChannelState)> {
        let overflow = self.overflow.iter().flat_map(|table| table.iter());
        self.listed.iter().map(|(id, state)| (id, state)).chain(overflow).map(|(&id, state)| (id, state))
    }

    #[inline]
    fn position(&self, id: GroupId) -> Option<usize> {
        self.listed.iter().position(|(listed, _)| *listed == id)
    }

    #[inline(never)]
    fn get_or_open_unlisted(&mut self, id: GroupId) -> &mut ChannelState {
        let index = self.listed.len();
        if index == LISTED_CHANNELS || self.overflow.as_ref().is_some_and(|table| table.contains_key(&id)) {
            return self.overflow.get_or_insert_default().entry(id).or_default();
        }
        self.listed.reserve_exact(1);
        self.listed.push((id, ChannelState::default()));
        &mut self.listed[index].1
    }
}
