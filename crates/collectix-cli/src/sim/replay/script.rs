//! Turns a rank's recorded events into what a simulated rank does: compute, make a call, and wait for one.
//!
//! All the time in which the program was not waiting for a call counts as computing. So does its wait for a call that
//! cannot be replayed.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use collectix_core::recording::{Action, Event};

/// A call that is made fewer times than this is not taken for a part of every step.
const RARE_BELOW: usize = 8;

pub struct Script {
    pub instructions: Vec<Instruction>,
    /// By number.
    pub calls: Vec<Call>,
    /// The members of each group, unless they are all ranks.
    pub groups: HashMap<String, Option<Vec<usize>>>,
    /// Whether the recording goes on, with a `shrink` or a `grow`.
    pub is_cut_short: bool,
}

pub struct Call {
    pub group: String,
    /// The call and its source line, as people read them.
    pub name: String,
    pub action: Action,
}

pub struct Instruction {
    /// For how long the program computes first.
    pub computing: Duration,
    pub call: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Make,
    /// The recorded job waited for this long.
    Wait(Duration),
}

impl Script {
    /// It ends at the first change of the members. An error says what is damaged.
    pub fn new(events: Vec<Event>) -> Result<Self, String> {
        let ends = HashMap::<_, _>::from_iter(events.iter().filter_map(|event| match *event {
            Event::End { at_ns, number } => Some((number, at_ns)),
            _ => None,
        }));
        let mut script =
            Self { instructions: Vec::new(), calls: Vec::new(), groups: HashMap::new(), is_cut_short: false };
        // The moment until which the program's time is accounted for.
        let mut cursor = None;
        for event in events {
            let (at_ns, call, ended) = match event {
                Event::Group { id, members } => {
                    script.groups.insert(id, members);
                    continue;
                }
                Event::End { .. } => continue,
                Event::Call { action: Action::Regroup, .. } => {
                    script.is_cut_short = true;
                    break;
                }
                Event::Call { group, .. } if !script.groups.contains_key(&group) => {
                    return Err(format!(
                        "call {} is on a group that it does not describe",
                        script.calls.len()
                    ));
                }
                Event::Call { at_ns, group, call, origin, action } => {
                    script.calls.push(Call { group, name: format!("{call} at {origin}"), action });
                    (at_ns, script.calls.len() - 1, None)
                }
                Event::Wait { number, .. } if number >= script.calls.len() => {
                    return Err(format!("it waits for call {number} before it has made that"));
                }
                // The wait for a call that never ended says nothing, as with a pending `failed()`.
                Event::Wait { number, .. } if !ends.contains_key(&number) => continue,
                Event::Wait { at_ns, number } => (at_ns, number, Some(ends[&number])),
            };
            let start = cursor.unwrap_or(at_ns);
            let computed = at_ns.max(start);
            let resumed = ended.unwrap_or(0).max(computed);
            script.instructions.push(Instruction {
                computing: Duration::from_nanos(computed - start),
                call,
                kind: ended.map_or(Kind::Make, |_| Kind::Wait(Duration::from_nanos(resumed - computed))),
            });
            cursor = Some(resumed);
        }
        Ok(script)
    }

    /// The instructions at which a step begins, and the one after the last step. A *step* is the shortest run of
    /// instructions that repeats throughout the middle of the script. If there is none, the whole script is one step.
    pub fn steps(&self) -> Vec<usize> {
        // The lengths in a call's name may vary from step to step, as those of a mixture of experts do.
        let (by_name, by_line) =
            (self.keys(|name| name), self.keys(|name| name.rsplit(" at ").next().unwrap_or(name)));
        let candidates = [without_rare(&by_name), by_name, without_rare(&by_line), by_line];
        candidates.iter().find_map(|keys| repeats(keys)).unwrap_or_else(|| vec![0, self.instructions.len()])
    }

    /// Each instruction's index, and a key that is equal for instructions that do the same.
    fn keys(&self, part_of: impl Fn(&str) -> &str) -> Vec<(usize, u64)> {
        let mut made = 0;
        let key = |&Instruction { call, kind, .. }: &Instruction| {
            made += usize::from(kind == Kind::Make);
            let Call { name, group, .. } = &self.calls[call];
            BuildHasherDefault::<DefaultHasher>::new().hash_one((
                part_of(name),
                group,
                kind == Kind::Make,
                made - call,
            ))
        };
        self.instructions.iter().map(key).enumerate().collect()
    }
}

/// Leaves out what is done too seldom to be part of every step, such as logging or an evaluation.
fn without_rare(keys: &[(usize, u64)]) -> Vec<(usize, u64)> {
    let mut counts = HashMap::<u64, usize>::new();
    keys.iter().for_each(|&(_, key)| *counts.entry(key).or_default() += 1);
    let frequent = Vec::from_iter(keys.iter().copied().filter(|(_, key)| counts[key] >= RARE_BELOW));
    if 2 * frequent.len() > keys.len() { frequent } else { Vec::new() }
}

/// The indices at which the keys begin to repeat anew.
fn repeats(indexed: &[(usize, u64)]) -> Option<Vec<usize>> {
    let keys = Vec::from_iter(indexed.iter().map(|&(_, key)| key));
    let middle = keys.len() / 4..keys.len() - keys.len() / 4;
    let period =
        Some(shortest_period(&keys[middle.clone()])).filter(|&it| it > 0 && 2 * it <= middle.len())?;
    let start = (0..middle.start).rfind(|&at| keys[at] != keys[at + period]).map_or(0, |at| at + 1);
    let end = (middle.end..keys.len()).find(|&at| keys[at] != keys[at - period]).unwrap_or(keys.len());
    // The first repeat opens links, and begins with whatever the program does before its loop.
    Some((start + period..=end).step_by(period).map(|at| indexed[at - 1].0 + 1).collect())
}

/// The least `p` for which `keys[i] == keys[i + p]` throughout, from the table of Knuth, Morris and Pratt.
fn shortest_period(keys: &[u64]) -> usize {
    let mut borders = vec![0; keys.len()];
    for at in 1..keys.len() {
        let mut border = borders[at - 1];
        while border > 0 && keys[at] != keys[border] {
            border = borders[border - 1];
        }
        borders[at] = border + usize::from(keys[at] == keys[border]);
    }
    keys.len() - borders.last().unwrap_or(&0)
}
