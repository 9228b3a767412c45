//! Gives any bytes to the store's parser, to its server and to its client.

use std::io::Write;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::connection::{Connection, NONCE, Ping};
use super::protocol::{Error, Query};
use super::session::Session;
use crate::fuzz::{RUNTIME, socket_pair};

/// What parses must encode to the same bytes, and each end must finish once the other has.
pub fn store(input: &[u8]) {
    let bytes = [&queries(input)[..], input].concat();
    let mut rest = &bytes[..];
    while let Ok((query, len)) = Query::decode(rest) {
        assert_eq!(query.encode().as_deref(), Ok(&rest[..len]));
        assert_eq!(Query::decode(&rest[..len - 1]), Err(Error::Incomplete));
        rest = &rest[len..];
    }
    RUNTIME.with(|runtime| runtime.block_on(converse(&bytes, input)));
}

async fn converse(queries: &[u8], replies: &[u8]) {
    let (near, far) = socket_pair();
    near.set_nonblocking(true).unwrap();
    let (mut reader, mut writer) = tokio::net::TcpStream::from_std(near).unwrap().into_split();
    let say = async {
        writer.write_all(queries).await?;
        writer.shutdown().await
    };
    let (serve, mut sink) = (Session::new(0, Arc::default()).run(far), tokio::io::sink());
    let _ = tokio::join!(say, serve, tokio::io::copy(&mut reader, &mut sink));

    let (mut near, far) = socket_pair();
    near.write_all(&[&NONCE.to_le_bytes(), &replies[..replies.len().min(4096)]].concat()).unwrap();
    near.shutdown(Shutdown::Write).unwrap();
    let far = far.into_std().unwrap();
    far.set_nonblocking(false).unwrap();
    let mut client = Connection::greet(far, Ping::Verb, Duration::MAX).unwrap();
    let _ =
        (client.arrival(Duration::MAX, Duration::MAX), client.value(), client.presence(), client.number());
}

/// Good queries on a few keys, so that they meet in the table.
fn queries(input: &[u8]) -> Vec<u8> {
    let query = |bytes: &[u8; 4]| {
        let (key, other, value) =
            (&[bytes[1] % 4][..], &[bytes[2] % 4][..], &bytes[2..2 + usize::from(bytes[1] % 3)]);
        let query = match bytes[0] % 16 {
            0 => Query::Set { key, value },
            1 => Query::CompareSet { key, expected: value, desired: other },
            2 => Query::Get { key },
            3 => Query::Add { key: &[9], delta: i64::from(bytes[3].cast_signed()) << (bytes[2] % 57) },
            4 => Query::Check { keys: vec![key, other] },
            5 => Query::Wait { keys: vec![key, other] },
            6 => Query::Delete { key },
            7 => Query::Append { key, value },
            8 => Query::MultiGet { keys: vec![key, other] },
            9 => Query::MultiSet { entries: vec![(key, value), (other, value)] },
            10 => Query::QueuePush { key, value },
            11 => Query::QueuePop { key },
            12 => Query::QueueLen { key },
            13 => Query::ListKeys,
            14 => Query::Barrier { key: &[8], size: bytes[3].cast_signed().into() },
            _ => Query::CancelWait,
        };
        query.encode().unwrap()
    };
    input.as_chunks().0.iter().take(64).flat_map(query).collect()
}
