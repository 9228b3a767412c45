//! The part in start-up of every rank but 0. It sends three messages, however many ranks there are.

use std::io;
use std::time::Duration;

use collectix_core::fault::name_ranks;

use super::long_join::LongJoin;
use super::messages::{ClientMessage, Envelope, RootMessage, StoreChannel, Unreadable};
use super::participant::{LINGER, Participant, RendezvousError};
use super::registry::JoinError;
use super::version::Version;
use crate::deadline::Deadline;
use crate::secret::{self, Nonce};

/// While rank 0 is missing, a client looks this often who else is, or eight times within a shorter timeout.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// Each look reads a message of every rank, so a large job looks less often.
const LOOK_INTERVAL_PER_RANK: Duration = Duration::from_millis(20);
/// In a larger job only rank 0 finds out whom a long join waits for, because all would look at the same moment.
const MAX_RANKS_TO_LOOK: usize = 1024;

pub(super) fn run(participant: &mut Participant) -> Result<(), RendezvousError> {
    let (mut channel, mut answer) = find_root(participant)?;
    let (mut info, timeout, long_join) = (None, participant.timeout, participant.long_join.clone());
    loop {
        let message = match answer {
            // This also comes when a new rank 0 has taken over.
            RootMessage::SendClaim => &ClientMessage::Claim(participant.claim()),
            RootMessage::Listen(placement) => info.get_or_insert_with(|| participant.listen(placement)),
            RootMessage::Formed => return Ok(()),
            RootMessage::Failed(error) => return Err(error.into()),
        };
        answer = match ask(&mut channel, message, participant.deadline.left(), &long_join)? {
            Some(answer) => answer,
            None => match ask(&mut channel, &ClientMessage::GaveUp(timeout), LINGER, &long_join)? {
                Some(failed @ RootMessage::Failed(_)) => failed,
                _ => {
                    let why = format!("rank 0 arrived, but did not form the group within {timeout:?}");
                    return Err(JoinError::new(why, &[0]).into());
                }
            },
        };
    }
}

fn find_root(participant: &mut Participant) -> Result<(StoreChannel, RootMessage), RendezvousError> {
    let mut pauses = participant.deadline.pauses();
    loop {
        let (mut channel, mut absent) = (participant.open_channel()?, Vec::new());
        let outcome = greet(participant, &channel, &mut absent);
        let (source, ranks, size) = (&participant.source, name_ranks(&absent), participant.config.size);
        let why = match outcome {
            Ok(Some(reply)) => return read(&mut channel, &reply).map(|answer| (channel, answer)),
            Ok(None) => {
                format!("{ranks} of {size} did not arrive at {source} within {:?}", participant.timeout)
            }
            // That may have been the store of an earlier run, about to close.
            Err(error) if source.master().is_some() => {
                std::thread::sleep(pauses.next().ok_or(error)?);
                continue;
            }
            Err(error) if absent.is_empty() => return Err(error.into()),
            Err(error) => format!("{ranks} of {size} had not arrived when {source} failed: {error}"),
        };
        return Err(JoinError::new(why, &absent).into());
    }
}

/// Waits for the root's first reply, and meanwhile keeps `absent` up to date.
///
/// Rank 0 may be missing only because another rank is: PyTorch's `TCPStore` holds its host until all have connected.
/// That store then times out and closes, so a look at the end could come too late.
fn greet(
    participant: &Participant,
    channel: &StoreChannel,
    absent: &mut Vec<usize>,
) -> io::Result<Option<Envelope>> {
    let (size, timeout, deadline) = (participant.config.size, participant.timeout, participant.deadline);
    let interval = LOOK_INTERVAL.min(timeout / 8).max(LOOK_INTERVAL_PER_RANK * size as u32);
    let request_id = secret::nonce()?;
    channel.send(request_id, &ClientMessage::Hello)?;
    loop {
        if let Some(reply) =
            collect(channel, request_id, interval.min(deadline.left()), &participant.long_join)?
        {
            return Ok(Some(reply));
        }
        *absent = absent_ranks(channel, size)?;
        if deadline.has_passed() {
            return Ok(None);
        }
    }
}

fn ask(
    channel: &mut StoreChannel,
    message: &ClientMessage,
    wait: Duration,
    long_join: &LongJoin,
) -> Result<Option<RootMessage>, RendezvousError> {
    let request_id = secret::nonce()?;
    channel.send(request_id, message)?;
    collect(channel, request_id, wait, long_join)?.map(|reply| read(channel, &reply)).transpose()
}

/// Waits for a reply, and meanwhile looks who is absent if the time for that comes.
fn collect(
    channel: &StoreChannel,
    request_id: Nonce,
    wait: Duration,
    long_join: &LongJoin,
) -> io::Result<Option<Envelope>> {
    let deadline = Deadline::after(wait);
    if let Some(until_look) =
        long_join.until_look().filter(|&time| time < wait && long_join.size <= MAX_RANKS_TO_LOOK)
    {
        if let Some(reply) = channel.collect(request_id, until_look)? {
            return Ok(Some(reply));
        }
        // Rank 0 leaves no message in the store. It has arrived if it has told this rank its run id.
        let mut absent = absent_ranks(channel, long_join.size)?;
        absent.retain(|&rank| rank > 0 || channel.run_id == Nonce::default());
        long_join.note_absent(&absent);
    }
    channel.collect(request_id, deadline.left())
}

fn absent_ranks(channel: &StoreChannel, size: usize) -> io::Result<Vec<usize>> {
    let arrived = channel.senders()?;
    Ok((0..size).filter(|rank| !arrived.contains(rank)).collect())
}

/// If the reply cannot be read, this tells rank 0 too. A store that fails meanwhile does not change the error.
fn read(channel: &mut StoreChannel, reply: &Envelope) -> Result<RootMessage, RendezvousError> {
    channel.run_id = reply.header.run_id;
    let (rank, request_id) = (channel.rank, reply.header.request_id);
    let why = match channel.read_reply(reply) {
        Ok(answer) => return Ok(answer),
        Err(Unreadable::Token) => {
            let _ = channel.send(request_id, &ClientMessage::Hello);
            format!("rank {rank} has another COLLECTIX_TOKEN than rank 0")
        }
        Err(Unreadable::Version(root)) => {
            let why = Version::own().mismatch(rank, &root);
            // This is the one message whose text a rank 0 of the first release passes on to everybody.
            let told = channel.send(request_id, &ClientMessage::CannotListen(why.clone()));
            let _ = told.and_then(|()| channel.collect(request_id, LINGER));
            why
        }
        Err(Unreadable::Malformed) => {
            "rank 0 sent a malformed message: is it built from other sources?".into()
        }
    };
    Err(JoinError::new(why, &[rank]).into())
}
