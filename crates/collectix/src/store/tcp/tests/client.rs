use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use super::{LIMIT, connect, listen, serve};
use crate::store::tcp::connection::NONCE;
use crate::store::tcp::protocol::{CANCELLED, GREETING, MAX_KEY_BYTES, NOT_ALLOWED, PRESENT, Query};
use crate::store::{Store, TcpStore};

/// Connects to a peer that reads the greeting, plays its `part`, and says no more.
fn against(part: impl FnOnce(&mut TcpStream) -> io::Result<()> + Send + 'static) -> io::Result<TcpStore> {
    let (listener, address) = listen();
    thread::spawn(move || {
        let mut stream = listener.accept()?.0;
        drop(listener);
        stream.read_exact(&mut [0; GREETING.len() + 5])?;
        part(&mut stream)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut Vec::new())
    });
    TcpStore::connect(address, LIMIT)
}

#[test]
fn the_handshake_tells_a_stranger_from_a_refusal_and_a_hang_up() {
    for (answer, kind) in [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), ErrorKind::InvalidData),
        (b"?".to_vec(), ErrorKind::InvalidData),
        (GREETING.to_vec(), ErrorKind::InvalidData),
        (NOT_ALLOWED.to_le_bytes().to_vec(), ErrorKind::PermissionDenied),
        (Vec::new(), ErrorKind::UnexpectedEof),
    ] {
        let outcome = against(move |stream| stream.write_all(&answer));
        assert_eq!(outcome.err().map(|error| error.kind()), Some(kind));
    }
}

/// Relays to a real store, and like PyTorch 2.4 hangs up on a ping.
fn relay_without_ping(mut client: TcpStream, store: SocketAddr) -> io::Result<()> {
    let mut server = TcpStream::connect(store)?;
    let (mut replies, mut to_client) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || io::copy(&mut replies, &mut to_client));
    io::copy(&mut (&client).take(GREETING.len() as u64), &mut server)?;
    let (mut query, mut byte) = (Vec::new(), [0]);
    while client.read(&mut byte)? == 1 {
        query.extend(byte);
        match Query::decode(&query) {
            Ok((Query::Ping { .. }, _)) => break,
            Ok(_) => server.write_all(&std::mem::take(&mut query))?,
            Err(_) => {}
        }
    }
    server.shutdown(Shutdown::Both).and(client.shutdown(Shutdown::Both))
}

#[test]
fn a_store_that_knows_no_ping_can_be_used() {
    let ((_server, store), (listener, address)) = (serve(8), listen());
    thread::spawn(move || {
        for client in listener.incoming().take(2) {
            thread::spawn(move || relay_without_ping(client?, store));
        }
    });
    connect(address).set("k", b"v").unwrap();
    let direct = connect(store);
    assert_eq!((direct.get("k").unwrap().unwrap(), direct.num_keys().unwrap()), (b"v".to_vec(), 1));
}

#[test]
fn a_value_that_is_cut_short_or_oversized_is_an_error() {
    for (length, kind) in [(4, ErrorKind::UnexpectedEof), (u64::MAX, ErrorKind::InvalidData)] {
        let script = [&NONCE.to_le_bytes()[..], &[PRESENT], &length.to_le_bytes(), b"abc"].concat();
        let client = against(move |stream| stream.write_all(&script)).unwrap();
        assert_eq!(client.get("k").unwrap_err().kind(), kind);
    }
}

#[test]
fn an_answer_that_crosses_the_cancellation_counts_and_leaves_the_client_in_step() {
    let client = against(|stream| {
        stream.write_all(&NONCE.to_le_bytes())?;
        let queries = [Query::Wait { keys: vec![b"/k"] }.encode()?, Query::CancelWait.encode()?].concat();
        stream.read_exact(&mut vec![0; queries.len()])?;
        stream.write_all(&[&[PRESENT, CANCELLED][..], &7i64.to_le_bytes()].concat())
    });
    let client = client.unwrap();
    assert!(client.wait(&["k"], Duration::ZERO).unwrap());
    assert_eq!(client.add("count", 7).unwrap(), 7);
}

#[test]
fn a_late_reply_does_not_pass_for_the_next() {
    let client = against(|stream| {
        stream.write_all(&NONCE.to_le_bytes())?;
        let add = Query::Add { key: b"/k", delta: 1 }.encode()?;
        stream.read_exact(&mut vec![0; 2 * add.len()])?;
        stream.write_all(&1i64.to_le_bytes())
    });
    let client = client.unwrap().with_timeout(Duration::from_millis(50));
    assert_eq!(client.add("k", 1).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(client.add("k", 1).is_err());
}

#[test]
fn an_oversized_query_is_refused_unsent() {
    let (_server, address) = serve(1);
    let client = connect(address);
    assert_eq!(client.set(&"k".repeat(MAX_KEY_BYTES), b"").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(client.add("k", 1).unwrap(), 1);
}
