//! The ranks that train together, and how they carry on when some are lost.

use collectix::{ErrorKind, Group};

use crate::{Error, Result};

pub(crate) struct Crew {
    /// A group that nothing else calls. Buckets leave at moments that differ by rank, so on the program's
    /// group one could be taken for another rank's call of the same length.
    pub private: Group,
    /// The same members, for the program's calls.
    pub public: Group,
    survives: bool,
}

impl Crew {
    pub async fn new(group: &Group, survives: bool) -> Result<Self> {
        Ok(Self { private: twin(group).await?, public: group.clone(), survives })
    }

    /// Decides whether an attempt counts, with one answer for all survivors. If it does not, the group has
    /// shrunk and all must try again. So an attempt must leave no trace but its result.
    pub async fn settle<T>(&mut self, attempt: Result<T>) -> Result<Option<T>> {
        if !self.survives || attempt.as_ref().is_err_and(|error| !is_curable(error)) {
            return attempt.map(Some);
        }
        if self.private.agree(attempt.is_ok()).await? {
            return attempt.map(Some);
        }
        self.private = self.private.shrink().await?;
        self.public = twin(&self.private).await?;
        let cause = attempt.err().map(tracing::field::display);
        tracing::warn!(survivors = ?world_ranks(&self.private), cause, "training goes on with fewer ranks");
        Ok(None)
    }
}

/// A mistake in the program, such as a mismatch, would only come back.
fn is_curable(error: &Error) -> bool {
    let Error::Collective(error) = error else { return false };
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Aborted)
}

async fn twin(group: &Group) -> Result<Group> {
    Ok(group.new_group(&Vec::from_iter(0..group.size())).await?)
}

pub(crate) fn world_ranks(group: &Group) -> Vec<usize> {
    (0..group.size()).filter_map(|rank| group.world_rank(rank)).collect()
}
