//! The "Cancel safety" sections of the async methods.

/// The text of a section, for a `doc` attribute.
macro_rules! cancel_safety {
    (start) => {
        "\n# Cancel safety\n\nThis is not cancel safe. If the future is dropped after its first poll, the weights may be \
        partly overwritten, and the other ranks get an error, at their timeout if this rank keeps the group."
    };
    (step) => {
        "\n# Cancel safety\n\nThis is not cancel safe, and never wrong in silence. If the future is dropped after its first \
        poll, every later call here is refused. The other ranks get an error from this call or their next, or with \
        `Options::survive` go on once this rank has left."
    };
}
