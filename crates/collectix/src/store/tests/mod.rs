//! Tests of the store on loopback, and their fixtures.

mod client;
mod protocol;
mod pytorch;
mod server;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

use super::{Client, Server};

/// Reached only by a test that has failed.
const LIMIT: Duration = Duration::from_secs(60);

async fn bounded<T>(test: impl Future<Output = T>) -> T {
    tokio::time::timeout(LIMIT, test).await.expect("the test hung")
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn serve() -> (Server, SocketAddr) {
    let (listener, address) = listen().await;
    (Server::serve(listener), address)
}

async fn connect(address: SocketAddr) -> Client {
    Client::handshake(TcpStream::connect(address).await.unwrap()).await.unwrap()
}

async fn socket_pair() -> (TcpStream, TcpStream) {
    let (listener, address) = listen().await;
    let near = TcpStream::connect(address).await.unwrap();
    (near, listener.accept().await.unwrap().0)
}

/// Every verb of the client, with the answers that any server must give.
async fn use_every_verb(address: SocketAddr) {
    let (mut one, mut other) = (connect(address).await, connect(address).await);

    assert!(!one.check("empty").await.unwrap());
    one.set("empty", b"").await.unwrap();
    assert!(one.check("empty").await.unwrap());
    assert_eq!(other.get("empty").await.unwrap(), b"");

    assert_eq!(one.add("count", 5).await.unwrap(), 5);
    assert_eq!(other.add("count", -7).await.unwrap(), -2);
    assert_eq!(one.get("count").await.unwrap(), b"-2");

    let large: Vec<u8> = (0..=250).cycle().take(super::protocol::MAX_VALUE_BYTES).collect();
    one.append("log", &large).await.unwrap();
    one.append("log", b"end").await.unwrap();
    assert!(one.get("log").await.unwrap() == [&large[..], b"end"].concat());

    let keys = ["count".to_owned(), "late".to_owned()];
    assert!(one.wait(&[], LIMIT).await.unwrap());
    assert!(one.wait(&keys[..1], Duration::ZERO).await.unwrap());
    assert!(!one.wait(&keys, Duration::from_millis(5)).await.unwrap());

    let mut third = connect(address).await;
    let (arrived, value, ()) = tokio::join!(one.wait(&keys, Duration::MAX), third.get("late"), async {
        // A round trip, so that the others are waiting by now.
        assert!(!other.check("late").await.unwrap());
        other.set("late", b"at last").await.unwrap();
    });
    assert!(arrived.unwrap());
    assert_eq!(value.unwrap(), b"at last");
    assert_eq!(one.add("count", 2).await.unwrap(), 0);
}
