//! Turns a rank's recorded events into what a simulated rank does: compute, make a call, and wait for one.
//!
//! All the time in which the program was not waiting for a call counts as computing. So does its wait for a call that
//! cannot be replayed.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use collectix_core::recording::{Action, Event};

pub struct Script {
    pub instructions: Vec<Instruction>,
    /// By number.
    pub calls: Vec<Call>,
    /// The members of each group, unless they are all ranks.
    pub groups: HashMap<String, Option<Vec<usize>>>,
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

#[derive(Clone, Copy, PartialEq, Hash)]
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
        let mut script = Self { instructions: Vec::new(), calls: Vec::new(), groups: HashMap::new() };
        // The moment until which the program's time is accounted for.
        let mut cursor = None;
        for event in events {
            let (at_ns, call, ended) = match event {
                Event::Group { id, members } => {
                    script.groups.insert(id, members);
                    continue;
                }
                Event::End { .. } => continue,
                Event::Call { action: Action::Regroup, .. } => break,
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
        let (mut made, mut keys) = (0, Vec::new());
        for Instruction { call, kind, .. } in &self.instructions {
            made += usize::from(*kind == Kind::Make);
            let mut hasher = DefaultHasher::new();
            // The lengths in a call's name may vary from step to step, as those of a mixture of experts do.
            let origin = self.calls[*call].name.rsplit(" at ").next();
            (origin, &self.calls[*call].group, *kind == Kind::Make, made - call).hash(&mut hasher);
            keys.push(hasher.finish());
        }
        let middle = keys.len() / 4..keys.len() - keys.len() / 4;
        let period = shortest_period(&keys[middle.clone()]);
        if period == 0 || 2 * period > middle.len() {
            return vec![0, keys.len()];
        }
        let start = (0..middle.start).rfind(|&at| keys[at] != keys[at + period]).map_or(0, |at| at + 1);
        let end = (middle.end..keys.len()).find(|&at| keys[at] != keys[at - period]).unwrap_or(keys.len());
        // The first repeat opens links, and begins with whatever the program does before its loop.
        (start + period..=end).step_by(period).collect()
    }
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
