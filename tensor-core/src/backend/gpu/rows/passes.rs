//! The passes of a formula over rows, and the room for what they leave to later ones.

use super::scans::ITEM_BYTES;
use crate::backend::routine::schedule::{Class, Pass, Schedule};
use crate::formula::{Across, Action, ScalarOp};

/// A schedule, and which of its sums need no pass of their own.
pub struct Passes {
    pub schedule: Schedule,
    pub online: Vec<Online>,
}

/// The `sum` of `exp(x - shift)`, where an earlier pass finds the `peak` of `x`. As in online softmax, a thread sums
/// the powers about its own maximum in that pass, and later corrects for the `shift`.
pub struct Online {
    pub sum: usize,
    pub peak: usize,
    pub shift: usize,
}

impl Passes {
    pub fn new(schedule: Schedule) -> Passes {
        let Schedule { formula, classes, guards, passes } = &schedule;
        let all = &formula.instructions;
        let args = |at: usize, op| matches!(all[at].action, Action::Call(own) if own == op).then_some(&all[at].args);
        let mut online = Vec::new();
        for (index, pass) in passes.iter().enumerate() {
            for &sum in pass.reductions.iter().filter(|&&at| matches!(all[at].action, Action::Reduce(Across::Sum))) {
                let terms = args(all[sum].args[0], ScalarOp::Exp).and_then(|power| args(power[0], ScalarOp::Sub));
                let Some(&[x, shift]) = terms.map(|terms| &terms[..]) else { continue };
                let is_peak = |&&at: &&usize| {
                    matches!(all[at].action, Action::Reduce(Across::Peak | Across::Max))
                        && all[at].args[0] == x
                        && (guards[at].is_none() || guards[at] == guards[sum])
                };
                let peak = passes[..index].iter().flat_map(|pass| &pass.reductions).find(is_peak);
                let is_shifted =
                    |&&peak: &&usize| classes[shift] != Class::Element && formula.ancestors(&[shift], &|_| false)[peak];
                online.extend(peak.filter(is_shifted).map(|&peak| Online { sum, peak, shift }));
            }
        }
        Passes { schedule, online }
    }

    /// The reductions and scans of a pass that read a row of several batches.
    fn walks(&self, pass: usize) -> impl Iterator<Item = usize> {
        let Pass { reductions, scans, .. } = &self.schedule.passes[pass];
        let is_fold = |&at: &usize| matches!(self.schedule.formula.instructions[at].action, Action::Reduce(_));
        let folds = reductions.iter().copied().filter(is_fold);
        folds.filter(|&at| self.online.iter().all(|online| online.sum != at)).chain(scans.iter().copied())
    }

    /// The passes that take a launch of their own where rows are cut.
    pub fn stages(&self) -> impl Iterator<Item = usize> {
        (0..self.schedule.passes.len()).filter(|&pass| self.walks(pass).next().is_some())
    }

    pub fn has_powers(&self, at: usize) -> bool {
        self.online.iter().any(|online| online.peak == at)
    }

    /// The bytes of one partial result of each fold and scan that comes before the instruction `end`.
    pub fn bytes_before(&self, end: usize) -> usize {
        let size = |at: usize| match &self.schedule.formula.instructions[at] {
            scan if scan.scans() => ITEM_BYTES,
            fold => fold.dtype.size() << u8::from(self.has_powers(at)),
        };
        self.stages().flat_map(|pass| self.walks(pass)).filter(|&at| at < end).map(size).sum()
    }

    /// The bytes of one total of each scan that comes before the instruction `end`.
    pub fn kept_bytes(&self, end: usize) -> usize {
        let all = self.schedule.formula.instructions.iter().take(end);
        all.filter(|step| step.scans()).map(|scan| scan.dtype.size()).sum()
    }
}
