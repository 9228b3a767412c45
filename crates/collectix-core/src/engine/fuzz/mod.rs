//! Real engines on a network in memory, where the input decides what happens next.

#[cfg(test)]
mod budget_tests;
mod calls;
mod harness;
#[cfg(test)]
mod parking_tests;
mod pipe;
#[cfg(test)]
mod pipeline_tests;
mod tamper;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::harness::Harness;

const TIMEOUT: Duration = Duration::from_secs(10);
/// So few that their pauses add up to less than the timeout.
const STEPS: usize = 512;
const CALLS: usize = 16;

/// Makes choices by the input, and the first choice once that has run out.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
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
    let choices = &mut Choices(input);
    let (size, is_hostile) = (2 + choices.below(2), choices.below(4) > 0);
    let (capacity, segment) =
        (choices.pick(&[1, 200, 5000, 1 << 21]), choices.pick(&[32, 96, 4096, 1 << 16]));
    let mut harness = Harness::new(size, capacity, segment, choices.flip());
    let mut calls = 0..CALLS;
    for _ in 0..STEPS {
        if choices.0.is_empty() {
            break;
        }
        let rank = choices.below(size);
        let other = (rank + 1 + choices.below(size - 1)) % size;
        match choices.below(16) {
            0 | 1 => {
                // Enough to need credits, where that does not take too many frames.
                let may_be_long = segment >= 4096 && calls.start == 0;
                if let Some(number) = calls.next() {
                    harness.plan(calls::invent(choices, number, size, (rank, other), may_be_long));
                }
            }
            2..=4 => harness.start_next(rank),
            5..=8 => _ = harness.pass(rank),
            9..=11 => _ = harness.carry(rank, other, choices.pick(&[1, 43, 45, 61, 100, 5000, usize::MAX])),
            12 => _ = harness.deliver_control(rank, other),
            13 => harness.tick(rank, Duration::from_millis(choices.below(16) as u64)),
            _ if is_hostile => tamper::misbehave(&mut harness, choices, rank, other),
            _ => _ = harness.carry(rank, other, usize::MAX),
        }
    }
    harness.finish();
}
