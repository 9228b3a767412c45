//! Keeps the applications of the processes that wait to join, and tells each when it has been admitted.

use std::sync::Arc;

use collectix_core::growth::Applicant;
use collectix_core::roster::Roster;
use futures::FutureExt;
use futures::future::Shared;
use rustc_hash::FxHashSet;
use tokio::sync::oneshot;

use crate::codec;
use crate::transport::application::{Admission, Answer, LEASE, MemberList, Question};
use crate::transport::directory::Directory;
use crate::transport::inquiry::Inquiry;

/// Each application takes a descriptor. An applicant that is turned away tries other members.
const MAX_APPLICATIONS: usize = 128;

/// Who is in the job, in world ranks, as one member knows it.
pub(crate) struct MembersReport<'a> {
    /// Where the members and the admitted newcomers listen. If this rank dies before its next report, a replacement may
    /// have only those newcomers to apply to.
    pub list: &'a MemberList,
    /// The epoch of this rank's latest group that is not transitional, and that group's members.
    pub epoch: u32,
    pub members: &'a [usize],
    /// The newcomers of the transitional group that follows it, if there is one.
    pub admitted: &'a [usize],
}

/// Is given each report, on the transport's thread. What it returns ends once the report has been passed on.
pub(crate) type OnMembers = Box<dyn Fn(MembersReport) -> oneshot::Receiver<()> + Send>;

/// An answer, and the report that must be passed on before it. A launcher that has not heard of a newcomer would start
/// the job again when its own ranks have died, and the newcomer might then go on beside that second job.
type Verdict = (Answer, Option<Shared<oneshot::Receiver<()>>>);

pub(super) struct Sponsor {
    list: MemberList,
    /// The world ranks that `list` was made from. It is empty until a newcomer's own transition has ended.
    members: Vec<usize>,
    epoch: u32,
    /// The newcomers that the last report has named.
    admitted: Vec<usize>,
    /// Present while the job is in a transitional group.
    admission: Option<Admission>,
    /// Oldest first.
    waiting: Vec<(Applicant, oneshot::Sender<Verdict>)>,
    /// The keys of the applicants that the engine was last told of.
    reported: Vec<u64>,
    on_members: Option<OnMembers>,
    last_report: Option<Shared<oneshot::Receiver<()>>>,
}

impl Sponsor {
    pub fn new(version: String, directory: &Directory) -> Self {
        let (members, admitted, waiting, reported) = Default::default();
        Self {
            list: MemberList::new(version, 0, directory),
            members,
            epoch: 0,
            admitted,
            admission: None,
            waiting,
            reported,
            on_members: None,
            last_report: None,
        }
    }

    pub fn subscribe(&mut self, on_members: OnMembers) {
        self.on_members = Some(on_members);
        self.report();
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
            Question::Apply { .. } | Question::Members => _ = sender.send(self.referral()),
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
        if self.admission.is_some() {
            let ranks = directory.members().map(|(peer, _)| peer);
            self.admitted = ranks.filter(|peer| self.members.binary_search(peer).is_err()).collect();
            self.report();
        }
        let admitted = Vec::from_iter(self.waiting.extract_if(.., |(it, _)| directory.has_key(it.key)));
        admitted.into_iter().for_each(|(applicant, answer)| _ = answer.send(self.verdict(applicant.key)));
        if self.admission.is_none() {
            self.note_members(roster.id.epoch, directory);
        }
    }

    /// Passes the members on, if they are others than before. A loop of `grow` calls must not keep sending applicants away.
    pub fn note_members(&mut self, epoch: u32, directory: &Directory) {
        let members = Vec::from_iter(directory.members().map(|(peer, _)| peer));
        let (has_changed, had_admitted) = (members != self.members, !self.admitted.is_empty());
        (self.epoch, self.members, self.admitted) = (epoch, members, Vec::new());
        if has_changed {
            self.list = MemberList::new(self.list.version.clone(), epoch, directory);
            for (_, answer) in std::mem::take(&mut self.waiting) {
                _ = answer.send(self.referral());
            }
        }
        if has_changed || had_admitted {
            self.report();
        }
    }

    fn report(&mut self) {
        let Self { list, epoch, members, admitted, admission, .. } = &*self;
        if let Some(on_members) = self.on_members.as_ref().filter(|_| !members.is_empty()) {
            let grown =
                admission.as_ref().map(|it| MemberList::new(list.version.clone(), *epoch, &it.directory));
            let list = grown.as_ref().unwrap_or(list);
            self.last_report =
                Some(on_members(MembersReport { list, epoch: *epoch, members, admitted }).shared());
        }
    }

    /// The answer that sends an applicant to the present members.
    fn referral(&self) -> Verdict {
        (Answer::Members(self.list.clone()), None)
    }

    /// The answer to an applicant that has been given a world rank.
    fn verdict(&self, key: u64) -> Verdict {
        match self.admission.as_ref().filter(|admission| admission.directory.member_with(key).is_some()) {
            Some(admission) => (Answer::Admitted(admission.clone()), self.last_report.clone()),
            None => (Answer::TooLate, None),
        }
    }
}

/// Holds an applicant's connection until there is an answer. `list` is the answer when the lease ends.
async fn attend(mut inquiry: Inquiry, answer: oneshot::Receiver<Verdict>, list: MemberList) {
    let answer = tokio::select! {
        biased;
        answer = answer => answer.ok(),
        () = inquiry.hang_up() => None,
        () = tokio::time::sleep(LEASE) => Some((Answer::Members(list), None)),
    };
    if let Some((answer, report)) = answer {
        if let Some(report) = report {
            _ = report.await;
        }
        _ = tokio::time::timeout(LEASE, inquiry.answer(&answer)).await;
    }
}

#[cfg(test)]
mod tests {
    use collectix_core::roster::Transition;
    use collectix_core::topology::Topology;

    use super::*;
    use crate::net::{Endpoint, LOOPBACK};
    use crate::transport::directory::PeerInfo;

    fn directory(ports: &[u16]) -> Arc<Directory> {
        let peer = |&port: &u16| PeerInfo {
            endpoint: Endpoint { machine: 0, addresses: vec![LOOPBACK], port, is_on_loopback: true },
            rails: Default::default(),
            key: port.into(),
            memory_domain: None,
            core_domain: None,
            cores: 1,
            node: None,
        };
        Arc::new(Directory::new(ports.iter().map(peer).collect()))
    }

    #[test]
    fn the_report_of_an_admission_says_where_the_newcomer_listens() {
        let mut sponsor = Sponsor::new(String::new(), &directory(&[100]));
        sponsor.note_members(0, &directory(&[100]));
        let (sender, reports) = flume::unbounded();
        sponsor.subscribe(Box::new(move |report| {
            let ports = Vec::from_iter(report.list.endpoints.iter().map(|endpoint| endpoint.port));
            sender.send((report.admitted.to_vec(), ports)).unwrap();
            oneshot::channel().1
        }));

        let mut roster = Roster::world(0, Arc::new(Topology::one_host(2)));
        roster.transition = Some(Transition { voters: 1, outcome: roster.id });
        sponsor.regroup(&roster, &directory(&[100, 101]));
        assert_eq!(Vec::from_iter(reports.try_iter()), [(vec![], vec![100]), (vec![1], vec![100, 101])]);
    }
}
