//! A meeting of all ranks, after which they have the same state. One follows the start and every growth.
//!
//! The ranks find out who has the state, check that they fit together, and [hand it over](super::handover). All that
//! goes into buffers. No rank changes its model or optimiser until all survivors have agreed that every one of them
//! has its copy. After a death the survivors therefore just meet again, and another rank is the source.

use serde::{Deserialize, Serialize};

use super::Synchronizer;
use super::boundary::{Agenda, Stop};
use super::handover::{Handover, Source};
use crate::elastic::world_ranks;
use crate::manifest::Manifest;
use crate::state::Holder;
use crate::{Error, Result};

/// What a rank has to offer. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Standing {
    /// It has the job's state.
    Member,
    /// It started with the job, so its own weights will do if there is nothing better.
    Founder,
    Newcomer,
}

impl Standing {
    pub fn has_state(self) -> bool {
        self == Self::Member
    }
}

/// What each rank tells the others first.
#[derive(Serialize, Deserialize)]
pub(super) struct Attendee {
    pub standing: Standing,
    /// Ranks of the same team hold the same pieces.
    pub team: usize,
    agenda: Agenda,
}

/// How a meeting ends. It is the same on every rank.
enum Outcome {
    Ready(Agenda, Option<Box<Handover>>),
    /// These ranks are newcomers that cannot train with the rest, for these reasons.
    Misfits(Vec<(usize, Error)>),
    Refused(Error),
}

impl Synchronizer {
    pub(super) async fn meet(&mut self, holder: &mut impl Holder) -> Result<(), Stop> {
        loop {
            let attempt = self.try_meeting(holder).await;
            match self.elastic.confirm(attempt).await? {
                None => {}
                Some(Outcome::Refused(error)) => return Err(Stop::Together(error)),
                Some(Outcome::Misfits(misfits)) => self.elastic.expel(misfits).await?,
                Some(Outcome::Ready(agenda, handover)) => {
                    self.agenda = agenda;
                    if let Some(handover) = handover {
                        self.take_over(*handover, holder).await?;
                    }
                    self.standing = Standing::Member;
                    self.pass.forget_order();
                    return Ok(());
                }
            }
        }
    }

    async fn try_meeting(&mut self, holder: &mut impl Holder) -> Result<Outcome> {
        let group = self.elastic.internal.clone();
        let own = Attendee { standing: self.standing, team: self.shard.team(), agenda: self.agenda };
        let attendees = group.all_gather_value(&own).await?;
        let best =
            (0..group.size()).min_by_key(|&rank| attendees[rank].standing).expect("a group has a member");
        let Attendee { standing, agenda, .. } = attendees[best];

        let manifest = Manifest::new(&self.layout.specs, &self.options).with_optimizer(holder.contents());
        let mut faults = manifest.compare(&group, best, None).await?;
        if !faults.is_empty() {
            let is_newcomer = |rank: usize| attendees[rank].standing == Standing::Newcomer;
            let can_go_on = !is_newcomer(best) && faults.iter().all(|&(rank, _)| is_newcomer(rank));
            return Ok(if can_go_on {
                Outcome::Misfits(faults)
            } else {
                Outcome::Refused(faults.remove(0).1)
            });
        }

        let source = match standing {
            Standing::Member => Source::Rank(best),
            _ => match (self.find_checkpoint(holder).await?, standing) {
                (Err(error), _) => return Ok(Outcome::Refused(error)),
                (Ok(Some(checkpoint)), _) => checkpoint,
                (Ok(None), Standing::Founder) => Source::Rank(best),
                (Ok(None), _) => return Ok(Outcome::Refused(Error::StateLost)),
            },
        };
        let is_needed = match source {
            Source::Checkpoint { .. } => true,
            // Without `elastic`, the weights were broadcast at the start.
            Source::Rank(_) if standing == Standing::Founder => self.options.elastic.is_some(),
            Source::Rank(_) => {
                attendees.iter().any(|rank| !rank.standing.has_state()) || self.lacks_second_copy()
            }
        };
        if !is_needed {
            return Ok(Outcome::Ready(agenda, None));
        }
        tracing::debug!(ranks = ?world_ranks(&group), "the state of training is handed over");
        Ok(Outcome::Ready(agenda, Some(Box::new(self.hand_over(source, &attendees, holder).await?))))
    }
}
