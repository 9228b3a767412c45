//! The engine: runs every call of one rank over whatever links it is given.
//!
//! It has no thread, socket or clock. Inputs arrive through the `handle_*` methods, and outputs leave through the
//! `poll_*` methods. Its driver:
//!
//! 1. calls [`Engine::poll_progress`] while that returns true, and then sleeps on [`Engine::waits`];
//! 2. calls [`Engine::handle_timeout`] from time to time while calls are pending;
//! 3. after any of these, carries out the [actions](Engine::poll_actions), and only then takes the
//!    [finished calls](Engine::poll_finished). A program may exit on an error, and its peers must have been told the
//!    cause by then.

mod cancel;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lifecycle;
mod parking;
mod progress;
mod regroup;
mod request;
mod rota;
mod snapshot;
mod verdicts;

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use self::lifecycle::{DrainingCall, PendingNotify};
use self::parking::Parked;
use self::progress::SweepState;
use self::regroup::Applicants;
pub use self::request::{Request, Submission};
use self::rota::Rota;
use crate::call::Origin;
pub use crate::collective::Refusal;
use crate::control::ControlMessage;
pub use crate::detector::LongWait;
use crate::detector::{Detector, Timers};
use crate::dispatch::Dispatcher;
pub use crate::fault::Failure;
use crate::fault::Fault;
pub use crate::finished::{Finished, Success};
use crate::frame::GroupId;
use crate::group::Groups;
use crate::growth::Applicant;
use crate::link::Link;
use crate::membership::{AgreementCall, Membership};
pub use crate::mux::LinkWait;
use crate::mux::Mux;
use crate::operation::Operation;
use crate::recorder::{Entry, Record, Recorder};
pub use crate::refused::Envelope;
use crate::rma::{Exposed, RmaOp};
use crate::roster::Roster;
use crate::transfer::Transfer;
pub use crate::transfer::TransferId;

/// What the engine asks of its driver.
#[derive(Debug)]
pub enum Action {
    /// Open a link to this peer, and answer with [`Engine::handle_link`] or [`Engine::handle_disconnect`].
    Dial(usize),
    /// Send this peer a control message, once there is a link to it.
    Send(usize, ControlMessage),
    /// The group of this name has just failed, so now is the time for a [dump](Engine::dump).
    GroupFailed(Arc<str>, Arc<Fault>),
    /// Tell the user of this.
    ReportLongWait(LongWait),
    /// The job has these members now. The last of them are the given newcomers, which must be told so.
    Regrouped(Arc<Roster>, Vec<Applicant>),
    /// Drop what is kept for this peer, which has gone and is in no group.
    Release(usize),
}

/// All the communication state of one rank.
pub struct Engine<L: ?Sized, O> {
    me: usize,
    now_ns: u64,
    timers: Timers,
    warn_after: Option<Duration>,
    mux: Mux<L>,
    groups: Groups<O>,
    dispatcher: Dispatcher<O>,
    detector: Detector,
    membership: Membership<O>,
    applicants: Applicants,
    recorder: Recorder,

    /// A group that has collectives queued is either active or parked.
    active: SmallVec<[GroupId; 1]>,
    parked: Parked,
    rota: Rota,
    /// How many transfers all groups have pending.
    transfers: usize,
    sweep: SweepState,
    spare_scratch: Vec<u8>,

    /// Why no call can run any more.
    fatal: Option<Arc<Fault>>,
    /// While this is set, no call is reported.
    pending_notify: Option<PendingNotify>,
    draining: Vec<DrainingCall<O>>,

    actions: Vec<Action>,
    finished: Vec<Finished<O>>,
}

impl<L: Link + ?Sized, O: Operation> Engine<L, O> {
    /// The engine of world rank `me`, with no groups or links.
    pub fn new(me: usize) -> Self {
        Self {
            me,
            now_ns: 0,
            timers: Timers::default(),
            warn_after: None,
            mux: Mux::new(),
            groups: Groups::new(),
            dispatcher: Dispatcher::new(me),
            detector: Detector::default(),
            membership: Membership::new(),
            applicants: Applicants::default(),
            recorder: Recorder::default(),
            active: SmallVec::new(),
            parked: Parked::default(),
            rota: Rota::default(),
            transfers: 0,
            sweep: SweepState::default(),
            spare_scratch: Vec::new(),
            fatal: None,
            pending_notify: None,
            draining: Vec::new(),
            actions: Vec::new(),
            finished: Vec::with_capacity(1),
        }
    }

    /// Sets the time, in nanoseconds from any fixed moment. The time since it was last set counts as waiting for
    /// each peer in [`Self::waits`], and `on_wait` is given each such peer and that time.
    #[inline]
    pub fn handle_time(&mut self, now_ns: u64, on_wait: impl FnMut(usize, u64)) {
        let elapsed_ns = now_ns.saturating_sub(self.now_ns);
        self.now_ns += elapsed_ns;
        self.membership.last_loss_ns.get_or_insert(self.now_ns);
        if !self.waits().is_empty() && elapsed_ns > 0 && !self.is_idle() {
            self.mux.add_wait_time(elapsed_ns, on_wait);
        }
    }

    /// Starts a call. A collective that is refused takes no number, and its operation comes back at once. A send,
    /// a receive or a one-sided call yields an id for [`Self::abandon`] and [`Self::cancel`].
    ///
    /// Only ticks carry an agreement on. A shrink aborts its group. A shrink or a grow may be tried again only after
    /// it has failed.
    #[inline]
    pub fn handle_call(
        &mut self,
        &Submission { group: id, options, origin }: &Submission,
        request: &Request,
        operation: O,
    ) -> Result<Option<TransferId>, (O, Box<Refusal>)> {
        let mut record = Record::new(id, request.signature(), origin, self.now_ns);
        record.timeout = options.timeout;
        if let Request::Message { peer, .. } | Request::Rma { peer, .. } = *request {
            record.peer = peer.map(|peer| peer as u32);
        }
        let group = self.groups.open.get_mut(&id).expect("calls are made on open groups");
        if let Some(fault) = if request.is_agreement() { &self.fatal } else { &group.fault } {
            self.finished.push(group.failure(record, operation, fault, Vec::new()));
            return Ok(None);
        }
        let mut transfer = None;
        match request {
            Request::Collective(call) => {
                group.queue.push(&mut self.mux, call, options, record, operation)?;
                if group.queue.calls().len() == 1 {
                    self.active.push(id);
                }
            }
            Request::Message { .. } | Request::Rma { .. } | Request::Watch => {
                let op = if let Request::Rma { op, .. } = request { Some(RmaOp::clone(op)) } else { None };
                group.transfers += 1;
                self.transfers += 1;
                let mut pending = Transfer::new(record, options, operation);
                if let Request::Message { leniency, .. } = request {
                    pending.leniency = leniency.clone();
                }
                let id = self.dispatcher.start(pending, op);
                // The receive behind a placeholder needs it, so it cannot be abandoned.
                transfer = (!record.signature.is_placeholder()).then_some(id);
            }
            &Request::Agree(vote) => {
                self.membership.start_agreeing(&group.queue.roster, vote, AgreementCall { record, operation })
            }
            Request::Shrink => {
                self.membership.start_regrouping(
                    &group.queue.roster,
                    None,
                    AgreementCall { record, operation },
                );
                self.fail(id, Arc::new(Fault::Aborted { peer: self.me }));
            }
            &Request::Grow(sizes) => {
                let (roster, nomination) = (&group.queue.roster, Some(self.applicants.nominate(sizes)));
                self.membership.start_regrouping(roster, nomination, AgreementCall { record, operation });
            }
        }
        self.sweep.has_new_call = true;
        Ok(transfer)
    }

    /// Notes a collective that was refused before it came here, so that the next is not taken for it.
    pub fn handle_refusal(&mut self, id: GroupId, origin: Origin, error: String) {
        if let Some(group) = self.groups.open.get_mut(&id) {
            group.queue.refuse(origin, error);
        }
    }

    /// Notes the sends and receives of a call that was refused, so that those of the next step are not taken for them.
    pub fn handle_refused_transfers(
        &mut self,
        id: GroupId,
        origin: Origin,
        envelopes: &[Envelope],
        error: &str,
    ) {
        if let Some(group) = self.groups.open.get_mut(&id) {
            group.refused.get_or_insert_default().refuse(envelopes, origin, error);
        }
    }

    /// The placeholders that must be started before these sends and receives, for the steps that were refused.
    pub fn poll_placeholders(&mut self, submission: &Submission, envelopes: &[Envelope]) -> Vec<Envelope> {
        let refused = self.groups.open.get_mut(&submission.group).and_then(|group| group.refused.as_mut());
        refused.map_or_else(Vec::new, |it| it.follow(envelopes, submission.origin, submission.options.strict))
    }

    /// Takes a link that has opened, whichever side dialled. Returns whether a pass may now achieve more.
    pub fn handle_link(&mut self, peer: usize, link: Box<L>) -> bool {
        let state = self.mux.add_peer(peer);
        if state.disconnect.is_none() {
            state.link = Some(link);
        }
        // Only a collective always says which link it lacks.
        !self.dispatcher.is_idle()
            || self.is_recovering()
            || self.sweep.is_split
            || self.waits().iter().any(|wait| wait.peer == peer)
    }

    /// Takes what the driver is asked to do.
    pub fn poll_actions(&mut self) -> Vec<Action> {
        let mut actions = std::mem::take(&mut self.actions);
        actions.splice(..0, self.mux.poll_dials().into_iter().map(Action::Dial));
        // The driver must know of a newcomer before it can dial it.
        actions.sort_by_key(|action| !matches!(action, Action::Regrouped(..)));
        actions
    }

    /// Whether the driver is asked to do anything.
    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty() || self.mux.has_dials()
    }

    /// Whether there are calls to report.
    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty() && self.pending_notify.is_none()
    }

    /// Hands over the calls that have ended, each with the nanoseconds from its making until now.
    #[inline]
    pub fn poll_finished(&mut self, mut receive: impl FnMut(Finished<O>, u64)) {
        for finished in self.finished.drain(..) {
            let (record, failure) = (finished.record, finished.result.as_ref().err().cloned());
            // A program may cancel calls all the time. They have had no effect, and would only crowd out the others.
            let is_cancelled = failure.as_ref().is_some_and(|failure| *failure.fault == Fault::Cancelled);
            if !is_cancelled && !matches!(finished.result, Ok(Success::Cancelled)) {
                self.recorder.push(Entry { record, ended_ns: self.now_ns, failure });
            }
            receive(finished, self.now_ns - record.made_ns);
        }
    }

    /// Whether no call is pending, and no peer may make a one-sided access that this rank must serve.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has_calls() && self.transfers == 0 && self.dispatcher.is_idle()
    }

    /// How many collectives a group has pending.
    #[inline]
    pub fn queued(&self, id: GroupId) -> usize {
        self.groups.open.get(&id).map_or(0, |group| group.queue.calls().len())
    }

    /// Whether any call is pending, other than watches.
    #[inline]
    fn has_calls(&self) -> bool {
        self.is_busy() || self.is_recovering()
    }

    /// Whether a collective or a transfer is pending, other than watches.
    #[inline]
    fn is_busy(&self) -> bool {
        !self.active.is_empty() || !self.parked.is_empty() || self.transfers > self.dispatcher.watch_count()
    }

    /// Whether an agreement is running, or failed calls are waiting to be reported.
    #[inline]
    fn is_recovering(&self) -> bool {
        !self.membership.is_idle() || self.pending_notify.is_some() || !self.draining.is_empty()
    }

    /// The links that calls are blocked on, some perhaps more than once. The list is complete after
    /// [`Self::poll_progress`] has returned false.
    pub fn waits(&self) -> &[LinkWait] {
        self.mux.waits()
    }

    /// Whether only collectives are blocked, and only on links that have buffers of their own, as sockets do.
    /// Transfers are excluded because a peer may be waiting for their answer.
    pub fn waits_on_buffered_links(&self) -> bool {
        let link = |wait: &LinkWait| self.mux.peer(wait.peer)?.link.as_deref();
        self.dispatcher.is_idle()
            && !self.waits().is_empty()
            && self.waits().iter().all(|wait| link(wait).is_some_and(|link| !link.is_in_memory()))
    }

    /// The link to a peer, if it is open and that peer may still send.
    pub fn link(&mut self, peer: usize) -> Option<&mut L> {
        self.mux.link(peer)
    }

    /// Drops every link.
    pub fn detach_all(&mut self) {
        self.mux.drop_links();
    }

    /// Lets peers reach a window by its number, or with `None` no longer.
    pub fn expose(&mut self, group: GroupId, number: u64, window: Option<Exposed>) {
        self.dispatcher.rma.expose(group, number, window.filter(|_| self.groups.open.contains_key(&group)));
    }

    /// Reads every link for one-sided accesses from now on, until the group fails or is closed.
    pub fn serve(&mut self, id: GroupId) {
        if self.groups.open.get(&id).is_some_and(|group| group.fault.is_none()) {
            self.dispatcher.serve(id);
        }
    }

    /// Asks the peers that write this rank's signals directly to wake it. One more pass must follow before it sleeps.
    /// Returns for how long it may sleep, if there is a limit.
    pub fn announce_sleep(&mut self) -> Option<Duration> {
        self.dispatcher.rma.signal_waits.announce_sleep(self.now_ns)
    }

    /// Wakes a peer that has announced its sleep. Any control message does that.
    pub fn wake_peer(&mut self, peer: usize) {
        if peer != self.me {
            self.mux.dial(peer);
            self.actions.push(Action::Send(peer, ControlMessage::Heartbeat));
        }
    }
}
