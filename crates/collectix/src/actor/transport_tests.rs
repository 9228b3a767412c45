//! Tests a Transport on loopback whose Scheduler never takes a turn.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use actix::{Actor, Addr, System};
use collectix_core::connection::Rejection;
use collectix_core::control::ControlMessage;
use collectix_core::frame::GroupId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::scheduler::Scheduler;
use super::transport::{Transport, TransportConfig};
use crate::codec;
use crate::net::PendingHandshakes;
use crate::runtime::threads::PendingActor;
use crate::transport::auth::JobCredentials;
use crate::transport::control::Packet;
use crate::transport::handshake::{Hello, LinkMessage, Purpose, Reply};
use crate::transport::stream::MaybeTlsStream;

const KEY: u64 = 7;

async fn start(scheduler: &PendingActor<Scheduler>) -> (Addr<Transport>, SocketAddr) {
    let listener = crate::net::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    let config = TransportConfig {
        me: 0,
        size: 2,
        key: KEY,
        credentials: JobCredentials::default(),
        required_link: None,
        scheduler: scheduler.address.clone().recipient(),
    };
    (Transport::new(config, listener, oneshot::channel().0).start(), address)
}

/// Dials the transport as rank 1.
async fn dial(address: SocketAddr, purpose: Purpose) -> (MaybeTlsStream, Reply) {
    let stream = JobCredentials::default().for_acceptor(KEY).dial(&[address]).await.unwrap();
    let mut stream = stream.send_hello(&Hello { from: 1, purpose }).await.unwrap();
    let reply = codec::read(&mut stream, 4096).await.unwrap();
    (stream, reply)
}

fn offering(kinds: &[&str]) -> Purpose {
    Purpose::Control(kinds.iter().map(|&kind| LinkMessage { kind: kind.into(), body: Vec::new() }).collect())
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
fn a_rank_with_no_directory_accepts_again_after_a_handshake_is_hung_up_on() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        drop(dial(address, offering(&["tcp"])).await);
        loop {
            match dial(address, offering(&["tcp"])).await.1 {
                Reply::Accepted(_) => break,
                reply => assert!(matches!(reply, Reply::Rejected(Rejection::Crossed)), "{reply:?}"),
            }
        }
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
        let (control, _) = dial(address, offering(&["tcp"])).await;
        let _data = dial(address, Purpose::Data).await;

        let probe = codec::encode(&Packet::Message(ControlMessage::Probe { group: GroupId::WORLD, seq: 1 }));
        let (flood, mut answered) = (probe.repeat(30_000), 0);
        let (mut reader, mut writer) = control.socket.into_split();
        let _flooding = actix::spawn(async move {
            let _ = writer.write_all(&flood).await;
            std::future::pending::<()>().await
        });
        // Two windows are answered, however long that takes, and then no more.
        let patience = |answered| Duration::from_millis(if answered < 14_000 { 60_000 } else { 300 });
        while timeout(patience(answered), codec::read::<Packet>(&mut reader, 64))
            .await
            .is_ok_and(|read| read.is_ok())
        {
            answered += 1;
        }
        assert!((14_000..15_000).contains(&answered), "{answered}");
    });
}
