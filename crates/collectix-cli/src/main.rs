//! The `collectix` command.

fn main() {}
