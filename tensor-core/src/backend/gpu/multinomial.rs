//! Positions drawn in proportion to weights, from the random numbers that the CPU would use.

use super::Gpu;
use super::call::Written;
use super::reduce::three;
use crate::backend::{Array, Philox, Site};
use crate::dtype::{Kind, kind};
use crate::error::Result;

/// The children of a node in a row's tree of sums, and the numbers of a node.
const CHILDREN: usize = 64;
const NODE: usize = 3;

impl Gpu {
    /// `count` positions for each of `[rows, len, 1]`. A row must have `needed` weights above zero, and if that is more than
    /// one no position repeats. The site reports a row that is bad, whose positions are in range all the same.
    pub fn multinomial(
        &'static self,
        weights: &Array,
        [count, needed]: [usize; 2],
        from: Philox,
        site: Site,
    ) -> Result<Array> {
        needs_driver!();
        let ([rows, len, _], wide) = (three(weights), self.widest(weights.dtype()));
        let kernel = |name| Written { dtypes: [weights.dtype(), wide], ..Written::new(name, wide) };
        let above = |&len: &usize| (len > CHILDREN).then(|| len.div_ceil(CHILDREN));
        let levels = Vec::from_iter(std::iter::successors(Some(len), above));
        let (nodes, top) = (levels[1..].iter().sum(), levels.len() - 1);
        let tree = (top > 0).then(|| Array::on_gpu(self, Kind::of(wide), &[rows, nodes, NODE])).transpose()?;
        for level in 0..top {
            let start = levels[..level].iter().skip(1).sum();
            (self.call().out(tree.as_ref()).input3((level == 0).then_some(weights)))
                .sizes([rows, nodes, level, start, levels[level]])
                .run(kernel("sum_weights"), rows * levels[level + 1])?;
        }

        let (races, random) = (needed > 1 && needed <= len, [from.key, from.stream, from.position]);
        let (out, drawn) = (Array::on_gpu(self, kind::<i64>(), &[rows, count])?, if races { 0 } else { count });
        (self.call().out(&out).pointer(tree.as_ref()).input3_sparsely(weights))
            .sizes([rows, nodes, top, len, drawn, needed])
            .words(random)
            .run_checking(kernel("draw_by_weight"), rows * drawn.max(1), Some(site))?;
        if !races {
            return Ok(out);
        }
        let times = Array::on_gpu(self, Kind::of(wide), weights.shape())?;
        (self.call().out(&times).input3(weights).sizes([times.numel(), len]).words(random))
            .run(kernel("arrivals"), times.numel())?;
        self.sort(&times, count, false, false)?.1.contiguous()
    }
}
