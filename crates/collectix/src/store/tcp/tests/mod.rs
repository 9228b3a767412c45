//! Tests of the store on loopback, and their fixtures.

mod client;
mod protocol;
mod pytorch;
mod server;

use std::net::{SocketAddr, TcpListener};

use super::{Server, TcpStore};
use crate::net::{self, LOOPBACK};
use crate::store::conformance::LIMIT;

fn serve(max_clients: usize) -> (Server, SocketAddr) {
    TcpStore::serve(net::listen((LOOPBACK, 0).into()).unwrap(), max_clients, &[]).unwrap()
}

fn connect(address: SocketAddr) -> TcpStore {
    TcpStore::connect(address, LIMIT).unwrap()
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}
