//! How control messages become bytes. Nothing else names the serialisation crate.

use std::io;

use bincode::config::standard;
use bincode::error::DecodeError;
use bincode::serde::borrow_decode_from_slice;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The longest message. The directory is the only one that comes near.
pub(crate) const LIMIT: usize = 16 << 20;
/// All other messages are shorter than this.
const SHORT: usize = 64 << 10;

/// Encodes a message, with its length in front.
pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; 4];
    let len = bincode::serde::encode_into_std_write(message, &mut bytes, standard())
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
    match decode_within_limit(body) {
        Ok((message, used)) if used == body.len() => Ok(message),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a malformed message")),
    }
}

/// The decoder allocates whatever length a string claims, up to the limit. So a short message gets a low limit.
/// The limit counts integers at their width in memory, which may be eight times that on the wire.
fn decode_within_limit<T: DeserializeOwned>(body: &[u8]) -> Result<(T, usize), DecodeError> {
    if body.len() <= SHORT {
        borrow_decode_from_slice(body, standard().with_limit::<{ 8 * SHORT }>())
    } else {
        borrow_decode_from_slice(body, standard().with_limit::<{ 8 * LIMIT }>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_message_cannot_claim_a_long_string() {
        let claim = &encode(&(64_u64 << 20))[4..];
        assert!(matches!(decode_within_limit::<String>(claim), Err(DecodeError::LimitExceeded)));
    }

    #[test]
    fn the_densest_messages_are_within_their_limits() {
        for len in [SHORT - 3, SHORT] {
            let message = vec![0_u64; len];
            assert_eq!(decode::<Vec<u64>>(&mut &encode(&message)[..]).unwrap(), message);
        }
    }
}
