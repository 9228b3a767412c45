//! A head start for a short call on an idle engine, run on the caller's stack.
//!
//! For a few bytes, queueing a call and working out where its steps lie cost more than moving them. So
//! the steps of a short program are laid out in advance, in an order that needs no dependency checks.
//! At the first thing that is out of the ordinary the sprint stops, and the call is queued like any
//! other with its cursors where the sprint left them.

use super::delegation::Stance;
use super::memory::{Site, Space};
use super::planner::Program;
use super::run::Run;
use super::segment::{self, Sites};
use super::wire::Wire;
use super::{Engine, Submission};
use crate::call::Call;
use crate::frame::{GroupId, Header};
use crate::link::Link;
use crate::operation::{Buffers, Operation};
use crate::plan::{Dependency, Message};
use crate::recorder::{Entry, Record};
use crate::roster::Roster;

const MAX_STEPS: usize = 32;
const MAX_STEP_BYTES: usize = 16 << 10;

/// A step that is done in one piece. Peers are world ranks.
pub(super) enum Stride {
    Send { peer: usize, site: Site, header: Header },
    Receive { from: Message, sites: Sites },
    Transform { sites: Sites },
}

/// Lays out a program, if it is short and each region is contiguous. Each send goes as early as it may.
pub(super) fn course(program: &Program, roster: &Roster) -> Option<Box<[Stride]>> {
    let (sends, writes, geometry) = (&program.schedule.sends, &program.schedule.writes, &program.geometry);
    if sends.len() + writes.len() > MAX_STEPS || !geometry.rounds.is_contiguous() {
        return None;
    }
    let is_short = |site: &Site| site.len * site.unit <= MAX_STEP_BYTES;
    let (mut strides, mut sends, mut writes) = (Vec::new(), sends.iter().peekable(), writes.iter());
    for written in 0.. {
        let is_free = |dependency: Dependency| dependency.steps() <= written;
        while let Some((send, _)) = sends.next_if(|&&(_, dependency)| is_free(dependency)) {
            let site = Some(geometry.site(&send.from, 0, 0)).filter(is_short)?;
            strides.push(Stride::Send {
                peer: roster.peer(send.to.peer),
                site,
                header: program.header(roster.id, 0, send, site),
            });
        }
        let Some((write, _)) = writes.next() else { break };
        let sites = Some(program.sites(write, 0, 0)).filter(|sites| is_short(&sites.target))?;
        strides.push(match write.message() {
            Some(from) => Stride::Receive { from: Message { peer: roster.peer(from.peer), ..from }, sites },
            None => Stride::Transform { sites },
        });
    }
    Some(strides.into())
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Tries to run a call to its end at once, waiting for a peer for as long as `is_patient` says. If
    /// that fails, the very next use of the engine must be to [submit](Self::handle_call) the same call on
    /// the same memory. If it succeeds, the record is to be given to [`Self::record_fast_path`].
    #[inline]
    pub fn try_fast_path(
        &mut self,
        &Submission { group: id, options, origin }: &Submission,
        call: &Call,
        memory: &mut dyn Buffers,
        is_patient: impl FnMut() -> bool,
    ) -> Option<Record> {
        let is_idle = self.is_idle();
        let queue = &mut self
            .groups
            .get_mut(&id)
            .filter(|group| is_idle && group.fault.is_none() && group.queue.stance != Stance::Voting)?
            .queue;
        let program = queue.planner.recall(call, options)?;
        let scratch = self.spare_scratch.get_mut(..program.geometry.scratch_bytes)?;
        let mut track =
            Track { id, seq: queue.seq, program, space: Space { memory, scratch }, wire: &mut self.wire };
        let mut run = Run::default();
        let has_finished = track.run(program.course.as_deref()?, &mut run, is_patient).is_some();
        self.wire.pay_debts(id);
        self.wire.flush();
        if !(has_finished && self.wire.settle(id)) {
            queue.run = run.resumed(program);
            queue.scratch = std::mem::take(&mut self.spare_scratch);
            return None;
        }
        let record =
            Record { seq: Some(queue.seq), ..Record::new(id, program.signature, origin, self.now_ns) };
        queue.seq = queue.seq.wrapping_add(1);
        Some(record)
    }

    /// Records a call as ending now, and returns how many nanoseconds it took.
    #[inline]
    pub fn record_fast_path(&mut self, record: Record) -> u64 {
        self.recorder.push(Entry { record, ended_ns: self.now_ns, failure: None });
        self.now_ns - record.made_ns
    }
}

struct Track<'a, L: ?Sized> {
    id: GroupId,
    seq: u32,
    program: &'a Program,
    space: Space<'a>,
    wire: &'a mut Wire<L>,
}

impl<L: Link + ?Sized> Track<'_, L> {
    /// Keeps `run` up to date, and returns something only if it gets to the end.
    #[inline(always)]
    fn run(&mut self, course: &[Stride], run: &mut Run, mut is_patient: impl FnMut() -> bool) -> Option<()> {
        let Self { id, seq, program, .. } = *self;
        for stride in course {
            let step = program.schedule.writes.get(run.writing.step).map(|(write, _)| write);
            let (cursor, len, done) = match stride {
                Stride::Send { peer, site, header } => {
                    let header = || Header { seq, ..*header };
                    let mut port = self.wire.port(id, *peer);
                    let done = segment::send(&mut port, &mut self.space, *site, usize::MAX, header)?;
                    (&mut run.sending, site.len, done)
                }
                Stride::Receive { from, sites } => {
                    self.wire.flush();
                    let (write, mut port) = (step?, self.wire.port(id, from.peer));
                    let arrival = port.await_frame(&mut is_patient)?;
                    if arrival.header.seq != seq || arrival.header.signature != program.signature {
                        return None;
                    }
                    let incoming = program.admit(&arrival, write, from.step, sites.target.len)?;
                    let done = program
                        .receive(&mut port, &mut self.space, (write, sites), incoming, usize::MAX)
                        .ok()??;
                    (&mut run.writing, sites.target.len, done)
                }
                Stride::Transform { sites } => (
                    &mut run.writing,
                    sites.target.len,
                    program.transform(&mut self.space, step?, sites, usize::MAX).ok()?,
                ),
            };
            if done < len {
                cursor.offset = done;
                return None;
            }
            cursor.step += 1;
        }
        Some(())
    }
}
