//! What a link keeps for each group that uses it.

use std::collections::VecDeque;

use crate::frame::{GroupId, Header};

/// What a frame is charged beyond its payload: about the cost of stashing it.
pub const FRAME_COST: usize = 128;
/// What a channel is charged while it has a stash. This bounds how many groups a peer can invent, each
/// of which takes memory and a look in every sweep.
pub const CHANNEL_COST: usize = 16 << 10;

#[derive(Default)]
pub struct Channel {
    pub stash: VecDeque<Stashed>,
    pub unreported: usize,
    pub credits_awaited: u32,
    pub credits_owed: u32,
    /// The peer's `written` after this channel's last frame.
    pub mark: u64,
}

pub struct Stashed {
    pub header: Header,
    pub payload: Box<[u8]>,
    pub taken: usize,
}

/// In order of their groups. Most links have one, for which a hash table would be four times the size.
#[derive(Default)]
pub struct Channels(Vec<(GroupId, Channel)>);

impl Channels {
    #[inline]
    pub fn get(&self, group: GroupId) -> Option<&Channel> {
        self.find(group).ok().map(|index| &self.0[index].1)
    }

    #[inline]
    pub fn get_mut(&mut self, group: GroupId) -> Option<&mut Channel> {
        self.find(group).ok().map(|index| &mut self.0[index].1)
    }

    #[inline]
    pub fn get_or_open(&mut self, group: GroupId) -> &mut Channel {
        let index = self.find(group).unwrap_or_else(|index| self.open(index, group));
        &mut self.0[index].1
    }

    pub fn remove(&mut self, group: GroupId) -> Option<Channel> {
        self.find(group).ok().map(|index| self.0.remove(index).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(GroupId, Channel)> {
        self.0.iter()
    }

    #[inline]
    fn find(&self, group: GroupId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&(group.key, group.epoch), |(id, _)| (id.key, id.epoch))
    }

    #[cold]
    fn open(&mut self, index: usize, group: GroupId) -> usize {
        if self.0.is_empty() {
            self.0.reserve_exact(1);
        }
        self.0.insert(index, (group, Channel::default()));
        index
    }
}

impl Channel {
    pub fn cost(&self) -> usize {
        if self.stash.is_empty() {
            0
        } else {
            CHANNEL_COST + self.stash.iter().map(Stashed::cost).sum::<usize>()
        }
    }
}

impl Stashed {
    pub fn cost(&self) -> usize {
        self.payload.len() + FRAME_COST
    }
}
