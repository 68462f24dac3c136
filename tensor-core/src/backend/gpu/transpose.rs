//! Copies that swap the innermost axis for another, such as those to and from channels last.
//!
//! A map would read or write every element from a cache line of its own. Through a tile in shared memory, both sides
//! are dense.

use super::Gpu;
use super::call::Written;
use super::driver::GROUP;
use crate::backend::Array;
use crate::error::Result;
use crate::layout::Space;

/// The rows and columns of a tile, which `transpose.c` knows too.
const TILE: usize = 64;
/// A smaller copy stays in the cache, and is not worth a kernel of its own.
const LEAST_ELEMENTS: usize = 1 << 16;

impl Gpu {
    /// As [`copy`](Self::copy), for arrays of one dtype. It gives false, and does nothing, if this is no such copy.
    pub(super) fn transposes(&'static self, from: &Array, to: &Array) -> Result<bool> {
        needs_driver!();
        // A tile of wider elements would not fit the shared memory of every device.
        if to.numel() < LEAST_ELEMENTS || to.kind().size > 4 || from.shape() != to.shape() {
            return Ok(false);
        }
        let order = to.layout().memory_order().unwrap_or_else(|| (0..to.shape().len()).collect());
        let mut space = Space::in_order(to.shape(), [from, to].into_iter().map(|x| Some(x.layout())), &order);
        space.pad(3);
        // The result is dense along axis 0. The source must be so along one of the two others.
        let Some(down) = (1..3).find(|&axis| space.stride(axis, 0) == 1) else { return Ok(false) };
        let (columns, rows, outer) = (space.sizes[0], space.sizes[down], 3 - down);
        if space.sizes.len() > 3 || space.stride(0, 1) != 1 || space.stride(0, 0) < 2 || rows.min(columns) < TILE / 4 {
            return Ok(false);
        }
        assert!(to.layout().is_disjoint());
        let tiles = space.sizes[outer] * rows.div_ceil(TILE) * columns.div_ceil(TILE);
        let mut call = self.call();
        call.out(to).sizes([to.layout().offset(), space.stride(outer, 1), space.stride(down, 1)]);
        call.input(from).sizes([space.stride(outer, 0), space.stride(0, 0), tiles, rows, columns]);
        call.run(Written::new("transpose", to.dtype()), tiles * GROUP).map(|()| true)
    }
}
