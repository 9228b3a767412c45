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
    let [Action::Dial { peer: 1, attempt, .. }] = actions(&mut machine)[..] else { panic!("it dials once") };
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

/// Breaks the open connection, and returns the attempt of the dial that is to resume it.
fn break_with(machine: &mut Machine, ending: Ending) -> Attempt {
    machine.handle_ending(1, ending);
    let [Action::Dial { peer: 1, attempt, intent: Intent::Resume }] = actions(machine)[..] else {
        panic!("it dials")
    };
    attempt
}

/// Fails a dial, and returns the next one's attempt and how long it was put off.
fn fail_and_redial(machine: &mut Machine, attempt: Attempt, ending: Ending) -> (Attempt, Duration) {
    machine.handle_handshake(1, attempt, Err(ending));
    let [Action::SetTimer { delay, .. }, ..] = actions(machine)[..] else { panic!("it backs off") };
    machine.handle_timeout(1, attempt);
    let [Action::Dial { attempt, .. }] = actions(machine)[..] else { panic!("it dials again") };
    (attempt, delay)
}

#[test]
fn an_open_connection_ends_once_and_says_why() {
    for (ending, reason) in [
        (Ending::Goodbye, DisconnectReason::Left),
        (Ending::Corrupt("junk".into()), DisconnectReason::Corrupt("junk".into())),
    ] {
        let mut machine = open();
        machine.handle_ending(1, ending);
        machine.handle_ending(1, Ending::HungUp);
        machine.handle_message(1, PROBE);
        machine.connect(1);
        machine.handle_hello(1, Intent::Resume, INCOMING);
        let rejection = Action::Reject { peer: 1, rejection: Rejection::Closed, incoming: INCOMING };
        assert_eq!(actions(&mut machine), [Action::Disconnect { peer: 1, reason }, rejection]);
    }
}

#[test]
fn a_broken_connection_is_resumed_and_the_engine_hears_nothing_of_it() {
    for ending in [
        Ending::Finished,
        Ending::HungUp,
        Ending::Silent,
        Ending::Damaged,
        Ending::Failed("timed out".into()),
    ] {
        let mut machine = open();
        let attempt = break_with(&mut machine, ending);
        let (attempt, _) = fail_and_redial(&mut machine, attempt, Ending::Failed("no route".into()));
        machine.handle_handshake(1, attempt, Ok(INCOMING));
        assert_eq!(actions(&mut machine), [Action::Resume { peer: 1, link: INCOMING }]);
    }
}

#[test]
fn only_a_refused_dial_makes_a_peer_dead() {
    for (ending, first_dial) in [
        (Ending::Finished, Ending::HungUp),
        (Ending::Finished, Ending::Silent),
        (Ending::HungUp, Ending::HungUp),
    ] {
        let mut machine = open();
        let attempt = break_with(&mut machine, ending);
        let (attempt, _) = fail_and_redial(&mut machine, attempt, first_dial);
        machine.handle_handshake(1, attempt, Err(Ending::Refused));
        assert_eq!(actions(&mut machine), [Action::Disconnect { peer: 1, reason: DisconnectReason::Died }]);
    }
}

#[test]
fn a_dial_that_may_yet_succeed_is_repeated_without_end() {
    let ((mut machine, mut attempt), mut delay) = (dialling(), Duration::ZERO);
    for _ in 0..1000 {
        (attempt, delay) = fail_and_redial(&mut machine, attempt, Ending::Failed("no route".into()));
    }
    assert_eq!(delay, LONGEST_BACKOFF);
}

#[test]
fn a_dial_that_cannot_succeed_is_not_repeated() {
    for (ending, reason) in [
        (Ending::Refused, DisconnectReason::Vanished),
        (Ending::Declined("no link".into()), DisconnectReason::Unreachable("no link".into())),
        (Ending::Rejected(Rejection::Left), DisconnectReason::Left),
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
    Hello(DialId, Intent),
    Handshake(Attempt, Result<DialId, Ending>),
    Timeout(Attempt),
    /// The other end of this connection has gone.
    Break(DialId),
}

/// Ranks 0 and 1, and a network that delivers in any order.
#[derive(Clone)]
struct Pair {
    machines: [Machine; 2],
    in_flight: Vec<(usize, Input)>,
    /// Each rank's link, named by the rank that offered it, and its current connection.
    links: [Option<usize>; 2],
    connections: [Option<DialId>; 2],
    resets_left: usize,
}

impl Pair {
    /// With `is_reset`, the hello or the reply that the input causes is lost to a reset.
    fn deliver(&mut self, index: usize, is_reset: bool) {
        let (rank, input) = self.in_flight.remove(index);
        let (machine, peer) = (&mut self.machines[rank], 1 - rank);
        self.resets_left -= usize::from(is_reset);
        match input {
            Input::Connect => machine.connect(peer),
            Input::Hello(dial, intent) => machine.handle_hello(peer, intent, dial),
            Input::Handshake(attempt, outcome) => {
                // A dialler closes a connection that it has given up on or lost.
                let dial = (rank, attempt);
                machine.handle_handshake(peer, attempt, outcome);
                if machine.actions.iter().all(|action| matches!(action, Action::SetTimer { .. })) {
                    self.in_flight
                        .extend((self.connections[peer] == Some(dial)).then_some((peer, Input::Break(dial))));
                }
            }
            Input::Timeout(attempt) => machine.handle_timeout(peer, attempt),
            Input::Break(dial) if self.connections[rank] == Some(dial) => {
                machine.handle_ending(peer, Ending::HungUp)
            }
            Input::Break(_) => {}
        }
        let unless_reset = |outcome| if is_reset { Err(Ending::HungUp) } else { outcome };
        while let Some(action) = machine.poll_action() {
            let connection = match action {
                Action::Dial { attempt, .. } if is_reset => {
                    self.in_flight.push((rank, Input::Handshake(attempt, Err(Ending::HungUp))));
                    continue;
                }
                Action::Dial { attempt, intent, .. } => {
                    self.in_flight.push((peer, Input::Hello((rank, attempt), intent)));
                    continue;
                }
                Action::Accept { attempt, incoming, .. } => {
                    machine.handle_handshake(peer, attempt, Ok(incoming));
                    self.in_flight.push((peer, Input::Handshake(incoming.1, unless_reset(Ok(incoming)))));
                    continue;
                }
                Action::Reject { rejection, incoming, .. } => {
                    let outcome = unless_reset(Err(Ending::Rejected(rejection)));
                    self.in_flight.push((peer, Input::Handshake(incoming.1, outcome)));
                    continue;
                }
                Action::SetTimer { attempt, .. } => {
                    self.in_flight.push((rank, Input::Timeout(attempt)));
                    continue;
                }
                Action::Open { link, .. } => {
                    assert_eq!(self.links[rank].replace(link.0), None);
                    link
                }
                Action::Resume { link, .. } => link,
                other => panic!("rank {rank} got {other:?}"),
            };
            self.in_flight
                .extend(self.connections[rank].replace(connection).map(|old| (peer, Input::Break(old))));
        }
    }

    fn fingerprint(&self) -> String {
        let mut in_flight: Vec<_> = self.in_flight.iter().map(|input| format!("{input:?}")).collect();
        in_flight.sort_unstable();
        format!("{:?}", (&self.machines, in_flight, self.links, self.connections, self.resets_left))
    }

    fn assert_connected_once_all_has_arrived(mut self) {
        for step in 0..200 {
            // Timers are slow beside messages.
            let is_timer = |index: &usize| matches!(self.in_flight[*index].1, Input::Timeout(_));
            let Some(index) = (0..self.in_flight.len()).min_by_key(is_timer) else { break };
            assert!(step < 199, "the ranks redial for ever: {}", self.fingerprint());
            self.deliver(index, false);
        }
        assert!(self.links[0].is_some() && self.links[0] == self.links[1], "{}", self.fingerprint());
        assert_eq!(self.connections[0], self.connections[1], "{}", self.fingerprint());
    }
}

#[test]
fn two_ranks_open_the_same_link_and_connection_in_every_interleaving_of_dials_and_resets() {
    /// A network that starves one message lets a rank redial for ever, so the search stops at this attempt.
    const LAST_ATTEMPT: u16 = 5;
    for (diallers, expected_winners) in [(&[0][..], 1), (&[1], 1), (&[0, 1], 2)] {
        let in_flight = diallers.iter().map(|&rank| (rank, Input::Connect)).collect();
        let (links, connections) = Default::default();
        let start =
            Pair { machines: [0, 1].map(Machine::new), in_flight, links, connections, resets_left: 2 };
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
            winners.extend(pair.links[0]);
            pair.assert_connected_once_all_has_arrived();
        }
        assert_eq!(winners.len(), expected_winners);
    }
}
