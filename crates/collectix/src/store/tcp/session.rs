//! The server's side of one connection.
//!
//! The table is locked only while a whole query is applied, so a client that stalls or errs harms
//! only itself.

use std::io;
use std::sync::Arc;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::protocol::{self, ABSENT, CANCELLED, PRESENT, Query, encode_values};
use crate::store::table::{Table, Waiter};

/// The buffer that a connection starts with, and returns to after a large query.
const BUFFER_BYTES: usize = 1024;

pub(super) struct Session {
    id: Waiter,
    table: Arc<Mutex<Table>>,
    wait: Option<oneshot::Receiver<()>>,
}

impl Session {
    pub(super) fn new(id: Waiter, table: Arc<Mutex<Table>>) -> Self {
        Self { id, table, wait: None }
    }

    /// Serves a client that has greeted, until it leaves or breaks the protocol.
    pub(super) async fn run(mut self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut input = Vec::with_capacity(BUFFER_BYTES);
        loop {
            // Reading goes on during a wait, to notice a cancellation or a hang-up.
            tokio::select! {
                biased;
                Some(_) = OptionFuture::from(self.wait.as_mut()) => {
                    self.wait = None;
                    stream.write_u8(PRESENT).await?;
                }
                received = stream.read_buf(&mut input) => {
                    if received? == 0 {
                        return Ok(());
                    }
                    self.answer_all(&mut input, &mut stream).await?;
                }
            }
        }
    }

    /// Leaves in `input` only the start of a query that is still arriving.
    async fn answer_all(&mut self, input: &mut Vec<u8>, stream: &mut TcpStream) -> io::Result<()> {
        let mut consumed = 0;
        loop {
            let (query, length) = match Query::decode(&input[consumed..]) {
                Err(protocol::Error::Incomplete) => break,
                decoded => decoded?,
            };
            consumed += length;
            stream.write_all(&self.answer(query)?).await?;
        }
        input.drain(..consumed);
        if input.is_empty() {
            input.shrink_to(BUFFER_BYTES);
        }
        Ok(())
    }

    /// Applies `query` and returns its reply, which for plain writes is empty.
    fn answer(&mut self, query: Query<'_>) -> io::Result<Vec<u8>> {
        let mut table = self.table.lock();
        if table.is_full() && query.may_grow_the_table() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mut reply = Vec::new();
        // A wait that has ended is answered ahead of any later query, even its own cancellation.
        if self.wait.take_if(|done| done.try_recv().is_ok()).is_some() {
            reply.push(PRESENT);
        }
        match query {
            Query::Ping { nonce } => reply.extend(nonce.to_le_bytes()),
            Query::Set { key, value } => table.set(key, value),
            Query::MultiSet { entries } => entries.iter().for_each(|(key, value)| table.set(key, value)),
            Query::Append { key, value } => table.append(key, value),
            Query::Get { key } => reply.extend(encode_values([table.get(key)])?),
            Query::MultiGet { keys } => reply.extend(encode_values(keys.iter().map(|key| table.get(key)))?),
            Query::CompareSet { key, expected, desired } => {
                reply.extend(encode_values([table.compare_set(key, expected, desired)])?);
            }
            Query::Add { key, delta } => {
                reply.extend(table.add(key, delta).ok_or(io::ErrorKind::InvalidData)?.to_le_bytes());
            }
            Query::Delete { key } => reply.extend(i64::from(table.delete(key)).to_le_bytes()),
            Query::CountKeys => reply.extend((table.len() as i64).to_le_bytes()),
            Query::Check { keys } => {
                reply.push(if table.contains_all(&keys) { PRESENT } else { ABSENT });
            }
            Query::Wait { keys } => self.wait = Some(table.wait(self.id, &keys)),
            Query::Barrier { key, size } => {
                self.wait = Some(table.barrier(self.id, key, size).ok_or(io::ErrorKind::InvalidData)?);
            }
            Query::QueuePush { key, value } => table.push(key, value),
            Query::QueuePop { key } => {
                reply.extend((table.queue_len(key) as i64).to_le_bytes());
                reply.extend(encode_values(table.pop(key).as_deref())?);
            }
            Query::QueueLen { key } => reply.extend((table.queue_len(key) as i64).to_le_bytes()),
            Query::ListKeys => {
                reply.extend((table.len() as i64).to_le_bytes());
                reply.extend(encode_values(table.keys())?);
            }
            Query::CancelWait => {
                table.cancel_wait(self.id);
                self.wait = None;
                reply.push(CANCELLED);
            }
        }
        Ok(reply)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.table.lock().cancel_wait(self.id);
    }
}
