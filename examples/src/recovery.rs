//! Carries on when ranks die.

use collectix::{ErrorKind, Group, Result};

/// Runs `attempt` until it has succeeded on every survivor, shrinking the group after each failure.
/// An attempt must leave no trace but its result, because it can succeed here and still not count.
pub async fn persist<T>(group: &mut Group, mut attempt: impl AsyncFnMut(&Group) -> Result<T>) -> Result<T> {
    loop {
        let result = attempt(group).await;
        // A mistake in the program, such as a mismatch, would only come back.
        let is_curable = |kind| matches!(kind, ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Aborted);
        if result.as_ref().is_err_and(|error| !is_curable(error.kind()))
            || group.agree(result.is_ok()).await?
        {
            return result;
        }
        *group = group.shrink().await?;
    }
}
