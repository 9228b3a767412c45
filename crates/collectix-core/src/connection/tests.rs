use rustc_hash::FxHashSet;

use super::*;
use crate::frame::GroupId;

/// A dial is named by its dialler and attempt. Both ends hold that name as their handle on it.
type DialId = (usize, Attempt);
type Machine = Connections<DialId, DialId>;

const INCOMING: DialId = (9, Attempt(9));
const PROBE: ControlMessage = ControlMessage::Probe { group: GroupId::WORLD, seq: 1 };

fn actions(machine: &mut Machine) -> Vec<Action<DialId, DialId>> {
    std::iter::from_fn(|| machine.poll_action()).collect()
}

/// Rank 0, which is dialling rank 1.
fn dialling() -> (Machine, Attempt) {
    let mut machine = Machine::new(0);
    machine.connect(1);
    machine.connect(1);
    let [Action::Dial { peer: 1, attempt }] = actions(&mut machine)[..] else { panic!("it dials once") };
    (machine, attempt)
}

fn open() -> Machine {
    let (mut machine, attempt) = dialling();
    machine.handle_handshake(1, attempt, Ok(INCOMING));
    assert_eq!(actions(&mut machine), [Action::Open { peer: 1, link: INCOMING }]);
    machine
}

#[test]
fn a_probe_gets_a_heartbeat_and_other_messages_get_none() {
    let mut machine = open();
    machine.handle_message(1, PROBE);
    machine.handle_message(1, ControlMessage::Heartbeat);
    assert_eq!(
        actions(&mut machine),
        [
            Action::Send { peer: 1, message: ControlMessage::Heartbeat },
            Action::Deliver { peer: 1, message: PROBE },
            Action::Deliver { peer: 1, message: ControlMessage::Heartbeat },
        ]
    );
}

#[test]
fn an_open_connection_ends_once_and_says_why() {
    for (ending, reason) in [
        (Ending::Goodbye, DisconnectReason::Left),
        (Ending::HungUp, DisconnectReason::Died),
        (Ending::Corrupt("junk".into()), DisconnectReason::Corrupt("junk".into())),
        (Ending::Failed("timed out".into()), DisconnectReason::Unreachable("timed out".into())),
    ] {
        let mut machine = open();
        machine.handle_ending(1, ending);
        machine.handle_ending(1, Ending::HungUp);
        machine.handle_message(1, PROBE);
        machine.connect(1);
        machine.handle_hello(1, INCOMING);
        let rejection = Action::Reject { peer: 1, rejection: Rejection::Closed, incoming: INCOMING };
        assert_eq!(actions(&mut machine), [Action::Disconnect { peer: 1, reason }, rejection]);
    }
}

#[test]
fn a_dial_that_cannot_succeed_is_not_repeated() {
    for (ending, reason) in [
        (Ending::Refused, DisconnectReason::Vanished),
        (Ending::Corrupt("junk".into()), DisconnectReason::Unreachable("junk".into())),
        (Ending::Failed("no route".into()), DisconnectReason::Unreachable("no route".into())),
        (
            Ending::Rejected(Rejection::Closed),
            DisconnectReason::Unreachable("it has given up on rank 0".into()),
        ),
    ] {
        let (mut machine, attempt) = dialling();
        machine.handle_handshake(1, attempt, Err(ending));
        machine.handle_timeout(1, attempt);
        assert_eq!(actions(&mut machine), [Action::Disconnect { peer: 1, reason }]);
    }
}

/// Something that is on its way to a rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Input {
    Connect,
    Hello(DialId),
    Handshake(Attempt, Result<DialId, Ending>),
    Timeout(Attempt),
}

/// Ranks 0 and 1, and a network that delivers in any order.
#[derive(Clone)]
struct Pair {
    machines: [Machine; 2],
    in_flight: Vec<(usize, Input)>,
    opened: [Option<DialId>; 2],
    resets_left: usize,
}

impl Pair {
    /// With `is_reset`, a handshake that the input begins or continues is reset before either end opens.
    fn deliver(&mut self, index: usize, is_reset: bool) {
        let (rank, input) = self.in_flight.remove(index);
        let (machine, peer) = (&mut self.machines[rank], 1 - rank);
        self.resets_left -= usize::from(is_reset);
        match input {
            Input::Connect => machine.connect(peer),
            Input::Hello(dial) => machine.handle_hello(peer, dial),
            Input::Handshake(attempt, outcome) => machine.handle_handshake(peer, attempt, outcome),
            Input::Timeout(attempt) => machine.handle_timeout(peer, attempt),
        }
        let unless_reset = |outcome| if is_reset { Err(Ending::HungUp) } else { outcome };
        for action in actions(machine) {
            match action {
                Action::Dial { attempt, .. } if is_reset => {
                    self.in_flight.push((rank, Input::Handshake(attempt, Err(Ending::HungUp))));
                }
                Action::Dial { attempt, .. } => self.in_flight.push((peer, Input::Hello((rank, attempt)))),
                Action::Accept { attempt, incoming, .. } => self.in_flight.extend([
                    (rank, Input::Handshake(attempt, unless_reset(Ok(incoming)))),
                    (peer, Input::Handshake(incoming.1, unless_reset(Ok(incoming)))),
                ]),
                Action::Reject { rejection, incoming, .. } => {
                    let outcome = unless_reset(Err(Ending::Rejected(rejection)));
                    self.in_flight.push((peer, Input::Handshake(incoming.1, outcome)));
                }
                Action::SetTimer { attempt, .. } => self.in_flight.push((rank, Input::Timeout(attempt))),
                Action::Open { link, .. } => assert_eq!(self.opened[rank].replace(link), None),
                other => panic!("rank {rank} got {other:?}"),
            }
        }
    }

    fn fingerprint(&self) -> String {
        let mut in_flight: Vec<_> = self.in_flight.iter().map(|input| format!("{input:?}")).collect();
        in_flight.sort_unstable();
        format!("{:?}", (&self.machines, in_flight, self.opened, self.resets_left))
    }

    fn assert_connected_once_all_has_arrived(mut self) {
        for _ in 0..100 {
            if !self.in_flight.is_empty() {
                self.deliver(0, false);
            }
        }
        assert!(self.in_flight.is_empty(), "the ranks redial for ever: {}", self.fingerprint());
        assert!(self.opened[0].is_some() && self.opened[0] == self.opened[1], "{}", self.fingerprint());
    }
}

#[test]
fn two_ranks_open_the_same_connection_in_every_interleaving_of_dials_and_resets() {
    /// A network that starves one message lets a rank redial for ever, so the search stops at this attempt.
    const LAST_ATTEMPT: u16 = 5;
    for (diallers, expected_winners) in [(&[0][..], 1), (&[1], 1), (&[0, 1], 2)] {
        let in_flight = diallers.iter().map(|&rank| (rank, Input::Connect)).collect();
        let start = Pair { machines: [0, 1].map(Machine::new), in_flight, opened: [None; 2], resets_left: 2 };
        let (mut unexplored, mut seen, mut winners) =
            (vec![start], FxHashSet::default(), FxHashSet::default());
        while let Some(pair) = unexplored.pop() {
            let mut connections = pair.machines.iter().flat_map(|machine| machine.peers.values());
            if connections.any(|peer| peer.attempt.0 > LAST_ATTEMPT) || !seen.insert(pair.fingerprint()) {
                continue;
            }
            for index in 0..pair.in_flight.len() {
                for is_reset in [false, true].into_iter().take(1 + pair.resets_left) {
                    let mut next = pair.clone();
                    next.deliver(index, is_reset);
                    unexplored.push(next);
                }
            }
            winners.extend(pair.opened[0].map(|(dialler, _)| dialler));
            pair.assert_connected_once_all_has_arrived();
        }
        assert_eq!(winners.len(), expected_winners);
    }
}
