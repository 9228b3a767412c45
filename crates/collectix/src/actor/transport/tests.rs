//! Tests a Transport on loopback whose Scheduler never takes a turn.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, System};
use collectix_core::control::ControlMessage;
use collectix_core::frame::GroupId;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Transport, TransportConfig};
use crate::actor::scheduler::Scheduler;
use crate::codec;
use crate::net::PendingHandshakes;
use crate::runtime::threads::PendingActor;
use crate::transport::ControlChannel;
use crate::transport::auth::{Candidates, JobCredentials, Patience};
use crate::transport::control::{Packet, Session};
use crate::transport::handshake::{Hello, LinkMessage, Purpose, Reply};
use crate::transport::resumable::Connection;
use crate::transport::stream::MaybeTlsStream;

const KEY: u64 = 7;

async fn start(scheduler: &PendingActor<Scheduler>) -> (Addr<Transport>, SocketAddr) {
    let listener = crate::net::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    let config = TransportConfig {
        token: None,
        me: 0,
        founders: 2,
        version: String::new(),
        key: KEY,
        machine: 0,
        credentials: JobCredentials::default(),
        links: Default::default(),
        checksums: None,
        timeout: Duration::from_secs(600),
        scheduler: scheduler.address.clone().recipient(),
    };
    (
        Transport::create(|context| {
            Transport::new(config, listener, oneshot::channel().0, context.address())
        }),
        address,
    )
}

/// Dials the transport as rank 1.
async fn dial(address: SocketAddr, purpose: Purpose) -> (MaybeTlsStream, Reply) {
    let candidates = Candidates { addresses: vec![address], is_first_proven: false };
    let stream = JobCredentials::default().for_acceptor(KEY, 0).dial(&candidates, &Patience::default()).await;
    stream.unwrap().send_hello(&Hello { from: 1, key: KEY + 1, purpose }).await.unwrap()
}

fn offering(kinds: &[&str]) -> Purpose {
    let offers = kinds.iter().map(|&kind| LinkMessage { kind: kind.into(), body: Vec::new() }).collect();
    Purpose::Open { offers, is_remote: false }
}

#[test]
fn offers_that_are_unknown_or_malformed_are_passed_over() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        let (_control, reply) = dial(address, offering(&["pigeon", "shm", "tcp"])).await;
        assert!(matches!(&reply, Reply::Accepted(answer) if answer.kind == "tcp"), "{reply:?}");
    });
}

#[test]
fn a_dialler_that_has_lost_the_answer_gets_it_again() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        drop(dial(address, offering(&["tcp"])).await);
        let (_control, reply) = dial(address, offering(&[])).await;
        assert!(matches!(&reply, Reply::Accepted(answer) if answer.kind == "tcp"), "{reply:?}");
    });
}

#[test]
fn the_oldest_of_many_silent_connections_is_dropped() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        let mut silent = Vec::new();
        for _ in 0..=PendingHandshakes::CAPACITY {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(timeout(Duration::from_secs(9), silent[0].read_u8()).await.unwrap().is_err());
    });
}

#[test]
fn a_control_connection_is_not_read_far_ahead_of_the_scheduler() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        let (stream, _) = dial(address, offering(&["tcp"])).await;
        let session = Session::new(None);
        session.control.attach(Connection::new(stream, 0));
        (0..30_000).for_each(|_| session.send(ControlMessage::Probe { group: GroupId::WORLD, seq: 1 }));

        let (mut bytes, mut answered) = (Vec::new(), 0);
        let count_answers = async {
            // Two windows are answered, however long that takes, and then no more.
            let patience = |answered| Duration::from_millis(if answered < 14_000 { 60_000 } else { 300 });
            while timeout(patience(answered), session.control.ready(false)).await.is_ok() {
                let mut piece = vec![0; 1 << 20];
                let len = session.control.lock().read(&mut piece, 1 << 20);
                bytes.extend_from_slice(&piece[..len]);
                let mut rest = &bytes[..];
                let packets = std::iter::from_fn(|| codec::decode::<Packet>(&mut rest).ok());
                answered += packets.filter(|packet| matches!(packet, Packet::Message(_))).count();
                bytes = rest.to_vec();
            }
        };
        tokio::select! {
            never = session.control.keep_flushing() => never,
            () = count_answers => assert!((14_000..15_000).contains(&answered), "{answered}"),
        }
    });
}
