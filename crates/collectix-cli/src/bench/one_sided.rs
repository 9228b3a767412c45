//! Accesses to symmetric memory, between the first rank and the last.

use std::borrow::Cow;

use clap::ValueEnum;
use collectix::Compare::AtLeast;
use collectix::{Group, Result, Symmetric};

use super::measure::Timed;
use crate::Outcome;
use crate::workload::{Api, allocate};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Access {
    /// The first rank writes to the last, back to back
    Put,
    /// The first rank reads from the last
    Get,
    /// A round trip of two puts with signals
    Signal,
}

pub struct Accesses {
    access: Access,
    data: Symmetric<u8>,
    flag: Symmetric<u64>,
    own: Vec<u8>,
    trips: u64,
}

fn content(rank: usize) -> impl Iterator<Item = u8> {
    (rank..).map(|index| (index % 251 + 1) as u8)
}

impl Accesses {
    pub fn new(access: Access, group: &Group, bytes: usize) -> Outcome<Self> {
        if group.size() < 2 {
            return Err("an access needs two ranks".into());
        }
        let (data, flag) = (group.symmetric("data", bytes).wait()?, group.symmetric("flag", 1).wait()?);
        let mut own = allocate(group, bytes)?;
        own.iter_mut().zip(content(group.rank())).for_each(|(byte, value)| *byte = value);
        data.blocking().put(&own, group.rank(), 0)?;
        Ok(Self { access, data, flag, own, trips: 0 })
    }

    /// Whether this is the first rank, and the other one, unless it is neither.
    fn role(&self) -> Option<(bool, usize)> {
        let (rank, last) = (self.data.group().rank(), self.data.group().size() - 1);
        (rank == 0 || rank == last).then_some((rank == 0, last - rank))
    }

    #[inline]
    fn call(&mut self, is_first: bool, other: usize) -> Result<()> {
        let (data, flag) = (self.data.blocking(), &self.flag);
        self.trips += 1;
        match (self.access, is_first) {
            (Access::Put, true) => data.put(&self.own, other, 0),
            (Access::Get, true) => data.get(&mut self.own, other, 0),
            (Access::Signal, true) => {
                data.put_signal(&self.own, other, 0, flag.set(0, self.trips))?;
                flag.blocking().wait_until(0, AtLeast(self.trips)).map(drop)
            }
            (Access::Signal, false) => {
                flag.blocking().wait_until(0, AtLeast(self.trips))?;
                data.put_signal(&self.own, other, 0, flag.set(0, self.trips))
            }
            _ => Ok(()),
        }
    }

    async fn call_async(&mut self, is_first: bool, other: usize) -> Result<()> {
        let Self { access, data, flag, own, trips } = self;
        *trips += 1;
        if *access == Access::Signal && !is_first {
            flag.wait_until(0, AtLeast(*trips)).await?;
        }
        let buffer = std::mem::take(own);
        *own = match (*access, is_first) {
            (Access::Put, true) => data.put(buffer, other, 0).await?,
            (Access::Get, true) => data.get(buffer, other, 0).await?,
            (Access::Signal, _) => data.put_signal(buffer, other, 0, flag.set(0, *trips)).await?,
            _ => buffer,
        };
        if *access == Access::Signal && is_first {
            flag.wait_until(0, AtLeast(*trips)).await?;
        }
        Ok(())
    }
}

impl Timed for Accesses {
    fn bytes(&self) -> usize {
        self.own.len()
    }

    fn repeat(&mut self, api: Api, calls: usize) -> Result<()> {
        let Some((is_first, other)) = self.role() else { return Ok(()) };
        match api {
            Api::Blocking => (0..calls).try_for_each(|_| self.call(is_first, other))?,
            Api::Async => futures::executor::block_on(async {
                for _ in 0..calls {
                    self.call_async(is_first, other).await?;
                }
                Result::<()>::Ok(())
            })?,
        }
        self.data.quiet().wait()
    }

    fn check(&mut self, _: Api) -> Outcome {
        let (found, other) = match (self.access, self.role()) {
            (Access::Get, Some((true, other))) => (Cow::Borrowed(&self.own), other),
            (Access::Put, Some((false, other))) | (Access::Signal, Some((_, other))) => {
                (Cow::Owned(self.data.to_vec()?), other)
            }
            _ => return Ok(()),
        };
        if found.iter().copied().eq(content(other).take(found.len())) {
            Ok(())
        } else {
            Err(format!("wrong bytes from rank {other}").into())
        }
    }
}
