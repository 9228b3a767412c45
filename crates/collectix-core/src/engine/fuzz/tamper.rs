//! What a faulty peer might do. Most forgeries are nearly right, so that they get past the first check.

use std::sync::Arc;
use std::time::Duration;

use super::Dice;
use super::calls::GROUPS;
use super::pipe::Frame;
use super::world::World;
use crate::control::{ControlMessage, WaitChain};
use crate::engine::wire::MAIL;
use crate::fault::{CallReport, DisconnectReason, Fault, Stall, StalledRank};
use crate::frame::{GroupId, Header, Kind};
use crate::membership::{Decision, Word};
use crate::signature::{Method, Signature};

pub(super) fn strike(world: &mut World, dice: &mut Dice, from: usize, to: usize) {
    world.is_tampered = true;
    world.connect(from, to);
    let way = &mut world.ways[from][to];
    match dice.below(16) {
        0..=9 => {
            let mut frames = way.frames.0.borrow_mut();
            // What has begun to arrive cannot change.
            let first = frames.iter().take_while(|frame| frame.arrived > 0).count();
            let at = first + dice.below((frames.len() - first).max(1));
            let filler = Header::new(Kind::Data, group(dice), dice.below(4) as u32, signature(dice));
            let (header, payload) =
                frames.get(at).map_or((filler, Vec::new()), |f| (f.header, f.payload.clone()));
            if dice.flip() {
                frames.remove(at);
            }
            if let Some(frame) = alter(dice, Frame::new(header, payload)) {
                frames.insert(at, frame);
            }
        }
        10..=13 => way.notices.push_back(notice(dice)),
        14 => way.notices.clear(),
        _ => _ = world.engines[to].handle_disconnect(from, departure(dice)),
    }
}

fn alter(dice: &mut Dice, mut frame: Frame) -> Option<Frame> {
    let Frame { header, payload, .. } = &mut frame;
    match dice.below(10) {
        0 => return None,
        1 => header.kind = dice.below(9) as u8,
        2 => header.flags = dice.byte(),
        3 => header.group = group(dice),
        4 => header.seq = header.seq.wrapping_add(dice.pick(&[1, u32::MAX, 1 << 31])),
        5 => bytemuck::bytes_of_mut(header)[dice.below(Header::SIZE)] = dice.byte(),
        6 => payload.resize(dice.pick(&[0, 1, 4, 31, 32, 600, 20_000]), dice.byte()),
        7 | 8 => payload.fill(dice.byte()),
        _ => {}
    }
    Some(frame)
}

fn notice(dice: &mut Dice) -> ControlMessage {
    let (group, seq) = (group(dice), dice.pick(&[1, 2, 3, 0, 1 << 31, u32::MAX]));
    match dice.below(10) {
        0 => ControlMessage::Probe { group, seq },
        1 => {
            let blame =
                dice.flip().then(|| WaitChain { holdup: holdup(dice), hops: dice.pick(&[0, u32::MAX]) });
            ControlMessage::Status { group, seq, call: dice.flip().then(|| testimony(dice)), blame }
        }
        2 => ControlMessage::Closed { group, next_seq: seq },
        3 => ControlMessage::Failed { group, fault: Arc::new(fault(dice)) },
        4 => ControlMessage::Died { peer: rank(dice) },
        5 => ControlMessage::Outlived { group, seq, dead: ranks(dice) },
        _ => ControlMessage::Word {
            group,
            number: dice.pick(&[0, 0, 1, 1000, u64::MAX - 1, u64::MAX]),
            word: word(dice),
        },
    }
}

fn fault(dice: &mut Dice) -> Fault {
    match dice.below(4) {
        0 => Fault::Lost { peer: rank(dice), how: departure(dice) },
        1 => Fault::Timeout { holdup: holdup(dice), after: duration(dice) },
        2 => Fault::NoQuorum { peer: rank(dice), silent: ranks(dice) },
        _ => Fault::Mismatch { seq: None, calls: Box::new([testimony(dice), testimony(dice)]) },
    }
}

fn word(dice: &mut Dice) -> Word {
    let vote = dice.pick(&[None, Some(false), Some(true)]);
    let decision = Arc::new(Decision { missing: ranks(dice), dead: ranks(dice), approved: dice.flip() });
    let mut ballot =
        || serde_json::json!({ "round": dice.pick(&[0, 1, 2, u64::MAX]), "proposer": rank(dice) });
    let (ballot, earlier) = (ballot(), ballot());
    // The parts of Paxos are private, so these are built as a peer's would be: by decoding.
    let decode = |json| serde_json::from_value(json).expect("the shape is a word's");
    match dice.below(7) {
        0 => Word::Hello { vote, open_for: duration(dice) },
        1 => Word::Here { vote },
        2 => decode(serde_json::json!({
            "Request": { "ballot": ballot, "value": dice.flip().then_some(decision), "dead": ranks(dice) }
        })),
        3 => decode(serde_json::json!({
            "Response": { "promised": ballot, "accepted": dice.flip().then_some((earlier, decision)) }
        })),
        4 => Word::Decided(decision),
        5 => Word::Busy,
        _ => Word::Gone,
    }
}

fn testimony(dice: &mut Dice) -> CallReport {
    CallReport { peer: rank(dice), signature: dice.flip().then(|| signature(dice)), origin: None }
}

fn signature(dice: &mut Dice) -> Signature {
    let (dtype, root, count) = (dice.below(20) as u8, dice.below(4) as u32, dice.pick(&[0, 1, 8, u64::MAX]));
    Signature { dtype, root, count, ..Signature::bare(Method::Send) }
}

fn holdup(dice: &mut Dice) -> StalledRank {
    StalledRank { peer: rank(dice), state: dice.pick(&[Stall::Silent, Stall::Absent]) }
}

fn departure(dice: &mut Dice) -> DisconnectReason {
    dice.pick(&[DisconnectReason::Died, DisconnectReason::Left, DisconnectReason::Unreachable(String::new())])
}

fn group(dice: &mut Dice) -> GroupId {
    let invented = GroupId { key: 2, epoch: dice.byte().into() };
    dice.pick(&[GROUPS[0], GROUPS[1], GROUPS[0], GROUPS[1], MAIL, invented])
}

fn duration(dice: &mut Dice) -> Duration {
    dice.pick(&[Duration::ZERO, Duration::from_secs(1), Duration::MAX])
}

fn ranks(dice: &mut Dice) -> Vec<usize> {
    (0..dice.below(4)).map(|_| rank(dice)).collect()
}

fn rank(dice: &mut Dice) -> usize {
    dice.pick(&[0, 1, 2, 3, usize::MAX])
}
