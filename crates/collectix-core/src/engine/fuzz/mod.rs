//! Real engines on a network in memory, where the input decides what happens next.

mod calls;
mod pipe;
mod tamper;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

use self::world::World;

const TIMEOUT: Duration = Duration::from_secs(10);
/// So few that their pauses add up to less than the timeout.
const STEPS: usize = 512;
const CALLS: usize = 16;

/// Makes choices by the input, and the first choice once that has run out.
struct Dice<'a>(&'a [u8]);

impl Dice<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

/// Every call must end in time with valid `bool`s, and with the right result if nothing was tampered with.
pub fn engine(input: &[u8]) {
    let dice = &mut Dice(input);
    let (size, is_hostile) = (2 + dice.below(2), dice.below(4) > 0);
    let (capacity, segment) = (dice.pick(&[1, 200, 5000, 1 << 21]), dice.pick(&[32, 96, 4096, 1 << 16]));
    let mut world = World::new(size, capacity, segment, dice.flip());
    let mut calls = 0..CALLS;
    for _ in 0..STEPS {
        if dice.0.is_empty() {
            break;
        }
        let rank = dice.below(size);
        let other = (rank + 1 + dice.below(size - 1)) % size;
        match dice.below(16) {
            0 | 1 => {
                // Enough to need credits, where that does not take too many frames.
                let may_be_long = segment >= 4096 && calls.start == 0;
                if let Some(number) = calls.next() {
                    world.plan(calls::invent(dice, number, size, (rank, other), may_be_long));
                }
            }
            2..=4 => world.start_next(rank),
            5..=8 => _ = world.pass(rank),
            9..=11 => _ = world.carry(rank, other, dice.pick(&[1, 43, 45, 61, 100, 5000, usize::MAX])),
            12 => _ = world.tell(rank, other),
            13 => world.tick(rank, Duration::from_millis(dice.below(16) as u64)),
            _ if is_hostile => tamper::strike(&mut world, dice, rank, other),
            _ => _ = world.carry(rank, other, usize::MAX),
        }
    }
    world.finish();
}
