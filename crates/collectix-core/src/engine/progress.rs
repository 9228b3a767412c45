//! Moves the pending calls: in passes of bounded work, or on the fast path.
//!
//! A *sweep* visits each active group, and then each peer that a transfer needs. A *pass* is
//! one call of [`Engine::poll_progress`]. Usually a pass is a whole sweep. When its budget runs out, the next pass
//! resumes the sweep, so every call gets one visit before any gets two.

use std::sync::Arc;

use super::parking::FEW_GROUPS;
use super::{Engine, Submission};
use crate::call::Call;
use crate::collective::{ExecError, ShortCall};
use crate::dtype::NoMemory;
use crate::fault::{Failure, Fault};
use crate::finished::Finished;
use crate::frame::GroupId;
use crate::link::Link;
use crate::mux::VISITS_PER_PASS;
use crate::operation::{Buffers, Operation};
use crate::recorder::{Entry, Record};
use crate::transfer::TransferEvent;

#[derive(Default)]
pub(super) struct SweepState {
    /// The last pass stopped before the end of the sweep.
    pub is_split: bool,
    /// A call has been made since the last pass.
    pub has_new_call: bool,
    /// How many of the active groups have yet to be visited. They are visited from last to first, because a group
    /// that runs out of calls leaves the list.
    groups_left: usize,
}

impl<L: Link + ?Sized, O: Operation> Engine<L, O> {
    /// Does a bounded amount of work for the pending calls. Returns whether another pass may achieve more. A pass
    /// that returns false has looked at every call and moved none.
    #[inline]
    pub fn poll_progress(&mut self) -> bool {
        self.mux.begin_pass();
        let is_resumed = std::mem::take(&mut self.sweep.is_split);
        if !is_resumed {
            self.mux.clear_waits();
            if !self.parked.is_empty() {
                self.active.extend(self.parked.poll(&mut self.mux));
            }
            self.sweep.groups_left = self.active.len();
            self.dispatcher.restart_sweep();
        }
        // Each call is followed by a pass. If that pass could not stop early, making many calls would take
        // quadratic time. So it counts as progress from the start, and so does a resumed pass.
        let has_new_call = std::mem::take(&mut self.sweep.has_new_call);
        if is_resumed || has_new_call && self.active.len() + self.dispatcher.peer_count() > VISITS_PER_PASS {
            self.mux.note_progress();
        }
        self.mux.flush();
        self.sweep.is_split =
            !(self.advance_groups() && (self.dispatcher.is_idle() || self.advance_transfers()));
        let has_progressed = self.mux.has_progressed();
        if has_progressed && !self.sweep.is_split && self.active.len() > 1 {
            // Whichever group goes first gets the room in a busy link, so they take turns.
            self.active.rotate_left(1);
        }
        has_progressed
    }

    /// Returns whether it got to the last group.
    #[inline]
    fn advance_groups(&mut self) -> bool {
        // Groups may have failed since the last pass.
        self.sweep.groups_left = self.sweep.groups_left.min(self.active.len());
        while self.sweep.groups_left > 0 && !self.mux.is_over_budget() {
            self.sweep.groups_left -= 1;
            self.advance_group(self.sweep.groups_left);
            self.mux.count_visit();
        }
        self.sweep.groups_left == 0
    }

    #[inline]
    fn advance_group(&mut self, index: usize) {
        let id = self.active[index];
        let Some(group) = self.groups.open.get_mut(&id) else { return };
        let earlier_work = self.mux.work();
        match group.queue.advance(&mut self.mux, &mut self.spare_scratch, &mut self.finished) {
            Ok(false) => {
                if self.active.len() > FEW_GROUPS
                    && self.mux.work() == earlier_work
                    && let Some(waits) = group.queue.link_waits(&mut self.mux)
                {
                    self.parked.insert(&mut self.mux, self.active.swap_remove(index), waits);
                }
                return;
            }
            Ok(true) if group.queue.calls().is_empty() => {
                self.active.swap_remove(index);
                if group.is_closing {
                    self.retire_if_done(id);
                }
            }
            Ok(true) => {}
            Err(error) => self.handle_exec_error(id, *error),
        }
        self.mux.note_progress();
    }

    #[cold]
    fn handle_exec_error(&mut self, id: GroupId, error: ExecError) {
        let peer = self.me;
        match error {
            ExecError::Mismatch(frame) => {
                self.consult(|detector, _, view| detector.handle_mismatch(view, id, frame))
            }
            ExecError::Device(message) => self.fail(id, Arc::new(Fault::Device { peer, message })),
            ExecError::NoMemory(NoMemory(bytes)) => self.fail(id, Arc::new(Fault::NoMemory { peer, bytes })),
            ExecError::Panic(panic) => self.fail(id, Arc::new(Fault::Panic { peer, message: panic.message })),
        }
    }

    /// Returns whether it got to the last peer.
    #[inline(never)]
    fn advance_transfers(&mut self) -> bool {
        let is_complete = self.dispatcher.advance(&mut self.mux, |id| self.groups.has_ended(id));
        self.apply_transfer_events();
        is_complete
    }

    pub(super) fn apply_transfer_events(&mut self) {
        for event in self.dispatcher.poll_events() {
            self.mux.note_progress();
            match event {
                TransferEvent::Finished(finished) => {
                    let id = finished.record.group;
                    self.finished.push(finished);
                    self.count_ended_transfer(id);
                }
                TransferEvent::FailedAlone(record, operation, fault) => {
                    let group =
                        self.groups.open.get(&record.group).map(|group| Arc::clone(&group.queue.roster.name));
                    let awaited = Vec::from_iter(record.peer.map(|peer| peer as usize));
                    let failure = Failure {
                        group: group.unwrap_or_default(),
                        fault: Arc::new(fault),
                        is_alone: true,
                        awaited,
                    };
                    self.report_failed(Finished { record, operation, result: Err(Box::new(failure)) });
                    self.count_ended_transfer(record.group);
                }
                TransferEvent::GroupFailed(id, fault) => self.fail(id, Arc::new(fault)),
            }
        }
    }

    fn count_ended_transfer(&mut self, id: GroupId) {
        if let Some(group) = self.groups.open.get_mut(&id).filter(|group| group.transfers > 0) {
            group.transfers -= 1;
            self.transfers -= 1;
            self.retire_if_done(id);
        }
    }

    /// Tries to run a short call to its end at once, and waits for a peer while `keep_waiting` returns true. That is
    /// told whether the link to the peer is in memory.
    ///
    /// If that succeeds, give the record to [`Self::record_fast_path`]. If it fails, the very next use of the engine
    /// must be [`Self::handle_call`], with the same call on the same buffers.
    #[inline]
    pub fn try_fast_path(
        &mut self,
        &Submission { group: id, options, origin }: &Submission,
        call: &Call,
        buffers: &mut dyn Buffers,
        keep_waiting: impl FnMut(bool) -> bool,
    ) -> Option<Record> {
        let is_idle = !self.has_calls();
        let group = self.groups.open.get_mut(&id).filter(|group| is_idle && group.fault.is_none())?;
        let call = ShortCall { call, options, buffers };
        let (seq, signature) =
            group.queue.try_fast_path(&mut self.mux, &mut self.spare_scratch, call, keep_waiting)?;
        Some(Record {
            seq: Some(seq),
            timeout: options.timeout,
            ..Record::new(id, signature, origin, self.now_ns)
        })
    }

    /// Records a call as ending now, and returns how many nanoseconds it took.
    #[inline]
    pub fn record_fast_path(&mut self, record: Record) -> u64 {
        self.recorder.push(Entry { record, ended_ns: self.now_ns, failure: None });
        self.now_ns - record.made_ns
    }
}
