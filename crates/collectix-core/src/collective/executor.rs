//! Runs one program: two cursors, one for each lane, that advance a segment at a time.
//!
//! The sender chooses segment sizes to suit its link. The receiver takes whatever has arrived, and reduces it
//! straight out of the link. Nothing here allocates, except for the buffers of a compressed call.

use super::coder::{Coder, Span};
use super::pairing::Skip;
use super::planner::Program;
use super::segment::{DataPath, WriteStep};
use super::workspace::elements;
use crate::algorithm::Algorithm;
use crate::dtype::NoMemory;
use crate::frame::{Corrupt, Header};
use crate::link::Link;
use crate::mux::{Mux, STEP_COST};
use crate::network::LONGEST_FRAME;
use crate::plan::{Dependency, ExchangeKind, LaneStep, Region, Send, Write};
use crate::reduce::OperatorPanic;
use crate::roster::Roster;
use crate::signature::Signature;

/// A lane yields after moving this much, to the other lane and to other groups.
const BURST_BYTES: usize = 16 << 10;

const MISPLACED: Corrupt = Corrupt("a frame that the plan has no place for");

/// How much of its message a rank sends in an exchange before anything has arrived for it.
fn lead_bytes(kind: ExchangeKind) -> usize {
    match kind {
        // The second frame keeps the link busy while the partner's first is on its way.
        ExchangeKind::Swap => 2 * LONGEST_FRAME,
        // What arrives says less about whether the receiver is ready. With two frames, ranks still fall out of step.
        ExchangeKind::Shift => LONGEST_FRAME,
    }
}

/// Why a call cannot go on.
pub enum ExecError {
    Mismatch(ForeignFrame),
    /// The user's operator panicked.
    Panic(OperatorPanic),
    /// The device reported this error.
    Device(String),
    NoMemory(NoMemory),
}

/// A frame of another call than the one that this rank is running.
pub struct ForeignFrame {
    pub peer: usize,
    pub header: Header,
    pub expected: Signature,
}

impl From<OperatorPanic> for Box<ExecError> {
    fn from(panic: OperatorPanic) -> Self {
        Box::new(ExecError::Panic(panic))
    }
}

/// A position in a lane.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    round: usize,
    pub step: usize,
    /// Elements of the step that are done.
    pub offset: usize,
}

impl Cursor {
    /// How many more elements may be done, given where the other lane is.
    #[inline]
    fn allowance(&self, dependency: Dependency, other: &Self) -> Option<usize> {
        let (Dependency::After(step) | Dependency::Trailing(step)) = dependency else {
            return Some(usize::MAX);
        };
        if (other.round, other.step) > (self.round, step) {
            return Some(usize::MAX);
        }
        let alongside =
            matches!(dependency, Dependency::Trailing(_)) && (other.round, other.step) == (self.round, step);
        (alongside && other.offset > self.offset).then(|| other.offset - self.offset)
    }

    /// Moves on by `done` elements, and returns their work.
    #[inline]
    fn advance(&mut self, done: usize, region: &Region, steps: usize, program: &Program) -> usize {
        self.offset += done;
        if self.offset == program.layout.rounds.len(self.round, &region.chunks) {
            (self.step, self.offset) = (self.step + 1, 0);
            if self.step == steps {
                (self.round, self.step) = (self.round + 1, 0);
            }
        }
        done * program.layout.element_size + STEP_COST
    }

    /// An empty step still runs in the first round, where its frame carries the signature.
    #[inline]
    fn skips(&self, region: &Region, program: &Program) -> bool {
        self.round > 0 && program.layout.rounds.len(self.round, &region.chunks) == 0
    }

    fn span<'a>(&self, program: &'a Program, region: &'a Region, limit: usize, terms: usize) -> Span<'a> {
        Span { program, region, round: self.round, offset: self.offset, limit, terms }
    }

    /// Whether a step is still to be run, in this round or the next.
    fn will_run(&self, step: usize, region: &Region, program: &Program) -> bool {
        let then = Self { round: self.round + usize::from(step < self.step), step, offset: 0 };
        then.round < program.layout.rounds.count() && !then.skips(region, program)
    }
}

/// What an executor works with but does not own.
pub struct ExecContext<'a, L: ?Sized> {
    pub roster: &'a Roster,
    pub seq: u32,
    /// The rounds below this one have their tiles in host memory.
    pub ready: usize,
    /// This rank's vote on the [question of offloading](super::offload) the call.
    pub assents: bool,
    /// The call is running ahead of its turn, in a [pipeline](super::pipeline), so its frames must ask for no credit.
    pub is_ahead: bool,
    /// The call's own, merged with that of every frame so far.
    pub skip: &'a mut Skip,
    pub program: &'a Program,
    pub mux: &'a mut Mux<L>,
}

/// How far a step has come.
pub enum StepProgress {
    /// So many of its elements are done.
    At(usize),
    Done,
}

#[derive(Default)]
pub struct Executor {
    pub sending: Cursor,
    pub writing: Cursor,
    /// Set when this rank, or a rank that it has heard from, has voted no.
    pub is_vetoed: bool,
    /// Made by the first coded step.
    coder: Option<Box<Coder>>,
}

impl Executor {
    /// Takes over from the fast path or a pipeline, whose cursors may stand at the end of their lanes.
    pub fn resumed(mut self, Program { schedule, .. }: &Program) -> Self {
        for (cursor, steps) in
            [(&mut self.sending, schedule.sends.len()), (&mut self.writing, schedule.writes.len())]
        {
            if cursor.step == steps {
                *cursor = Cursor { round: 1, ..Cursor::default() };
            }
        }
        self
    }

    pub fn has_begun(&self) -> bool {
        [self.sending, self.writing]
            .iter()
            .any(|cursor| (cursor.round, cursor.step, cursor.offset) != (0, 0, 0))
    }

    /// The cursor of a step's lane.
    pub fn cursor(&mut self, step: LaneStep) -> &mut Cursor {
        match step {
            LaneStep::Send(_) => &mut self.sending,
            LaneStep::Write(_) => &mut self.writing,
        }
    }

    /// Does one piece of a step of a program of one round, from `offset` on. The steps before it in the schedule's
    /// sequence must be done. Returns `None` if it waits for a link.
    #[inline]
    pub fn run_step<L: Link + ?Sized>(
        cx: &mut ExecContext<L>,
        data: &mut impl DataPath,
        step: LaneStep,
        offset: usize,
    ) -> Result<Option<StepProgress>, Box<ExecError>> {
        let (program, LaneStep::Send(index) | LaneStep::Write(index)) = (cx.program, step);
        let cursor = Cursor { round: 0, step: index, offset };
        let mut executor = Self { sending: cursor, writing: cursor, is_vetoed: true, coder: None };
        let (region, done) = match step {
            LaneStep::Send(_) => {
                let (send, _) = &program.schedule.sends[index];
                (&send.from, executor.send(cx, data, send, usize::MAX))
            }
            LaneStep::Write(_) => {
                let (write, _) = &program.schedule.writes[index];
                (write.target(), executor.write(cx, data, write, Dependency::None)?)
            }
        };
        let len = program.layout.rounds.len(0, &region.chunks);
        Ok(done.map(
            |done| if offset + done < len { StepProgress::At(offset + done) } else { StepProgress::Done },
        ))
    }

    #[inline]
    pub fn is_finished(&self, program: &Program) -> bool {
        self.rounds_done() == program.layout.rounds.count()
    }

    #[inline]
    pub fn rounds_done(&self) -> usize {
        self.sending.round.min(self.writing.round)
    }

    /// Gives each lane one burst. Returns whether either moved.
    #[inline]
    pub fn advance<L: Link + ?Sized>(
        &mut self,
        cx: &mut ExecContext<L>,
        data: &mut impl DataPath,
    ) -> Result<bool, Box<ExecError>> {
        let program = cx.program;
        let (rounds, sends, writes) =
            (program.layout.rounds.count(), &program.schedule.sends, &program.schedule.writes);
        let (mut sent, mut written) = (0, 0);
        self.is_vetoed |= !cx.assents;
        while sent < BURST_BYTES && self.sending.round < rounds.min(cx.ready) {
            let Some((send, dependency)) = sends.get(self.sending.step) else {
                self.sending.round = rounds;
                break;
            };
            let done = match self.sending.skips(&send.from, program) {
                true => Some(0),
                false if self.awaits_partner(cx.roster, program, send) => None,
                false => self
                    .sending
                    .allowance(*dependency, &self.writing)
                    .and_then(|limit| self.send(cx, data, send, limit)),
            };
            let Some(done) = done else { break };
            sent += self.sending.advance(done, &send.from, sends.len(), program);
        }
        cx.mux.flush();
        while written < BURST_BYTES && self.writing.round < rounds.min(cx.ready) {
            let Some((write, dependency)) = writes.get(self.writing.step) else {
                self.writing.round = rounds;
                break;
            };
            let done = match self.writing.skips(write.target(), program) {
                true => Some(0),
                false => self.write(cx, data, write, *dependency)?,
            };
            let Some(done) = done else { break };
            written += self.writing.advance(done, write.target(), writes.len(), program);
        }
        Ok(sent + written > 0)
    }

    /// Whether the rest of a long send must wait until the message that this rank receives in an exchange has begun.
    ///
    /// Until then the receiver may still be busy with an earlier step. This message would share the receiver's link with
    /// that step's and delay it, and TCP's acknowledgements would queue behind both in the switch.
    #[inline]
    fn awaits_partner(&self, roster: &Roster, program: &Program, send: &Send) -> bool {
        let (sending, writing, schedule) = (self.sending, self.writing, &program.schedule);
        let is_not_begun = |write| (writing.round, writing.step, writing.offset) <= (sending.round, write, 0);
        let sent = sending.offset * program.layout.element_size;
        send.to.exchange.is_some_and(|exchange| sent >= lead_bytes(exchange.kind))
            && schedule.peers.len() > 1
            && roster.topology.host_of(send.to.peer) != roster.topology.host_of(roster.rank)
            && schedule.counterpart(send).is_some_and(is_not_begun)
    }

    /// Whether anything is left to send to a rank.
    pub fn will_send_to(&self, program: &Program, rank: usize) -> bool {
        let mut steps = program.schedule.sends.iter().enumerate();
        steps
            .any(|(step, (send, _))| send.to.peer == rank && self.sending.will_run(step, &send.from, program))
    }

    /// Whether anything is left to receive from a rank.
    pub fn will_receive_from(&self, program: &Program, rank: usize) -> bool {
        program.schedule.writes.iter().enumerate().any(|(step, (write, _))| {
            write.message().is_some_and(|from| from.peer == rank)
                && self.writing.will_run(step, write.target(), program)
        })
    }

    /// Sends one segment of at most `limit` elements, and returns its length.
    #[inline]
    fn send<L: Link + ?Sized>(
        &mut self,
        cx: &mut ExecContext<L>,
        data: &mut impl DataPath,
        send: &Send,
        limit: usize,
    ) -> Option<usize> {
        let (id, slice) =
            (cx.roster.id, cx.program.layout.slice(&send.from, self.sending.round, self.sending.offset));
        let mut channel = cx.mux.channel(id, cx.roster.peer(send.to.peer));
        let header = || {
            let header = cx.program.header(id, cx.seq, send, slice);
            let vote = if self.is_vetoed { 0 } else { Header::ASSENTS };
            cx.skip.write(Header { flags: header.flags | vote, ..header })
        };
        if send.to.is_coded {
            let span = self.sending.span(cx.program, &send.from, limit, 0);
            return self.coder.get_or_insert_default().send(&mut channel, data.memory(), span, header);
        }
        if cx.is_ahead {
            let has_room = slice.len * slice.unit < channel.room_before_credit();
            return has_room.then(|| data.send(&mut channel, slice, limit, header))?;
        }
        if cx.program.may_lend
            && let Some(payload) = data.lendable(&mut channel, slice, limit)
            && cx.program.schedule.may_lend(self.sending.step, cx.program.collective)
        {
            channel.room(0)?;
            channel.lend(header(), payload);
            return Some(elements(payload.len(), slice.unit));
        }
        data.send(&mut channel, slice, limit, header)
    }

    /// Does one piece of a write, and returns its length in elements.
    #[inline]
    fn write<L: Link + ?Sized>(
        &mut self,
        cx: &mut ExecContext<L>,
        data: &mut impl DataPath,
        write: &Write,
        dependency: Dependency,
    ) -> Result<Option<usize>, Box<ExecError>> {
        let (program, Cursor { round, offset, .. }) = (cx.program, self.writing);
        let slices = || program.slices(write, round, offset);
        let allowance = || {
            let is_scratch_free =
                self.sending.round + 2 > self.writing.round || program.layout.scratch_bytes == 0;
            self.writing.allowance(dependency, &self.sending).filter(|_| is_scratch_free)
        };
        let span =
            |limit| self.writing.span(program, write.target(), limit, coded_terms(program, cx.roster, write));
        let Some(message) = write.message() else {
            let Some(limit) = allowance() else { return Ok(None) };
            let done = match write {
                Write::Round { .. } => {
                    self.coder.get_or_insert_default().round(data.memory(), (write, span(limit)))
                }
                _ => Some(data.transform(WriteStep { program, write, slices: &slices() }, limit)?),
            };
            let Some(done) = done else { return Ok(None) };
            cx.mux.add_work(done * program.layout.element_size * program.replicas + STEP_COST);
            return Ok(Some(done));
        };

        // Peeking comes before the allowance, because it clears other groups' frames out of the link.
        let peer = cx.roster.peer(message.peer);
        let mut channel = cx.mux.channel(cx.roster.id, peer);
        let Some(arrival) = channel.peek() else { return Ok(None) };
        let expected = program.signature_for(write.target());
        let (skip, header) = Skip::read(arrival.header);
        let is_same_call = header.seq == cx.seq && header.signature == expected;
        let Some(skip) = cx.skip.merge(skip).filter(|_| is_same_call) else {
            return Err(Box::new(ExecError::Mismatch(ForeignFrame { peer, header, expected })));
        };
        *cx.skip = skip;
        let lacking = program.layout.rounds.len(round, &write.target().chunks) - offset;
        // Empty frames would otherwise pass for progress, and put the deadline off for ever.
        let is_empty = arrival.remaining == 0 && lacking > 0;
        if message.is_coded {
            let coder = self.coder.get_or_insert_default();
            if is_empty || arrival.header.step != message.step || !coder.has_room(&arrival, span(0)) {
                channel.protocol_error(MISPLACED);
                return Ok(None);
            }
            let receive = |limit| coder.receive(&mut channel, data.memory(), (write, span(limit)), &arrival);
            return Ok(allowance().and_then(receive));
        }
        let Some(incoming) = program.admit(&arrival, write, message.step, lacking).filter(|_| !is_empty)
        else {
            channel.protocol_error(MISPLACED);
            return Ok(None);
        };
        let Some(limit) = allowance() else { return Ok(None) };
        self.is_vetoed |= arrival.header.flags & Header::ASSENTS == 0;
        Ok(data.receive(&mut channel, WriteStep { program, write, slices: &slices() }, incoming, limit)?)
    }
}

/// How many ranks' values a coded write decodes the sum of. Only the terms that go to an owner are fewer than all.
fn coded_terms(program: &Program, roster: &Roster, write: &Write) -> usize {
    let is_two_level = program.signature.algorithm & !Signature::IN_RANK_ORDER == Algorithm::TwoLevel as u8;
    match write {
        Write::RecvReduce { from, .. } if is_two_level => {
            roster.topology.hosts()[roster.topology.host_of(from.peer)].len()
        }
        Write::RecvReduce { .. } => 1,
        _ => roster.size(),
    }
}
