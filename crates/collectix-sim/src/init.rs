//! Answers `collectix::init()` in a simulated rank.

use collectix::Group;

use crate::world;

/// Keeps the running program's group until the program asks for it.
pub fn offer(group: Group) {
    world::with(|world| world.offered_groups.insert(world.polled.expect("a program is running"), group));
}

/// Takes the running program's group, if the program has not.
pub fn withdraw() -> Option<Group> {
    world::with(|world| world.offered_groups.remove(&world.polled?)).flatten()
}

/// Returns nothing on a thread that runs no simulation.
pub fn answer() -> Option<Result<Group, &'static str>> {
    world::with(|world| world.polled).flatten()?;
    Some(withdraw().ok_or(
        "a simulated rank has one group to join: call `init` once, and in a program that `Simulation::run_main` runs",
    ))
}
