use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Client, bounded, connect, serve, socket_pair};
use crate::store::protocol::{CANCELLED, GREETING, MAX_KEY_BYTES, NOT_ALLOWED, PRESENT, Query};

async fn read_ping(stream: &mut TcpStream) -> io::Result<u32> {
    stream.read_exact(&mut [0; GREETING.len() + 1]).await?;
    stream.read_u32_le().await
}

/// Shakes hands with a peer that echoes the ping if it `is_store`, then says `script` and no more.
async fn scripted(is_store: bool, script: Vec<u8>) -> io::Result<Client> {
    let (near, mut far) = socket_pair().await;
    tokio::spawn(async move {
        let nonce = read_ping(&mut far).await?;
        if is_store {
            far.write_u32_le(nonce).await?;
        }
        far.write_all(&script).await?;
        far.shutdown().await?;
        far.read_to_end(&mut Vec::new()).await
    });
    Client::handshake(near).await
}

#[tokio::test]
async fn the_handshake_tells_a_stranger_from_a_refusal_and_a_hang_up() {
    for (answer, kind) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], ErrorKind::InvalidData),
        (b"?", ErrorKind::InvalidData),
        (&GREETING, ErrorKind::InvalidData),
        (&NOT_ALLOWED.to_le_bytes(), ErrorKind::PermissionDenied),
        (b"", ErrorKind::UnexpectedEof),
    ] {
        let outcome = bounded(scripted(false, answer.to_vec())).await;
        assert_eq!(outcome.err().map(|error| error.kind()), Some(kind), "{answer:?}");
    }
}

#[tokio::test]
async fn a_value_that_is_cut_short_or_oversized_is_an_error() {
    for (length, kind) in [(4, ErrorKind::UnexpectedEof), (u64::MAX, ErrorKind::InvalidData)] {
        let script = [&[PRESENT][..], &length.to_le_bytes(), b"abc"].concat();
        let mut client = bounded(scripted(true, script)).await.unwrap();
        assert_eq!(bounded(client.get("k")).await.unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn an_answer_that_crosses_the_cancellation_counts_and_leaves_the_client_in_step() {
    let (near, mut far) = socket_pair().await;
    let store = async {
        let nonce = read_ping(&mut far).await?;
        far.write_u32_le(nonce).await?;
        let queries = [Query::Wait { keys: vec![b"/k"] }.encode()?, Query::CancelWait.encode()?].concat();
        far.read_exact(&mut vec![0; queries.len()]).await?;
        far.write_all(&[&[PRESENT, CANCELLED][..], &7i64.to_le_bytes()].concat()).await
    };
    let client = async {
        let mut client = Client::handshake(near).await?;
        Ok((client.wait(&["k".to_owned()], Duration::ZERO).await?, client.add("count", 7).await?))
    };
    assert_eq!(bounded(try_join(store, client)).await.unwrap(), ((), (true, 7)));
}

#[tokio::test]
async fn a_dropped_call_fails_the_next_instead_of_answering_it() {
    let (_server, address) = serve().await;
    let mut client = bounded(connect(address)).await;
    assert!(client.get("never").now_or_never().is_none());
    assert_eq!(bounded(client.check("k")).await.unwrap_err().kind(), ErrorKind::NotConnected);
}

#[tokio::test]
async fn an_oversized_query_is_refused_unsent() {
    let (_server, address) = serve().await;
    let mut client = bounded(connect(address)).await;
    let error = bounded(client.set(&"k".repeat(MAX_KEY_BYTES), b"")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(bounded(client.add("k", 1)).await.unwrap(), 1);
}
