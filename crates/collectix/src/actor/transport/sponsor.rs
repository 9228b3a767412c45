//! Keeps the applications of the processes that wait to join, and tells each when it has been admitted.

use std::sync::Arc;

use collectix_core::growth::Applicant;
use collectix_core::roster::Roster;
use rustc_hash::FxHashSet;
use tokio::sync::oneshot;

use crate::codec;
use crate::transport::application::{Admission, Answer, LEASE, MemberList, Question};
use crate::transport::directory::Directory;
use crate::transport::inquiry::Inquiry;

/// Each application takes a descriptor. An applicant that is turned away tries other members.
const MAX_APPLICATIONS: usize = 128;

/// Is told of each new list of members, on the transport's thread.
pub(crate) type OnMembers = Box<dyn Fn(&MemberList, &[usize]) + Send>;

pub(super) struct Sponsor {
    list: MemberList,
    /// The world ranks that `list` was made from. It is empty until a newcomer's own transition has ended.
    members: Vec<usize>,
    /// Present while the job is in a transitional group.
    admission: Option<Admission>,
    /// Oldest first.
    waiting: Vec<(Applicant, oneshot::Sender<Answer>)>,
    /// The keys of the applicants that the engine was last told of.
    reported: Vec<u64>,
    on_members: Option<OnMembers>,
}

impl Sponsor {
    pub fn new(version: String, directory: &Directory) -> Self {
        let (members, waiting, reported) = Default::default();
        Self {
            list: MemberList::new(version, 0, directory),
            members,
            admission: None,
            waiting,
            reported,
            on_members: None,
        }
    }

    pub fn subscribe(&mut self, on_members: OnMembers) {
        if !self.members.is_empty() {
            on_members(&self.list, &self.members);
        }
        self.on_members = Some(on_members);
    }

    /// Returns the task that answers the inquiry. Returns nothing if there is no room for another application.
    pub fn take(
        &mut self,
        inquiry: Inquiry,
        question: Question,
        directory: &Directory,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (sender, answer) = oneshot::channel();
        match question {
            Question::Apply { info, .. } if directory.has_key(info.key) => {
                _ = sender.send(self.verdict(info.key))
            }
            Question::Apply { job, epoch, info } if job == self.list.job && epoch >= self.list.epoch => {
                if self.waiting.len() == MAX_APPLICATIONS {
                    return None;
                }
                let applicant = Applicant { key: info.key, host: info.host(), contact: codec::encode(&info) };
                self.waiting.push((applicant, sender));
            }
            Question::Apply { .. } | Question::Members => _ = sender.send(Answer::Members(self.list.clone())),
        }
        Some(attend(inquiry, answer, self.list.clone()))
    }

    /// The processes that are waiting, if they are others than at the last call.
    pub fn poll_applicants(&mut self) -> Option<Vec<Applicant>> {
        self.waiting.retain(|(_, answer)| !answer.is_closed());
        let mut applicants = Vec::from_iter(self.waiting.iter().map(|(applicant, _)| applicant.clone()));
        // An applicant may have reached this rank at several of its addresses.
        let mut seen = FxHashSet::default();
        applicants.retain(|applicant| seen.insert(applicant.key));
        let keys = Vec::from_iter(applicants.iter().map(|applicant| applicant.key));
        (std::mem::replace(&mut self.reported, keys) != self.reported).then_some(applicants)
    }

    /// Takes the job's next group, whose members `directory` has.
    pub fn regroup(&mut self, roster: &Roster, directory: &Arc<Directory>) {
        let admission = |group| Admission { group: Arc::new(group), directory: Arc::clone(directory) };
        self.admission = roster.as_transitional().map(admission);
        let admitted = Vec::from_iter(self.waiting.extract_if(.., |(it, _)| directory.has_key(it.key)));
        admitted.into_iter().for_each(|(applicant, answer)| _ = answer.send(self.verdict(applicant.key)));
        if self.admission.is_none() {
            self.note_members(roster.id.epoch, directory);
        }
    }

    /// Passes the members on, if they are others than before. A loop of `grow` calls must not keep sending applicants away.
    pub fn note_members(&mut self, epoch: u32, directory: &Directory) {
        let members = Vec::from_iter(directory.members().map(|(peer, _)| peer));
        if members != self.members {
            (self.list, self.members) =
                (MemberList::new(self.list.version.clone(), epoch, directory), members);
            self.on_members.iter().for_each(|on_members| on_members(&self.list, &self.members));
            self.waiting
                .drain(..)
                .for_each(|(_, answer)| _ = answer.send(Answer::Members(self.list.clone())));
        }
    }

    /// The answer to an applicant that has been given a world rank.
    fn verdict(&self, key: u64) -> Answer {
        let admission =
            self.admission.as_ref().filter(|admission| admission.directory.member_with(key).is_some());
        admission.cloned().map_or(Answer::TooLate, Answer::Admitted)
    }
}

/// Holds an applicant's connection until there is an answer. `list` is the answer when the lease ends.
async fn attend(mut inquiry: Inquiry, answer: oneshot::Receiver<Answer>, list: MemberList) {
    let answer = tokio::select! {
        biased;
        answer = answer => answer.ok(),
        () = inquiry.hang_up() => None,
        () = tokio::time::sleep(LEASE) => Some(Answer::Members(list)),
    };
    if let Some(answer) = answer {
        _ = tokio::time::timeout(LEASE, inquiry.answer(&answer)).await;
    }
}
