//! The "Cancel safety" sections of the methods that return a [`Work`](crate::Work), one for each kind of call.

/// The text of a section, for a `doc` attribute.
macro_rules! cancel_safety {
    (@ $text:literal) => {
        concat!("\n# Cancel safety\n\n", $text, " Racing `&mut work` and keeping the `Work` loses nothing.")
    };
    (collective) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the call. It keeps its place in the group's order and \
            completes for the other ranks, and only this rank's result is lost.")
    };
    (subgroup) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the call. The other ranks still get their result, and their \
            calls that need this rank's part in it fail.")
    };
    (send) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the send, which is still delivered or still times out. \
            [`Work::cancel`](crate::Work::cancel) does, unless it has been matched.")
    };
    (recv) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the receive. It **still takes its message** and discards it, with \
            one warning for each source line, but never expires or fails the group. So do not make a new one in each \
            round of a `select!`: use an [`Inbox`](crate::Inbox), or [`Work::cancel`](crate::Work::cancel).")
    };
    (batch) => {
        cancel_safety!(@ "Dropping the `Work` is as dropping that of each [`send`](crate::Group::send) and \
            [`recv`](crate::Group::recv), so the messages that it receives are lost.")
    };
    (access) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the access. It takes effect in its order, and only its \
            result is lost.")
    };
    (wait) => {
        cancel_safety!(@ "This is cancel safe. Dropping the `Work` ends the wait and changes no signal.")
    };
    (join) => {
        cancel_safety!(@ "Dropping the `Work` does not cancel the join. The rank still meets the others, and then leaves.")
    };
}
