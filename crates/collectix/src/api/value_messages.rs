//! Sends and receives of anything that serde can serialise.

use collectix_core::dtype::NoMemory;
use collectix_core::engine::Request;
use collectix_core::signature::{Method, Signature};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use super::any_length::{self, Received};
use super::gathering::EncodeError;
use super::memory::{NOTHING, Pair};
use super::receipt::Receipt;
use super::values::{INLINE_DECODE_BYTES, decode, encode};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::worker::{LARGE_BYTES, dispose};
use crate::{DType, Work};

/// The longest value that [`Group::recv_value`] takes, as for the collectives on values.
const MAX_VALUE_BYTES: usize = u32::MAX as usize;

/// # Values, point to point
///
/// A value travels as a message of `u8` that holds its CBOR, and matches by tag as any other message does.
///
/// ```
/// let groups = collectix::local(2)?;
/// let sent = groups[0].send_value(&("prompt", vec![464, 3139]), 1, 7);
/// let (name, tokens): (String, Vec<u32>) = groups[1].recv_value(0, 7).wait()?;
/// assert_eq!((&*name, &*tokens), ("prompt", &[464, 3139][..]));
/// # sent.wait()?;
/// # Ok::<(), collectix::Error>(())
/// ```
impl Group {
    /// Sends a value to a rank's [`recv_value`](Self::recv_value) or [`value_inbox`](Self::value_inbox).
    ///
    /// Serde runs on the caller's thread. To keep a large value off an executor, encode it as CBOR on another thread, and
    /// [`send`](Self::send) the bytes.
    #[doc = cancel_safety!(send)]
    #[track_caller]
    pub fn send_value<V: Serialize + ?Sized>(&self, value: &V, to: usize, tag: u32) -> Work<()> {
        let bytes = match encode("send_value", Some(&value)) {
            Ok(bytes) => bytes,
            Err(error) => {
                let error = match error {
                    EncodeError::Value(error) => error,
                    EncodeError::NoMemory(NoMemory(bytes)) => Error::new(
                        ErrorKind::System,
                        format!("send_value: there is no memory for {bytes} bytes"),
                    ),
                };
                return Work::ready(
                    self.admit_transfers(Err(error), || vec![self.envelope(true, Some(to), tag)]),
                );
            }
        };
        let signature =
            Signature { digest: Signature::VALUE, ..Signature::new(Method::Send, DType::U8, bytes.len()) };
        self.start(self.address(signature, Some(to), tag), Pair(bytes, NOTHING), |Pair(bytes, _), result| {
            if bytes.len() >= LARGE_BYTES {
                dispose(bytes);
            }
            result.map(drop)
        })
    }

    /// Receives a value of up to 4 GiB from a rank. A large one is deserialised on a background thread.
    ///
    /// A message that is not a `V` is an [`InvalidData`](ErrorKind::InvalidData) error that names its sender, and the group
    /// is unharmed.
    #[doc = cancel_safety!(recv)]
    #[track_caller]
    pub fn recv_value<V: DeserializeOwned + Send + 'static>(&self, from: usize, tag: u32) -> Work<V> {
        let signature = any_length::signature(DType::U8, MAX_VALUE_BYTES, Signature::VALUE);
        let finish =
            |received: Option<Received<V>>| received.expect("only an inbox passes over a placeholder").0;
        self.recv_decoded("recv_value", self.address(signature, Some(from), tag), finish)
    }

    /// Receives and decodes a value for the method `name`. `finish` makes the result.
    #[track_caller]
    pub(super) fn recv_decoded<V: DeserializeOwned + 'static, R: Send + 'static>(
        &self,
        name: &'static str,
        request: Result<Request>,
        finish: fn(Option<Received<V>>) -> R,
    ) -> Work<R> {
        let (receipt, roster) = (Receipt::default(), self.member.roster.clone());
        let decode = move |(bytes, sender): Received<Vec<u8>>| {
            Ok((decode(name, roster.peer(sender), &bytes)?, sender))
        };
        let decoded = self.recv_any_length(request, Some(receipt.clone())).finishing_with(
            &self.member.rank,
            |received| received.as_ref().is_some_and(|(bytes, _)| bytes.len() > INLINE_DECODE_BYTES),
            move |received| received.map(decode).transpose().map(finish),
        );
        receipt.guard(self, decoded)
    }
}
