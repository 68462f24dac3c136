//! The rotation of pairs of features, for rotary position embeddings.

use crate::dtype::Float;
use crate::error::Result;
use crate::ops::elementwise::apply_each;
use crate::tensor::Argument::Borrowed;
use crate::tensor::{Backward, Op, Raw};

const OP: &str = "rotary_embedding";

tensor_core_macros::define_builtin_ops! {
    fn rotary_embedding<T: Float>(a: T, b: T, cos: T::Wide, sin: T::Wide) -> (T, T) {
        let (a, b) = (a.wide(), b.wide());
        ((a * cos - b * sin).cast::<T>(), (b * cos + a * sin).cast::<T>())
    }
}

/// Turns the pairs along the last axis, which are neighbours if `interleaved`, and else half the axis apart. The cosines
/// and sines are untracked, in the compute dtype, and broadcast to one for each pair.
#[track_caller]
pub fn rotate(x: &Raw, angles: [&Raw; 2], interleaved: bool) -> Result<Raw> {
    rotate_from(x, angles, interleaved, [0, 1])
}

/// `sides` is the order in which a pair is read and written. The reverse order turns the other way.
#[track_caller]
fn rotate_from(x: &Raw, [cos, sin]: [&Raw; 2], interleaved: bool, sides: [usize; 2]) -> Result<Raw> {
    let (kernel, mut fused) = (rotary_embedding::kernels().at(x.dtype()), None);
    if [x, cos, sin].iter().all(|input| input.trace.is_none()) {
        let outcome = kernel.forward_on_pairs(&x.array, [&cos.array, &sin.array], interleaved, sides);
        fused = outcome.map_err(|error| error.within(OP))?;
    }
    let Some(turned) = fused else {
        let pairs = x.shape()[x.rank() - 1] as i128 / 2;
        let (sizes, axis) = if interleaved { ([pairs, 2], x.rank()) } else { ([2, pairs], x.rank() - 1) };
        let parts = x.unflatten(-1, &sizes)?.unstack(axis as i128)?;
        let turned = apply_each(kernel, &mut [&parts[sides[0]], &parts[sides[1]], cos, sin].map(Borrowed))?;
        return Raw::stack(&sides.map(|side| &turned[side]), axis as i128)?.flatten(-2, -1);
    };
    Ok(Op::new(OP, &[x]).finish(turned, |save| {
        save.tensor(cos);
        save.tensor(sin);
        move |back: &Backward| {
            back.each(|_| rotate_from(back.grad(), [back.saved(0), back.saved(1)], interleaved, [sides[1], sides[0]]))
        }
    }))
}
