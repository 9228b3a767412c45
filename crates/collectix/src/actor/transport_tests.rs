//! Floods a transport on loopback whose scheduler never takes a turn.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use actix::{Actor, Addr, System};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Vacancy;
use super::scheduler::Scheduler;
use super::transport::{Setup, Transport};

const KEY: u64 = 7;

async fn start(scheduler: &Vacancy<Scheduler>) -> (Addr<Transport>, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    let setup = Setup {
        me: 0,
        size: 2,
        key: KEY,
        listener,
        master: address.ip(),
        must_share: false,
        timeout: Duration::from_secs(600),
        scheduler: scheduler.address.clone(),
        on_directory: oneshot::channel().0,
    };
    (Transport::new(setup).start(), address)
}

#[test]
fn the_oldest_of_many_silent_connections_is_dropped() {
    System::new().block_on(async {
        let scheduler = Vacancy::new();
        let (_transport, address) = start(&scheduler).await;
        let mut silent = Vec::new();
        for _ in 0..70 {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(timeout(Duration::from_secs(10), silent[0].read_u8()).await.unwrap().is_err());
    });
}
