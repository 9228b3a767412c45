//! Describes the engine's state, for a flight record.

use super::Engine;
use crate::algorithm::Algorithm;
use crate::dump::{CallRecord, CallState, Dump, FaultRecord, GroupRecord, PeerRecord};
use crate::fault::{Failure, Fault};
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;
use crate::recorder::Record;

impl<L: Link + ?Sized, O: Operation> Engine<L, O> {
    /// The pending calls, at most so many `recent` ones, the groups and the peers. `unix_ns` is the present time.
    pub fn dump(&mut self, (job, world_size): (&str, usize), unix_ns: u64, recent: usize) -> Dump {
        let now_ns = self.now_ns;
        let unix = |ns: u64| unix_ns.saturating_sub(now_ns - ns);
        let pending = |record: &Record, waiting_for: Vec<usize>| CallRecord {
            group: record.group.to_string(),
            seq: record.seq,
            call: record.signature.to_string(),
            algorithm: Algorithm::from_code(record.signature.algorithm)
                .map(|algorithm| algorithm.to_string()),
            peer: record.peer.map(|peer| peer as usize),
            origin: record.origin.to_string(),
            made_ns: unix(record.made_ns),
            ended_ns: None,
            state: CallState::Pending,
            waiting_for,
        };
        let ended = |record: &Record, ended_ns, failure: Option<&Failure>| CallRecord {
            ended_ns: Some(unix(ended_ns)),
            state: if failure.is_some() { CallState::Failed } else { CallState::Done },
            ..pending(record, failure.map(|failure| failure.awaited.clone()).unwrap_or_default())
        };

        let mut calls: Vec<_> = self
            .recorder
            .entries()
            .skip(self.recorder.entries().len().saturating_sub(recent))
            .filter(|call| call.record.group != GroupId::JOINING || call.failure.is_some())
            .map(|call| ended(&call.record, call.ended_ns, call.failure.as_deref()))
            .collect();
        calls.extend(
            self.finished
                .iter()
                .map(|call| ended(&call.record, now_ns, call.result.as_ref().err().map(Box::as_ref))),
        );
        let mut groups = Vec::new();
        for (&id, group) in &self.groups.open {
            let mut awaited = group.queue.awaited();

            let records =
                group.queue.calls().iter().map(|call| &call.record).chain(self.membership.calls(id));
            calls.extend(records.map(|record| pending(record, std::mem::take(&mut awaited))));
            groups.push(GroupRecord {
                id: id.to_string(),
                name: group.queue.roster.name.to_string(),
                members: group.queue.roster.listed_peers().map(<[usize]>::to_vec),
                calls_made: group.queue.next_seq().wrapping_sub(1).into(),
                fault: group
                    .fault
                    .as_ref()
                    .map(|fault| FaultRecord { message: fault.to_string(), ranks: fault.culprits() }),
            });
        }
        calls.extend(
            self.dispatcher
                .transfers()
                .map(|transfer| pending(&transfer.record, Vec::from_iter(transfer.peer()))),
        );

        let peers = self.mux.peers().map(|(rank, peer)| PeerRecord {
            rank,
            bytes_sent: peer.written,
            bytes_received: peer.received,
            waited_ns: peer.waited_ns,
            departure: peer
                .disconnect
                .as_deref()
                .cloned()
                .map(|how| Fault::Lost { peer: rank, how }.to_string()),
            link: peer.link.as_ref().and_then(|link| link.kind()).map(str::to_owned),
        });
        let mut peers: Vec<_> = peers.collect();
        peers.sort_by_key(|peer| peer.rank);
        groups.sort_by(|a, b| a.id.cmp(&b.id));
        Dump { job: job.to_owned(), rank: self.me, world_size, written_ns: unix_ns, groups, calls, peers }
    }
}
