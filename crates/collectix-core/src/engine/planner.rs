//! Chooses an algorithm for a call and plans it, once for each shape.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::algorithm::{Algorithm, Collective, Problem};
use crate::call::{Call, Options};
use crate::cost;
use crate::layout::Layout;
use crate::plan::{Arithmetic, Schedule};
use crate::roster::Roster;
use crate::signature::Signature;

/// A cache that grows to this is emptied, so that ever-changing lengths cannot grow it further.
const CACHE_LIMIT: usize = 1024;

/// The user forced an algorithm that cannot run the call.
#[derive(Debug, thiserror::Error)]
#[error("the {forced} algorithm cannot run it{}; those that can are {}",
    if *.reproducible { " reproducibly" } else { "" },
    .suitable.iter().map(Algorithm::to_string).collect::<Vec<_>>().join(", "))]
pub struct Unsuitable {
    forced: Algorithm,
    reproducible: bool,
    suitable: Vec<Algorithm>,
}

#[derive(Default)]
pub(super) struct Planner {
    by_call: FxHashMap<CallKey, (Algorithm, Arc<Schedule>)>,
    /// Calls that differ only in length share a schedule.
    by_shape: FxHashMap<ShapeKey, Arc<Schedule>>,
}

#[derive(PartialEq, Eq, Hash)]
struct CallKey(Signature, Collective, Option<Algorithm>, bool);

#[derive(PartialEq, Eq, Hash)]
struct ShapeKey(Collective, Algorithm, usize, Arithmetic, [bool; 2]);

impl Planner {
    /// Plans the call, and writes the algorithm into its signature. `on_new` sees a schedule when it
    /// is first made.
    #[inline]
    pub fn plan(
        &mut self,
        roster: &Roster,
        call: &mut Call,
        options: &Options,
        on_new: impl FnOnce(&Schedule),
    ) -> Result<Arc<Schedule>, Unsuitable> {
        let key = CallKey(call.signature, call.collective, options.algorithm, options.reproducible);
        let (algorithm, schedule) = match self.by_call.get(&key) {
            Some(planned) => planned.clone(),
            None => {
                let planned = self.plan_anew(roster, call, options, on_new)?;
                make_room(&mut self.by_call).insert(key, planned.clone());
                planned
            }
        };
        call.signature.algorithm = algorithm as u8;
        Ok(schedule)
    }

    #[cold]
    fn plan_anew(
        &mut self,
        roster: &Roster,
        call: &Call,
        options: &Options,
        on_new: impl FnOnce(&Schedule),
    ) -> Result<(Algorithm, Arc<Schedule>), Unsuitable> {
        let arithmetic = call.reducer.map_or_else(Arithmetic::default, |reducer| Arithmetic {
            widened: reducer.is_widened(),
            premultiplied: reducer.premultiplies(),
        });
        let (collective, root, reproducible) = (call.collective, call.root(), options.reproducible);
        let uneven = matches!(call.layout, Layout::Uneven(_));
        let problem =
            Problem { collective, topology: &roster.topology, root, arithmetic, uneven, reproducible };
        let algorithm = match options.algorithm {
            None => {
                cost::choose(&problem, shared_length(call, roster.size()).saturating_mul(call.dtype.size()))
            }
            Some(forced) if problem.algorithms().any(|algorithm| algorithm == forced) => forced,
            Some(forced) => {
                return Err(Unsuitable { forced, reproducible, suitable: problem.algorithms().collect() });
            }
        };
        let key = ShapeKey(collective, algorithm, root, arithmetic, [uneven, reproducible]);
        let schedule = make_room(&mut self.by_shape).entry(key).or_insert_with(|| {
            let schedule = problem.plan(algorithm, roster.rank);
            on_new(&schedule);
            Arc::new(schedule)
        });
        Ok((algorithm, Arc::clone(schedule)))
    }
}

/// The length of the vector, so far as all ranks know it.
fn shared_length(call: &Call, ranks: usize) -> usize {
    match &call.layout {
        _ if call.has_private_lengths() => 0,
        Layout::Flat(count) => *count,
        Layout::Even(part) => part.saturating_mul(ranks),
        Layout::Uneven(parts) => parts.total(),
    }
}

fn make_room<K, V>(cache: &mut FxHashMap<K, V>) -> &mut FxHashMap<K, V> {
    if cache.len() >= CACHE_LIMIT {
        cache.clear();
    }
    cache
}
