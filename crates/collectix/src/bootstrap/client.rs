//! The part in start-up of every rank but 0. It sends three messages, however many ranks there are.

use std::time::Duration;

use super::messages::{ClientMessage, RootMessage, StoreChannel, Unreadable};
use super::participant::{LINGER, Participant, RendezvousError};
use super::registry::JoinError;
use crate::secret;

pub(super) fn run(participant: &mut Participant) -> Result<(), RendezvousError> {
    let (mut channel, mut answer) = find_root(participant)?;
    let (mut info, timeout) = (None, participant.timeout);
    loop {
        let message = match answer {
            // This also comes when a new rank 0 has taken over.
            RootMessage::SendClaim => &ClientMessage::Claim(participant.claim()),
            RootMessage::Listen(placement) => info.get_or_insert_with(|| participant.listen(placement)),
            RootMessage::Formed => return Ok(()),
            RootMessage::Failed(error) => return Err(error.into()),
        };
        answer = match ask(&mut channel, message, participant.deadline.left())? {
            Some(answer) => answer,
            None => match ask(&mut channel, &ClientMessage::GaveUp(timeout), LINGER)? {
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
        let mut channel = participant.open_channel()?;
        match ask(&mut channel, &ClientMessage::Hello, participant.deadline.left()) {
            Ok(Some(answer)) => return Ok((channel, answer)),
            Ok(None) => {
                let (source, timeout) = (&participant.source, participant.timeout);
                return Err(JoinError::new(
                    format!("rank 0 did not arrive at {source} within {timeout:?}"),
                    &[0],
                )
                .into());
            }
            // That may have been the store of an earlier run, about to close.
            Err(RendezvousError::Store(error)) if participant.source.served_at().is_some() => {
                std::thread::sleep(pauses.next().ok_or(error)?);
            }
            Err(error) => return Err(error),
        }
    }
}

fn ask(
    channel: &mut StoreChannel,
    message: &ClientMessage,
    wait: Duration,
) -> Result<Option<RootMessage>, RendezvousError> {
    let request_id = secret::nonce()?;
    channel.send(request_id, message)?;
    let Some(envelope) = channel.collect(request_id, wait)? else { return Ok(None) };
    channel.run_id = envelope.header.run_id;
    channel.read_reply(&envelope).map(Some).map_err(|unreadable| {
        // Rank 0 cannot read this message either, and so learns of the mismatch.
        let _ = channel.send(request_id, &ClientMessage::Hello);
        let what = match unreadable {
            Unreadable::Token => "has another COLLECTIX_TOKEN",
            Unreadable::Version => "runs another version of collectix",
        };
        JoinError::new(format!("rank {} {what} than rank 0", channel.rank), &[channel.rank]).into()
    })
}
