//! How control messages become bytes. Nothing else names the serialisation crate.

use std::io;

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The longest message. The address table is the only one that comes near.
pub(crate) const LIMIT: usize = 16 << 20;

fn config() -> impl Config {
    // The limit counts integers at their width in memory, which may be eight times that on the wire.
    standard().with_limit::<{ 8 * LIMIT }>()
}

/// A message behind its length.
pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; 4];
    let len = bincode::serde::encode_into_std_write(message, &mut bytes, config())
        .expect("messages are plain data");
    bytes[..4].copy_from_slice(&(len as u32).to_le_bytes());
    bytes
}

/// Takes one message off the front of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> io::Result<T> {
    let (len, rest) = bytes.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
    let (body, rest) =
        rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
    *bytes = rest;
    decode_body(body)
}

/// Reads one message of at most `limit` bytes, and nothing beyond it. Memory grows only as bytes arrive.
pub(crate) async fn read<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let len = reader.read_u32_le().await? as usize;
    if len > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
    }
    let mut body = Vec::with_capacity(len.min(4096));
    if reader.take(len as u64).read_to_end(&mut body).await? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    decode_body(&body)
}

fn decode_body<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    // Borrowing checks a string's length against the input before anything is allocated for it.
    match bincode::serde::borrow_decode_from_slice(body, config()) {
        Ok((message, used)) if used == body.len() => Ok(message),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a malformed message")),
    }
}
