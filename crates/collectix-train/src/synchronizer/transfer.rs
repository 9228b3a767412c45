//! Sending state between ranks. It is encoded and decoded on the worker.

use std::sync::Arc;

use bytes::Bytes;

use super::Synchronizer;
use crate::large_vec::LargeVec;
use crate::state::{Holder, OptimizerState, Snapshot, format};
use crate::{Error, Result};

impl Synchronizer {
    /// Sends the root's snapshot to all. A rank that does not want it gets an empty one.
    pub(super) async fn broadcast_snapshot(
        &mut self,
        own: Option<Snapshot>,
        root: usize,
        is_wanted: bool,
    ) -> Result<Snapshot> {
        let (group, layout) = (&self.elastic.internal, Arc::clone(&self.layout));
        if let Some(own) = own {
            let encode = move || (format::encode_message(&own, &layout.specs).map(LargeVec::from), own);
            let (message, own) = group.run_on_worker(encode).await?;
            let message = message.map_err(Error::tensor)?;
            group.broadcast([message.len() as u64], root).await?;
            group.broadcast(message, root).await?;
            return Ok(own);
        }
        let [len] = group.patient().broadcast([0_u64], root).await?;
        let message = group.broadcast(LargeVec::zeroed(len as usize, group).await?, root).await?;
        if !is_wanted {
            return Ok(Snapshot::default());
        }
        let decode = move || format::decode_message(&message.into(), &layout.specs);
        group.run_on_worker(decode).await?.map_err(Error::tensor)
    }

    /// Sends each rank what `parcel_for` makes for it, and returns what all have sent to this one.
    pub(super) async fn deliver(
        &mut self,
        parcel_for: impl Fn(usize) -> OptimizerState + Send + 'static,
    ) -> Result<OptimizerState> {
        let (group, layout) = (&self.elastic.internal, Arc::clone(&self.layout));
        let ranks = group.size();
        let encode = move || {
            let (mut messages, mut lengths) = (Vec::new(), Vec::new());
            for optimizer in (0..ranks).map(parcel_for) {
                let start = messages.len();
                if !optimizer.runs.is_empty() || !optimizer.scalars.is_empty() {
                    messages.extend(format::encode_message(
                        &Snapshot { optimizer, ..Snapshot::default() },
                        &layout.specs,
                    )?);
                }
                lengths.push(messages.len() - start);
            }
            Ok::<_, String>((LargeVec::from(messages), lengths))
        };
        let (outgoing, sent) = group.run_on_worker(encode).await?.map_err(Error::tensor)?;

        let received = group.all_to_all(Vec::from_iter(sent.iter().map(|&len| len as u64))).await?;
        let received = Vec::from_iter(received.into_iter().map(|len| len as usize));
        let incoming = LargeVec::zeroed(received.iter().sum(), group).await?;
        let (_, incoming) = group.all_to_all_uneven_into(outgoing, incoming, &sent, &received).await?;

        let layout = Arc::clone(&self.layout);
        let decode = move || {
            let (mut incoming, mut all) = (Bytes::from(incoming), OptimizerState::default());
            for len in received.into_iter().filter(|&len| len > 0) {
                all.merge(format::decode_message(&incoming.split_to(len), &layout.specs)?.optimizer);
            }
            Ok::<_, String>(all)
        };
        group.run_on_worker(decode).await?.map_err(Error::tensor)
    }

    /// The optimiser's state, or this rank's part of it.
    pub(super) async fn read_optimizer(&mut self, holder: &mut impl Holder) -> Result<OptimizerState> {
        let state = holder.read_optimizer(&mut self.context()).await?;
        if self.options.sharded {
            state.check_shardable(&self.shard.pieces, &self.layout.specs)?;
        }
        Ok(state)
    }
}
