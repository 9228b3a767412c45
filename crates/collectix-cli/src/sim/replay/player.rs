//! A simulated rank that follows a script.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use collectix::untyped::{Collective, Descriptor, Outcome as CallOutcome, Patience, SourceLine, Untyped};
use collectix::{DType, ErrorKind, Group, ReduceOp, Work};
use collectix_core::recording::Action;
use collectix_sim::{Blank, compute, now};

use super::script::{Call, Instruction, Kind, Script};
use crate::Outcome;

static ORIGIN: LazyLock<SourceLine> = LazyLock::new(|| SourceLine("the recording".into(), 0));

/// What all ranks of a replay share.
pub struct Replay<'a> {
    /// One for each recorded rank.
    pub scripts: &'a [Script],
    /// The members of every group that any of them uses, in an order that all follow.
    pub groups: BTreeMap<&'a str, Option<&'a [usize]>>,
    /// Sends and receives are replayed only if all of them can be, or else some would lack their other end.
    pub replays_messages: bool,
}

impl<'a> Replay<'a> {
    pub fn new(scripts: &'a [Script]) -> Self {
        let groups =
            scripts.iter().flat_map(|script| &script.groups).map(|(id, members)| (&**id, members.as_deref()));
        let replays_messages =
            scripts.iter().flat_map(|it| &it.calls).all(|call| call.action != Action::UnsizedMessage);
        Self { scripts, groups: groups.collect(), replays_messages }
    }

    pub fn is_replayed(&self, call: &Call) -> bool {
        match call.action {
            Action::Collective { .. } => true,
            Action::Message { .. } => self.replays_messages,
            _ => false,
        }
    }

    /// The first call that has no meaning at another number of ranks.
    pub fn first_tied_to_size(&self) -> Option<&Call> {
        let is_tied = |call: &&Call| match call.action {
            Action::Collective { .. } => self.groups[&*call.group].is_some(),
            _ => self.is_replayed(call),
        };
        self.scripts.iter().flat_map(|script| &script.calls).find(is_tied)
    }

    /// Returns when each instruction began, and then when the last ended. The list stops early if another rank's script does.
    pub async fn play(&self, world: Group) -> Outcome<Vec<Duration>> {
        let (script, mut groups) = (&self.scripts[world.rank() % self.scripts.len()], HashMap::new());
        for (&id, members) in self.groups.iter().filter(|(id, _)| script.groups.contains_key(**id)) {
            let group = match members {
                // At another size, no call that is replayed is on a subgroup.
                Some(_) if world.size() != self.scripts.len() => continue,
                // The recording may go on beyond a change of the members, where the script ends.
                Some(members) if members.iter().any(|&member| member >= world.size()) => continue,
                Some(members) => world.new_group(members).await?,
                None => world.lane(id),
            };
            groups.insert(id, group);
        }
        let (mut works, mut times) = (HashMap::new(), vec![now()]);
        for &Instruction { computing, call: number, kind, .. } in &script.instructions {
            compute(computing).await;
            let call = &script.calls[number];
            match (kind, self.is_replayed(call)) {
                (Kind::Make, true) => {
                    _ = works.insert(
                        number,
                        self.start(
                            groups.get(&*call.group).ok_or("a group has ranks that the job lacks")?,
                            call,
                            world.size(),
                        )?,
                    )
                }
                (Kind::Make, false) => {}
                (Kind::Wait(time), false) => compute(time).await,
                (Kind::Wait(_), true) => {
                    match works.remove(&number).ok_or("it waits twice for one call")?.await {
                        Err(error) if error.kind() == ErrorKind::PeerLost => break,
                        result => _ = result.map_err(|error| format!("{}: {error}", call.name))?,
                    }
                }
            }
            times.push(now());
        }
        Ok(times)
    }

    fn start(&self, group: &Group, call: &Call, world_size: usize) -> Outcome<Work<CallOutcome>> {
        let buffer = |bytes| vec![Blank::<u8>::new(bytes)];
        let Action::Collective { collective, dtype, op, codec, root, input_bytes, output_bytes, lengths } =
            &call.action
        else {
            let Action::Message { is_send, peer, tag, bytes } = call.action else {
                unreachable!("it is not replayed")
            };
            let calls = Untyped::new(group.clone(), DType::U8, &ORIGIN);
            return Ok(match peer.filter(|_| is_send) {
                Some(peer) => calls.send(buffer(bytes), peer, tag, Patience::default()),
                None => calls.recv(buffer(bytes), peer, tag, Patience::default()),
            });
        };
        let collective: Collective =
            collective.parse().map_err(|_| format!("there is no collective {collective:?}"))?;
        let dtype: DType = dtype.parse()?;
        // Only the type of an operator's partial results has a bearing on the time.
        let op = match op.as_deref() {
            Some("avg") => ReduceOp::Avg,
            Some("min" | "max") => ReduceOp::Max,
            _ => ReduceOp::Sum,
        };
        let mut descriptor = Descriptor::of(collective).op(op).root(root % group.size());
        let mut sizes = [*input_bytes, *output_bytes];
        match lengths {
            _ if world_size != self.scripts.len() => {
                // The whole keeps its size, as a sharded model's does, and is divided evenly.
                let whole = match (lengths, collective) {
                    (Some(lengths), Collective::AllToAll) => lengths.iter().sum::<usize>() / 2,
                    (Some(lengths), _) => lengths.iter().sum(),
                    (None, Collective::Gather) => input_bytes / dtype.size() * self.scripts.len(),
                    (None, Collective::Scatter) => output_bytes / dtype.size() * self.scripts.len(),
                    (None, _) => input_bytes.max(output_bytes) / dtype.size(),
                };
                sizes = descriptor.lengths_for(whole, group.size()).map(|len| len * dtype.size());
            }
            Some(lengths) if collective == Collective::AllToAll => {
                let (sent, received) = lengths.split_at(lengths.len() / 2);
                descriptor = descriptor.pairwise(sent, received);
            }
            Some(lengths) => descriptor = descriptor.uneven(lengths),
            None => {}
        }
        let group = group.compressed(codec.as_deref().map(str::parse).transpose()?);
        Ok(Untyped::new(group, dtype, &ORIGIN).start(descriptor, buffer(sizes[0]), buffer(sizes[1])))
    }
}
