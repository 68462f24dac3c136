//! The routines of formulas that are put together at run time. Each is made once, and kept like a kernel.

use super::formulas::{Lookup, new_map, plain};
use super::{Origin, Routine};
use crate::dtype::DType;
use crate::formula::{Action, Recorded};
use std::sync::{Mutex, PoisonError};

impl Routine {
    /// With the ops that have stated gradients kept whole, if it was made of such a formula.
    pub fn differentiable_formula(&self) -> &Recorded {
        if let Origin::Formula(formula) = &self.origin { formula } else { &self.map.formula }
    }

    /// The routine of a formula, which has a gradient. The first `inputs` of the ports are its inputs.
    pub fn of_formula(
        name: &str,
        ports: &[(DType, bool)],
        inputs: usize,
        formula: Recorded,
        lookup: Lookup,
    ) -> &'static Routine {
        static ALL: Mutex<Vec<&'static Routine>> = Mutex::new(Vec::new());
        let is_plain = |action| !matches!(action, Action::Whole(..) | Action::Detach | Action::Spread);
        let forward = match formula.instructions.iter().all(|instruction| is_plain(instruction.action)) {
            true => formula.clone(),
            false => plain(&formula, &ports[..inputs]),
        };
        let map = new_map(name, ports, inputs, forward);
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        let known = all.iter().copied().find(|Routine { map: own, origin, .. }| {
            (&own.name, &own.inputs, &own.results, &own.rows) == (&map.name, &map.inputs, &map.results, &map.rows)
                && matches!(origin, Origin::Formula(own) if own.same_as(&formula))
        });
        known.unwrap_or_else(|| {
            all.push(Box::leak(Box::new(Routine { origin: Origin::Formula(formula), ..Routine::new(map, lookup) })));
            all[all.len() - 1]
        })
    }
}
