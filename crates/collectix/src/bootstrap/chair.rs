//! Rank 0's part in the meeting. It alone decides, so every rank gives the same reason for a failure.

use std::collections::VecDeque;
use std::io;

use super::attendee::{Attendee, PARTING, Setback};
use super::post::{Answer, Foreign, Heading, Post, Word};
use super::roll::{Refusal, Roll};
use crate::deadline::Deadline;
use crate::secret::{self, Nonce};

pub(super) fn preside(attendee: &mut Attendee) -> Result<(), Setback> {
    let post = Post { meeting: secret::nonce()?, ..attendee.enter()? };
    post.take_chair()?;
    let (log, unread, waiting) = Default::default();
    let mut chair = Chair { roll: Roll::new(attendee.claim()), attendee, post, log, unread, waiting };
    let outcome = chair.form();
    if let Err(Setback::Refused(refusal)) = &outcome {
        // The refusal is the better reason, whatever becomes of the store.
        let _ = chair.see_off(refusal);
    }
    chair.post.clear(&chair.log);
    outcome.and_then(|()| Ok(chair.answer_all(&Answer::Formed)?))
}

struct Chair<'a> {
    attendee: &'a mut Attendee,
    post: Post,
    roll: Roll,
    log: Vec<u8>,
    unread: VecDeque<(Heading, Result<Word, Foreign>)>,
    /// The tickets of letters that have been read and not answered.
    waiting: Vec<Nonce>,
}

impl Chair<'_> {
    fn form(&mut self) -> Result<(), Setback> {
        self.hear(0, Word::Claim(self.attendee.claim()))?;
        let (mut has_spread, deadline) = (false, self.attendee.deadline);
        let mut pauses = Deadline::never().pauses();
        loop {
            if self.fetch()? {
                pauses = Deadline::never().pauses();
            }
            while let Some((Heading { from, ticket, .. }, word)) = self.unread.pop_front() {
                match word {
                    Err(Foreign::Token) => self.roll.note_stranger(from),
                    Err(Foreign::Version) => {
                        let why = format!("rank {from} runs another version of collectix than rank 0");
                        return Err(Refusal::new(why, &[from]).into());
                    }
                    // The ranks that have linked up learn more from their barrier.
                    Ok(Word::GaveUp(timeout)) if has_spread => {
                        let parent = from.saturating_sub(1) / 2;
                        let why = format!(
                            "all ranks arrived, but rank {parent} did not reach rank {from} within {timeout:?}: \
                             is a firewall between them?"
                        );
                        self.post.answer(&[ticket], &Answer::Refused(Refusal::new(why, &[parent, from])))?;
                    }
                    Ok(word) => {
                        self.waiting.push(ticket);
                        has_spread |= self.hear(from, word)?;
                    }
                }
            }
            if !has_spread && deadline.has_passed() {
                return Err(self.roll.absentees(self.attendee.timeout).into());
            }
            if let Some(linked) = self.attendee.linked(pauses.next().unwrap_or_default()) {
                return Ok(linked?);
            }
        }
    }

    /// Returns whether this sent the directory on its way.
    fn hear(&mut self, from: usize, word: Word) -> Result<bool, Setback> {
        match word {
            Word::Knock => Ok(false),
            Word::Claim(claim) => {
                let Some(layout) = self.roll.admit(from, claim)? else { return Ok(false) };
                let own = self.attendee.listen(layout);
                let has_spread = self.hear(0, own)?;
                self.answer_all(&Answer::Listen(layout))?;
                Ok(has_spread)
            }
            Word::PeerInfo(card) => {
                Ok(self.roll.file(from, card).map(|all| self.attendee.spread(all)).is_some())
            }
            Word::CannotListen(why) => {
                Err(Refusal::new(format!("rank {from} cannot listen: {why}"), &[from]).into())
            }
            Word::GaveUp(timeout) => Err(self.roll.absentees(timeout).into()),
        }
    }

    /// Invites whoever has yet to learn of this meeting, and queues the rest. Returns whether there was any.
    fn fetch(&mut self) -> Result<bool, Setback> {
        let letters = self.post.fetch(&mut self.log)?.ok_or(Setback::Replaced)?;
        let (current, other): (Vec<_>, Vec<_>) =
            letters.iter().partition(|letter| letter.heading.meeting == self.post.meeting);
        self.unread.extend(current.iter().map(|letter| (letter.heading, self.post.read_word(letter))));
        self.post
            .answer(&Vec::from_iter(other.iter().map(|letter| letter.heading.ticket)), &Answer::Invited)?;
        Ok(!letters.is_empty())
    }

    fn answer_all(&mut self, answer: &Answer) -> io::Result<()> {
        self.post.answer(&std::mem::take(&mut self.waiting), answer)
    }

    /// Stays a little, since the store may end with this process, and some ranks may be about to arrive.
    fn see_off(&mut self, refusal: &Refusal) -> Result<(), Setback> {
        let (mut uninformed, mut uncollected) = (self.attendee.size - 1, Vec::new());
        for pause in Deadline::after(PARTING).pauses() {
            let members = self.unread.drain(..).filter(|(_, word)| word.is_ok());
            self.waiting.extend(members.map(|(heading, _)| heading.ticket));
            uninformed = uninformed.saturating_sub(self.waiting.len());
            uncollected.extend_from_slice(&self.waiting);
            self.answer_all(&Answer::Refused(refusal.clone()))?;
            while let Some(ticket) = uncollected.last()
                && self.post.is_collected(ticket)?
            {
                uncollected.pop();
            }
            if !self.fetch()? && uninformed == 0 && uncollected.is_empty() {
                break;
            }
            std::thread::sleep(pause);
        }
        Ok(())
    }
}
