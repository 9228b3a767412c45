//! The part in the meeting of every rank but 0: three letters, however many ranks there are.

use std::time::Duration;

use super::attendee::{Attendee, PARTING, Setback};
use super::post::{Answer, Foreign, Post, Word};
use super::roll::Refusal;
use crate::secret;

pub(super) fn attend(attendee: &mut Attendee) -> Result<(), Setback> {
    let (mut post, mut answer) = knock(attendee)?;
    let (mut card, timeout) = (None, attendee.timeout);
    loop {
        let word = match answer {
            // Also when a new rank 0 has taken over.
            Answer::Invited => &Word::Claim(attendee.claim()),
            Answer::Listen(layout) => card.get_or_insert_with(|| attendee.listen(layout)),
            Answer::Formed => return Ok(()),
            Answer::Refused(refusal) => return Err(refusal.into()),
        };
        answer = match ask(&mut post, word, attendee.deadline.left())? {
            Some(answer) => answer,
            None => match ask(&mut post, &Word::GaveUp(timeout), PARTING)? {
                Some(refused @ Answer::Refused(_)) => refused,
                _ => {
                    let why = format!("rank 0 arrived, but did not form the group within {timeout:?}");
                    return Err(Refusal::new(why, &[0]).into());
                }
            },
        };
    }
}

fn knock(attendee: &mut Attendee) -> Result<(Post, Answer), Setback> {
    let mut pauses = attendee.deadline.pauses();
    loop {
        let mut post = attendee.enter()?;
        match ask(&mut post, &Word::Knock, attendee.deadline.left()) {
            Ok(Some(answer)) => return Ok((post, answer)),
            Ok(None) => {
                let (venue, timeout) = (&attendee.venue, attendee.timeout);
                return Err(Refusal::new(
                    format!("rank 0 did not arrive at {venue} within {timeout:?}"),
                    &[0],
                )
                .into());
            }
            // That may have been the store of an earlier meeting, about to close.
            Err(Setback::Store(error)) if attendee.venue.served_at().is_some() => {
                std::thread::sleep(pauses.next().ok_or(error)?);
            }
            Err(setback) => return Err(setback),
        }
    }
}

fn ask(post: &mut Post, word: &Word, patience: Duration) -> Result<Option<Answer>, Setback> {
    let ticket = secret::nonce()?;
    post.send(ticket, word)?;
    let Some(letter) = post.collect(ticket, patience)? else { return Ok(None) };
    post.meeting = letter.heading.meeting;
    post.read_answer(&letter).map(Some).map_err(|foreign| {
        // Rank 0 cannot read this either, and so learns the same.
        let _ = post.send(ticket, &Word::Knock);
        let what = match foreign {
            Foreign::Token => "has another COLLECTIX_TOKEN",
            Foreign::Version => "runs another version of collectix",
        };
        Refusal::new(format!("rank {} {what} than rank 0", post.rank), &[post.rank]).into()
    })
}
