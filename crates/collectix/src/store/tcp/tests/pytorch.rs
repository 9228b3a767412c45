//! Both ends against real PyTorch, whose interpreter `COLLECTIX_TEST_PYTHON` names.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use super::{connect, serve};
use crate::store::Store;
use crate::store::conformance::conforms;

/// A run of `pytorch_peer.py`, killed when dropped.
struct Peer(Child);

impl Peer {
    fn start(arguments: &[&str]) -> Self {
        let python = std::env::var_os("COLLECTIX_TEST_PYTHON").expect("COLLECTIX_TEST_PYTHON is not set");
        let mut command = Command::new(python);
        command.args(["-c", include_str!("pytorch_peer.py")]).args(arguments);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// The one line that the peer prints, or nothing if it failed.
    fn report(&mut self) -> String {
        let line = BufReader::new(self.0.stdout.take().unwrap()).lines().next();
        line.transpose().unwrap().unwrap_or_default()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs PyTorch, in COLLECTIX_TEST_PYTHON"]
fn our_server_answers_every_verb_of_pytorchs_client() {
    let (_server, address) = serve(8);
    let client = connect(address);
    client.set("from rust", b"hello").unwrap();
    assert_eq!(Peer::start(&["client", &address.port().to_string()]).report(), "passed");
    assert_eq!(client.get("from python").unwrap().unwrap(), b"hello");
}

#[test]
#[ignore = "needs PyTorch, in COLLECTIX_TEST_PYTHON"]
fn our_client_of_pytorchs_server_conforms() {
    let mut peer = Peer::start(&["server"]);
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, peer.report().parse().unwrap()));
    assert_eq!(connect(address).get("from python").unwrap().unwrap(), b"hello");
    conforms(&|| Arc::new(connect(address)));
}
