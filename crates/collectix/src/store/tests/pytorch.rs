//! Both ends against real PyTorch, whose interpreter `COLLECTIX_TEST_PYTHON` names.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};

use tokio::task::spawn_blocking;

use super::{bounded, connect, serve, use_every_verb};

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
    async fn report(&mut self) -> String {
        let stdout = BufReader::new(self.0.stdout.take().unwrap());
        let line = bounded(spawn_blocking(|| stdout.lines().next())).await.unwrap();
        line.transpose().unwrap().unwrap_or_default()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs PyTorch, in COLLECTIX_TEST_PYTHON"]
async fn our_server_answers_every_verb_of_pytorchs_client() {
    let (_server, address) = serve().await;
    let mut client = bounded(connect(address)).await;
    client.set("from rust", b"hello").await.unwrap();
    assert_eq!(Peer::start(&["client", &address.port().to_string()]).report().await, "passed");
    assert_eq!(bounded(client.get("from python")).await.unwrap(), b"hello");
}

#[tokio::test]
#[ignore = "needs PyTorch, in COLLECTIX_TEST_PYTHON"]
async fn pytorchs_server_answers_every_verb_of_our_client() {
    let mut peer = Peer::start(&["server"]);
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, peer.report().await.parse().unwrap()));
    bounded(async {
        assert_eq!(connect(address).await.get("from python").await.unwrap(), b"hello");
        use_every_verb(address).await;
    })
    .await;
}
