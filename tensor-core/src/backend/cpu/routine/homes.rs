//! Gives a plan's buffers their memory, so that few tiles are in use at a time and those stay in the cache.

use super::machine::{Instruction, Op};
use super::plan::{Home, Id, Plan, Step};

impl Home {
    /// Its part of a worker's memory. The first two hold what the pieces of a row share.
    pub fn region(self) -> usize {
        match self {
            Home::Constant(_) | Home::Uniform | Home::PerRow => 0,
            Home::Partial => 1,
            Home::Tile => 2,
            Home::Lasting => 3,
            Home::Kept => 4,
            Home::Spill => 5,
        }
    }
}

impl Step {
    /// The buffers that it reads, and those that it writes or points elsewhere.
    fn buffers(&self) -> (Vec<Id>, Vec<Id>) {
        let pair = |&(a, b): &(Id, Option<Id>)| [a].into_iter().chain(b).collect();
        match self {
            &Step::Load { to, .. } | &Step::Len(to) | &Step::Clear(to) | &Step::Positions(to) => (vec![], vec![to]),
            Step::Aim { .. } => (vec![], vec![]),
            &Step::Store { from, .. } => (vec![from], vec![]),
            Step::Add { terms, .. } => (pair(terms), vec![]),
            &Step::Mark { index: from, to } | &Step::Spread { from, to, .. } => (vec![from], vec![to]),
            Step::Call { operands, .. } => {
                (operands[..operands.len() - 1].to_vec(), vec![operands[operands.len() - 1]])
            }
            Step::Fold { terms, partial, to, .. } => (pair(terms), vec![*partial, *to]),
            &Step::Pick { row, index, taken, to } => (vec![row, index, taken], vec![to]),
            Step::Run { code, .. } => {
                let with = |keep: fn(Op) -> bool| code.iter().filter(|(op, _)| keep(*op)).map(|&(_, id)| id).collect();
                (
                    with(|op| !matches!(op, Op::Store | Op::Square | Op::Negate | Op::Abs | Op::Sqrt)),
                    with(|op| op == Op::Store),
                )
            }
        }
    }
}

/// A stage, and a step, counted through all stages.
type When = (usize, usize);

impl Plan {
    fn steps(&mut self) -> impl Iterator<Item = (When, &mut Step)> {
        let stages = self.prologue.iter_mut().chain(self.stages.iter_mut().map(|stage| &mut stage.steps));
        let steps = stages.enumerate().flat_map(|(stage, steps)| steps.iter_mut().map(move |step| (stage, step)));
        steps.enumerate().map(|(count, (stage, step))| ((stage, count), step))
    }

    pub(super) fn settle(&mut self) {
        let count = self.buffers.len();
        let (mut born, mut last) = (vec![None::<When>; count], vec![None::<When>; count]);
        let (mut loaded, mut in_run) = (vec![false; count], vec![true; count]);
        for (when, step) in self.steps() {
            let (read, written) = step.buffers();
            read.into_iter().for_each(|id| last[id] = Some(when));
            for id in written {
                (born[id], loaded[id], in_run[id]) =
                    (Some(when), matches!(step, Step::Load { .. }), matches!(step, Step::Run { .. }));
            }
        }
        self.stages
            .iter()
            .filter_map(|stage| stage.guard)
            .for_each(|(id, _)| last[id] = Some((usize::MAX, usize::MAX)));
        for (_, step) in self.steps() {
            if let Step::Run { code, .. } = step {
                code.retain(|&(op, id)| op != Op::Store || last[id].is_some());
            }
        }
        // The places that are taken: their region, bytes, offset, and when each is last used.
        let (mut taken, mut order) = (Vec::<(Home, usize, usize, When)>::new(), Vec::from_iter(0..count));
        order = crate::sort::order_by(&order, |&id| born[id].map_or(0, |born| born.1 as u64)).collect();
        for id in order {
            let (buffer, born) = (&mut self.buffers[id], born[id].unwrap_or_default());
            let (size, last) = (buffer.dtype.size(), last[id].unwrap_or(born));
            buffer.home = match buffer.home {
                Home::Constant(_) => continue,
                Home::Tile if born.0 < self.prologue.len() => Home::Lasting,
                Home::Tile if born.0 != last.0 => Home::Kept,
                // An input that all rows share is copied once.
                Home::Tile if loaded[id] => Home::Lasting,
                Home::Tile if born == last && in_run[id] => Home::Spill,
                home => home,
            };
            // A pass goes piece by piece, so what it keeps is free only for the next one.
            let is_free = |since: When| if buffer.home == Home::Kept { since.0 < born.0 } else { since.1 < born.1 };
            let shares = matches!(buffer.home, Home::Tile | Home::Kept | Home::Spill) && !loaded[id];
            let free = taken
                .iter()
                .rposition(|&(home, bytes, _, since)| shares && (home, bytes) == (buffer.home, size) && is_free(since));
            let width = &mut self.widths[buffer.home.region()];
            buffer.offset = free.map_or_else(|| std::mem::replace(width, *width + size), |at| taken.remove(at).2);
            taken.extend(shares.then_some((buffer.home, size, buffer.offset, last)));
        }
        let steps = Vec::from_iter(
            self.buffers.iter().map(|buffer| if buffer.home == Home::Spill { 0 } else { buffer.dtype.size() }),
        );
        for (_, step) in self.steps() {
            if let Step::Run { code, assembled, .. } = step {
                let ops = code.iter().map(|&(op, id)| (op, (id, if op.takes_number() { 0 } else { steps[id] })));
                *assembled = Instruction::assemble(&Vec::from_iter(ops));
            }
        }
    }
}
