//! Floods a transport on loopback whose scheduler never takes a turn.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use actix::{Actor, Addr, System};
use collectix_core::control::ControlMessage;
use collectix_core::frame::GroupId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::scheduler::Scheduler;
use super::transport::{Setup, Transport};
use crate::codec;
use crate::net::Lobby;
use crate::runtime::threads::PendingActor;
use crate::secret::Secret;
use crate::transport::control::Control;
use crate::transport::greeting::Pass;
use crate::transport::handshake::{Greeting, Purpose, Reply};

const KEY: u64 = 7;

async fn start(scheduler: &PendingActor<Scheduler>) -> (Addr<Transport>, SocketAddr) {
    let listener = crate::net::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    let setup = Setup {
        me: 0,
        size: 2,
        key: KEY,
        listener,
        must_share: false,
        secret: Secret::default(),
        tls: None,
        scheduler: scheduler.address.clone(),
        on_directory: oneshot::channel().0,
    };
    (Transport::new(setup).start(), address)
}

#[test]
fn the_oldest_of_many_silent_connections_is_dropped() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        let mut silent = Vec::new();
        for _ in 0..=Lobby::CAPACITY {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(timeout(Duration::from_secs(9), silent[0].read_u8()).await.unwrap().is_err());
    });
}

#[test]
fn a_line_is_not_read_far_ahead_of_the_scheduler() {
    System::new().block_on(async {
        let scheduler = PendingActor::new();
        let (_transport, address) = start(&scheduler).await;
        let greet = async |purpose| {
            let answered = Pass::new(&Secret::default(), KEY, None).call(&[address]).await.unwrap();
            answered.greet(&Greeting { from: 1, purpose }).await.unwrap()
        };
        let mut line = greet(Purpose::ControlChannel(None)).await;
        codec::read::<Reply>(&mut line, 4096).await.unwrap();
        let mut frames = greet(Purpose::Frames).await;
        codec::read::<Reply>(&mut frames, 4096).await.unwrap();

        let probe =
            codec::encode(&Control::ControlMessage(ControlMessage::Probe { group: GroupId::WORLD, seq: 1 }));
        let (flood, mut answered) = (probe.repeat(30_000), 0);
        let (mut reader, mut writer) = line.socket.into_split();
        let _flooding = actix::spawn(async move {
            let _ = writer.write_all(&flood).await;
            std::future::pending::<()>().await
        });
        // Two stretches are answered, however long that takes, and then no more.
        let patience = |answered| Duration::from_millis(if answered < 14_000 { 60_000 } else { 300 });
        while timeout(patience(answered), codec::read::<Control>(&mut reader, 64))
            .await
            .is_ok_and(|read| read.is_ok())
        {
            answered += 1;
        }
        assert!((14_000..15_000).contains(&answered), "{answered}");
    });
}
