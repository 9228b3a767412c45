//! What becomes of a collective that this rank cannot make, while the others may have made theirs.

use collectix_core::dtype::NoMemory;
use collectix_core::fault::Fault;

use super::Group;
use crate::error::{Error, ErrorKind, Result};

impl Group {
    /// Passes on the outcome of checking a collective's arguments. Every such check must come through here, once.
    #[track_caller]
    #[inline(always)]
    pub(super) fn admit<T>(&self, checked: Result<T>) -> Result<T> {
        if let Err(error) = &checked {
            self.note_refusal(error);
        }
        checked
    }

    /// Tells the engine of a refused collective, so that the next call is not taken for it.
    #[track_caller]
    #[cold]
    pub(super) fn note_refusal(&self, error: &dyn std::fmt::Display) {
        let (id, origin, error) = (self.member.roster.id, self.submission().origin, error.to_string());
        self.member.rank.with_engine(|engine| engine.handle_refusal(id, origin, error));
    }

    /// A function that fails the group for want of memory, and returns the error. It does not keep the group open.
    pub(super) fn on_no_memory(&self) -> impl FnOnce(NoMemory) -> Error + Send + use<> {
        let (rank, roster) = (self.member.rank.clone(), self.member.roster.clone());
        move |NoMemory(bytes)| {
            let fault = Fault::NoMemory { peer: rank.id(), bytes };
            let message = format!("group \"{}\": {fault}", roster.name);
            rank.with_engine(|engine| engine.handle_failure(roster.id, fault.into()));
            Error::new(ErrorKind::System, message).blaming(vec![rank.id()])
        }
    }
}
