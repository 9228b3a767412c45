//! Finds out why a call is not moving, and fails it with the right rank's name.
//!
//! A stalled rank probes the peers that it waits for. Each answers with its own call of that number,
//! which exposes a mismatch even when nobody sends, and with whom it waits for in turn. WaitChain thus
//! travels up the chain of waits, and at the deadline every rank already knows the end of it.

mod collective;
mod mail;
mod obituary;
mod testimony;

use std::sync::Arc;
use std::time::Duration;

pub(super) use self::collective::Watch;
pub(super) use self::mail::MailWatch;
use super::lifecycle::has_ended;
use super::wire::{MAIL, Peer};
use super::{Action, Engine};
use crate::control::ControlMessage;
use crate::fault::{CallReport, DisconnectReason};
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;

/// Probes begin after the first of these, and come ever more rarely up to the second.
const PROBE_PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(700));
/// A heartbeat that takes this long counts as silence, unless the timeout calls for less.
const SILENCE: Duration = Duration::from_secs(5);
/// How long an error is held back while a better account of it may be on its way.
const GRACE: Duration = Duration::from_millis(300);
/// The same for a peer that had a link, and so would have passed on a fault that it knew of.
const SHORT_GRACE: Duration = Duration::from_millis(20);
/// How long a hastened call still has, which is enough to learn whom to blame.
const LAST_CALL: Duration = Duration::from_millis(700);
/// A tick that is later than this means that the rank was stopped, which is not its peers' fault.
const LATENESS: Duration = Duration::from_millis(400);

/// The time that deadlines go by, and the earliest moment that anything is waiting for.
#[derive(Default)]
pub(super) struct Alarm {
    now: Duration,
    rings_in: Duration,
    last_tick_ns: u64,
}

impl Alarm {
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Whether `delay` has passed since a moment. If not, the next tick comes no later than it will have.
    pub fn has_passed(&mut self, since: Duration, delay: Duration) -> bool {
        let left = since.saturating_add(delay).saturating_sub(self.now);
        if !left.is_zero() {
            self.ring_within(left);
        }
        left.is_zero()
    }

    /// The same, since the first time that this was asked of `since`.
    pub fn has_lasted(&mut self, since: &mut Option<Duration>, delay: Duration) -> bool {
        self.has_passed(*since.get_or_insert(self.now), delay)
    }

    pub fn ring_within(&mut self, delay: Duration) {
        self.rings_in = self.rings_in.min(delay);
    }

    fn begin_tick(&mut self, now_ns: u64) {
        let elapsed = Duration::from_nanos(now_ns - std::mem::replace(&mut self.last_tick_ns, now_ns));
        self.now += elapsed.min(self.rings_in + LATENESS);
        self.rings_in = PROBE_PAUSES.1;
    }

    fn is_silent<L: ?Sized>(&mut self, peer: &Peer<L>, timeout: Duration) -> bool {
        peer.probed_at.is_some_and(|at| self.has_passed(at, silence(timeout)))
    }
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Checks deadlines and lost peers, probes, and carries motions on. It judges by the last pass, so
    /// call it right after one, with the time set. Returns how soon it must be called again if nothing
    /// happens meanwhile.
    pub fn handle_timeout(&mut self) -> Duration {
        self.alarm.begin_tick(self.now_ns);
        let gone = self.gone();
        for id in self.active.clone() {
            if let Some(fault) = self.examine(id, &gone) {
                self.fail(id, fault.into());
            }
        }
        self.examine_mail(gone);
        self.step_councils();
        self.review_untold();
        self.review_draining();
        self.wire.sweep(|id| id != MAIL && has_ended(&self.groups, &self.retired, id));
        self.alarm.rings_in
    }

    /// Takes a notice from a peer.
    pub fn handle_control(&mut self, peer: usize, notice: ControlMessage) {
        self.wire.peer(peer).probed_at = None;
        match notice {
            ControlMessage::Heartbeat => {}
            ControlMessage::Probe { group, seq } => self.answer(peer, group, seq),
            ControlMessage::Status { group, seq, mut call, blame } => {
                call.iter_mut().for_each(CallReport::abridge);
                self.hear(peer, group, seq, call, blame);
            }
            ControlMessage::Closed { group, next_seq } => {
                if let Some(group) = self.groups.get_mut(&group) {
                    group.watch.closed.entry(peer).or_insert((next_seq, None));
                }
            }
            ControlMessage::Failed { group, mut fault } => {
                Arc::make_mut(&mut fault).abridge();
                self.handle_failure(group, fault);
            }
            ControlMessage::Word { group, number, word } => self.hear_word(peer, group, number, word),
            ControlMessage::Died { peer } => self.note_death(peer),
            ControlMessage::Outlived { group, seq, dead } => self.hear_of_deaths(group, seq, &dead),
        }
    }

    /// Brings the deadlines of a group's stalled calls near, because a vote that needs this rank is due.
    pub(super) fn hasten(&mut self, id: GroupId) {
        let now = self.alarm.now();
        let hasten = |timeout: &mut Duration, since: Duration| {
            *timeout = (Duration::from_millis((now - since).as_millis() as u64) + LAST_CALL).min(*timeout);
        };
        if let Some(group) = self.groups.get_mut(&id)
            && let (Some(job), Some(stall)) = (group.queue.jobs.front_mut(), &group.watch.stall)
        {
            hasten(&mut job.timeout, stall.since);
        }
        for pending in self.mail.pending().filter(|pending| pending.letter.record.group == id) {
            pending.stalled_since.into_iter().for_each(|since| hasten(&mut pending.letter.timeout, since));
        }
    }

    /// The peers that a group was blocked on in the last pass.
    pub(super) fn awaited(&self, id: GroupId) -> Vec<usize> {
        let mut peers: Vec<usize> =
            self.waits().iter().filter(|wait| wait.channel == id).map(|wait| wait.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    fn probe(&mut self, peer: usize, group: GroupId, seq: u32) {
        self.wire.dial(peer);
        self.wire.peer(peer).probed_at.get_or_insert(self.alarm.now);
        self.wire.actions.push(Action::Send(peer, ControlMessage::Probe { group, seq }));
    }

    /// The peers that are gone, likeliest culprit first. One may have exited on another's fault, so news
    /// of that gets time to come by another way.
    fn gone(&mut self) -> Vec<(usize, DisconnectReason)> {
        if !self.wire.activity.has_departures {
            return Vec::new();
        }
        let mut gone = Vec::new();
        for (&peer, state) in &mut self.wire.peers {
            let Some(how) = &state.departure else { continue };
            let grace = if matches!(how, DisconnectReason::Unreachable(_) | DisconnectReason::Vanished) {
                GRACE
            } else {
                SHORT_GRACE
            };
            if self.alarm.has_lasted(&mut state.departed_at, grace) {
                gone.push(((*how == DisconnectReason::Left, state.departed_at, peer), how.clone()));
            }
        }
        gone.sort_unstable_by_key(|&(order, _)| order);
        gone.into_iter().map(|((.., peer), how)| (peer, how)).collect()
    }
}

fn silence(timeout: Duration) -> Duration {
    SILENCE.min(timeout / 2)
}

/// How long to leave between probes of a call that has been still for so long. Each wakes two threads
/// on both sides, so a long wait asks less often, but always several times before its deadline.
fn probe_pause(stalled: Duration, timeout: Duration) -> Duration {
    stalled.clamp(PROBE_PAUSES.0, PROBE_PAUSES.1).min(timeout / 8).max(Duration::from_millis(1))
}
