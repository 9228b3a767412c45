//! Runs one schedule: two cursors, one for each lane, that advance a segment at a time.
//!
//! The sender chooses segment sizes to suit its link. The receiver takes whatever has arrived, and
//! reduces it straight out of the link. Nothing here allocates.

use super::memory::Space;
use super::planner::Program;
use super::wire::Wire;
use super::{hollow, segment};
use crate::frame::{Corrupt, Header};
use crate::link::Link;
use crate::plan::{Dependency, Region, Send, Write};
use crate::reduce::OperatorPanic;
use crate::roster::Roster;
use crate::signature::Signature;

/// A lane yields after moving this much, to the other lane and to other groups.
const BURST_BYTES: usize = 16 << 10;
/// What a step is charged against the burst beyond its bytes.
const STEP_COST: usize = 256;

/// Why a run cannot go on.
pub(super) enum Halt {
    /// The peer sent a frame of another call than the expected one.
    Disagreement { peer: usize, theirs: Header, ours: Signature },
    /// The user's operator panicked.
    Panic(OperatorPanic),
    /// Staging failed with this error.
    Device(String),
}

impl From<OperatorPanic> for Box<Halt> {
    fn from(panic: OperatorPanic) -> Self {
        Box::new(Halt::Panic(panic))
    }
}

/// A position in a lane.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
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

    /// Returns what the burst is charged.
    #[inline]
    fn advance(&mut self, done: usize, region: &Region, steps: usize, program: &Program) -> usize {
        self.offset += done;
        if self.offset == program.geometry.rounds.len(self.round, &region.chunks) {
            (self.step, self.offset) = (self.step + 1, 0);
            if self.step == steps {
                (self.round, self.step) = (self.round + 1, 0);
            }
        }
        done * program.geometry.element_size + STEP_COST
    }

    /// An empty step still runs in the first round, where its frame carries the signature.
    #[inline]
    fn skips(&self, region: &Region, program: &Program) -> bool {
        self.round > 0 && program.geometry.rounds.len(self.round, &region.chunks) == 0
    }

    /// Whether a step is still to be run, in this round or the next.
    fn will_run(&self, step: usize, region: &Region, program: &Program) -> bool {
        let then = Self { round: self.round + usize::from(step < self.step), step, offset: 0 };
        then.round < program.geometry.rounds.count() && !then.skips(region, program)
    }
}

/// All that a run works with but does not own.
pub(super) struct Context<'a, L: ?Sized> {
    pub roster: &'a Roster,
    pub seq: u32,
    /// The rounds below this have their memory within reach.
    pub ready: usize,
    pub is_hollow: bool,
    /// This rank could leave the call to the vendor's library.
    pub assents: bool,
    pub program: &'a Program,
    pub space: Space<'a>,
    pub wire: &'a mut Wire<L>,
}

#[derive(Default)]
pub(super) struct Run {
    pub sending: Cursor,
    pub writing: Cursor,
    /// This rank, or one that it has heard from, could not.
    pub has_dissent: bool,
}

impl Run {
    /// Takes over from a sprint, whose cursors may stand at the end of their lanes.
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

    #[inline]
    pub fn is_finished(&self, program: &Program) -> bool {
        self.rounds_done() == program.geometry.rounds.count()
    }

    #[inline]
    pub fn rounds_done(&self) -> usize {
        self.sending.round.min(self.writing.round)
    }

    /// Gives each lane one burst. Returns whether either moved.
    #[inline]
    pub fn advance<L: Link + ?Sized>(&mut self, cx: &mut Context<L>) -> Result<bool, Box<Halt>> {
        let program = cx.program;
        let (rounds, sends, writes) =
            (program.geometry.rounds.count(), &program.schedule.sends, &program.schedule.writes);
        let (mut sent, mut written) = (0, 0);
        self.has_dissent |= !cx.assents;
        while sent < BURST_BYTES && self.sending.round < rounds.min(cx.ready) {
            let Some((send, dependency)) = sends.get(self.sending.step) else {
                self.sending.round = rounds;
                break;
            };
            let done = match self.sending.skips(&send.from, program) {
                true => Some(0),
                false => self
                    .sending
                    .allowance(*dependency, &self.writing)
                    .and_then(|limit| self.send(cx, send, limit)),
            };
            let Some(done) = done else { break };
            sent += self.sending.advance(done, &send.from, sends.len(), program);
        }
        cx.wire.flush();
        while written < BURST_BYTES && self.writing.round < rounds.min(cx.ready) {
            let Some((write, dependency)) = writes.get(self.writing.step) else {
                self.writing.round = rounds;
                break;
            };
            let done = match self.writing.skips(write.target(), program) {
                true => Some(0),
                false => self.write(cx, write, *dependency)?,
            };
            let Some(done) = done else { break };
            written += self.writing.advance(done, write.target(), writes.len(), program);
        }
        Ok(sent + written > 0)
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
    fn send<L: Link + ?Sized>(&self, cx: &mut Context<L>, send: &Send, limit: usize) -> Option<usize> {
        let (id, site) =
            (cx.roster.id, cx.program.geometry.site(&send.from, self.sending.round, self.sending.offset));
        let mut port = cx.wire.port(id, cx.roster.peer(send.to.peer));
        let header = || {
            let header = cx.program.header(id, cx.seq, send, site);
            Header { flags: header.flags | if self.has_dissent { 0 } else { Header::ASSENT }, ..header }
        };
        if cx.is_hollow {
            return hollow::send(&mut port, site, limit, header());
        }
        segment::send(&mut port, &mut cx.space, site, limit, header)
    }

    /// Does one piece of a write, and returns its length in elements.
    #[inline]
    fn write<L: Link + ?Sized>(
        &mut self,
        cx: &mut Context<L>,
        write: &Write,
        dependency: Dependency,
    ) -> Result<Option<usize>, Box<Halt>> {
        let (program, Cursor { round, offset, .. }) = (cx.program, self.writing);
        let sites = || program.sites(write, round, offset);
        let allowance = || {
            let is_scratch_free =
                self.sending.round + 2 > self.writing.round || program.geometry.scratch_bytes == 0;
            self.writing.allowance(dependency, &self.sending).filter(|_| is_scratch_free)
        };
        let Some(message) = write.message() else {
            let Some(limit) = allowance() else { return Ok(None) };
            if cx.is_hollow {
                return Ok(Some(hollow::transform(&sites(), limit)));
            }
            return Ok(Some(program.transform(&mut cx.space, write, &sites(), limit)?));
        };

        // Looking comes before the allowance, because it clears other groups' frames out of the link.
        let peer = cx.roster.peer(message.peer);
        let mut port = cx.wire.port(cx.roster.id, peer);
        let Some(arrival) = port.peek() else { return Ok(None) };
        let ours = program.signature_for(write.target());
        if arrival.header.seq != cx.seq || arrival.header.signature != ours {
            return Err(Box::new(Halt::Disagreement { peer, theirs: arrival.header, ours }));
        }
        let lacking = program.geometry.rounds.len(round, &write.target().chunks) - offset;
        // Empty frames would otherwise pass for progress, and put the deadline off for ever.
        let is_hollow = arrival.remaining == 0 && lacking > 0;
        let Some(incoming) = program.admit(&arrival, write, message.step, lacking).filter(|_| !is_hollow)
        else {
            port.distrust(Corrupt("a frame that the plan has no place for"));
            return Ok(None);
        };
        let Some(limit) = allowance() else { return Ok(None) };
        self.has_dissent |= arrival.header.flags & Header::ASSENT == 0;
        if cx.is_hollow {
            return Ok(hollow::receive(&mut port, &sites(), incoming, limit));
        }
        Ok(program.receive(&mut port, &mut cx.space, (write, &sites()), incoming, limit)?)
    }
}
