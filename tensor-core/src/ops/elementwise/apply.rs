//! Applies an elementwise kernel to tensors and numbers, and records it.

use super::add;
use super::gradient::Derivative;
use crate::autograd::{Op, is_grad_enabled};
use crate::dtype::Scalar;
use crate::error::{OrPanic, Result, bail};
use crate::formula::FIRST_RESULT;
use crate::jit;
use crate::kernel::fused::{Arrays, Input};
use crate::kernel::{Array, Bits, Kernel};
use crate::layout::{self, Dims};
use crate::ops::Primitive;
use crate::tensor::{Argument, Raw};
use smallvec::SmallVec;

type Results = SmallVec<[Raw; 1]>;

/// Runs an op with `N` results. Each argument has the dtype that the kernel takes there.
#[inline]
#[track_caller]
pub fn apply<const N: usize>(kernel: &'static Kernel, args: &mut [Argument]) -> [Raw; N] {
    let mut results = run(kernel, args, false).or_panic().into_iter();
    std::array::from_fn(|_| results.next().expect("the kernel has N results"))
}

/// Runs an op with one result.
#[track_caller]
pub fn apply_raw(kernel: &'static Kernel, args: &mut [Argument]) -> Result<Raw> {
    Ok(run(kernel, args, false)?.swap_remove(0))
}

/// `target = op(target, other)`, in place where the memory is unshared.
#[track_caller]
pub(super) fn assign(op: &str, kernel: &'static Kernel, target: &mut Raw, other: Argument) -> Result<()> {
    if !layout::stretches_to(other.shape(), target.shape()) {
        bail!(Shape, "{op}: shape {:?} can't broadcast to {:?}, which a write keeps", other.shape(), target.shape());
    }
    // What can fail is tried first, so that an error leaves the target as it was.
    if let Argument::Number(number) = other {
        encode(kernel, 1, number)?;
    }
    let in_place = !(kernel.info.partial && target.dtype().is_integer()) && target.array.is_writable();
    let origin = target.begin_write(op)?;
    let first = if in_place {
        let stand_in = Array::zeros(target.kind(), &[0])?.into();
        Argument::Owned(std::mem::replace(target, stand_in))
    } else {
        Argument::Borrowed(target)
    };
    let result = run(kernel, &mut [first, other], true)?.swap_remove(0);
    *target = result;
    target.end_write(origin);
    Ok(())
}

impl Raw {
    /// Adds two gradients of one shape.
    pub(crate) fn accumulate(self, other: Raw) -> Result<Raw> {
        debug_assert_eq!(self.shape(), other.shape());
        apply_raw(add::kernels().at(self.dtype()), &mut [Argument::Owned(self), Argument::Owned(other)])
    }
}

#[track_caller]
fn run(kernel: &'static Kernel, args: &mut [Argument], any_layout: bool) -> Result<Results> {
    let name = kernel.info.name;
    let shape = match args.iter().find_map(Argument::raw).map(Raw::shape) {
        Some(first) if args.iter().filter_map(Argument::raw).all(|raw| raw.shape() == first) => Dims::from_slice(first),
        _ => layout::broadcast(args.iter().filter_map(Argument::raw).map(Raw::shape))
            .map_err(|error| error.within(name))?,
    };
    let raws = || args.iter().filter_map(Argument::raw);
    let traced = raws().any(|raw| raw.trace.is_some());
    let tracked = kernel.record_backward.is_some() && raws().any(|raw| raw.origin.is_some()) && is_grad_enabled();
    if !traced && !tracked {
        let mut inputs = SmallVec::<[Input; 3]>::new();
        for (i, arg) in args.iter_mut().enumerate() {
            inputs.push(match arg {
                Argument::Borrowed(raw) => Input::Borrowed(&raw.array),
                Argument::Owned(raw) => Input::Owned(&mut raw.array),
                Argument::Number(number) => Input::Number(encode(kernel, i, *number)?),
            });
        }
        return Ok(compute(kernel, &shape, &mut inputs, any_layout)?.into_iter().map(Raw::from).collect());
    }

    // An owned input's buffer is reused here too, unless a gradient reads it.
    let tracks = |(i, arg): (usize, &Argument)| arg.raw()?.origin.as_ref().map(|_| kernel.info.reads[i]);
    let reads =
        if traced { u128::MAX } else { args.iter().enumerate().filter_map(tracks).fold(0, |all, one| all | one) };
    let mut derivative = Derivative::new(kernel, &shape);
    let mut inputs = SmallVec::<[Input; 3]>::new();
    for (i, arg) in args.iter_mut().enumerate() {
        let input = match arg {
            Argument::Borrowed(raw) => Input::Borrowed(&raw.array),
            Argument::Owned(raw) => {
                if reads >> i & 1 == 1 {
                    Input::Borrowed(&raw.array)
                } else {
                    Input::Owned(&mut raw.array)
                }
            }
            Argument::Number(number) => Input::Number(encode(kernel, i, *number)?),
        };
        derivative.add_input(&input);
        inputs.push(input);
    }
    let mut results: Results = compute(kernel, &shape, &mut inputs, any_layout)?.into_iter().map(Raw::from).collect();
    drop(inputs);
    for (i, arg) in args.iter_mut().enumerate().filter(|_| traced) {
        if let Argument::Number(number) = *arg {
            *arg =
                Argument::Owned(Array::full(kernel.info.inputs[i].compute(), &[], encode(kernel, i, number)?)?.into());
        }
    }
    let tensors: SmallVec<[&Raw; 4]> = args.iter().filter_map(Argument::raw).collect();
    Op::new(name, &tensors).traced_as(|| Primitive::Elementwise(kernel)).finish_all(&mut results, |save| {
        for (i, arg) in args.iter().enumerate() {
            if let Some(raw) = arg.raw() {
                derivative.link(i, (reads >> i & 1 == 1).then(|| save.tensor(raw)));
            }
        }
        for j in 0..kernel.info.results.len() {
            derivative.add_result((reads >> (FIRST_RESULT + j) & 1 == 1).then(|| save.result(j)));
        }
        move |back: &_| derivative.gradients(back)
    });
    Ok(results)
}

fn compute(kernel: &Kernel, shape: &[usize], inputs: &mut [Input], any_layout: bool) -> Result<Arrays> {
    let (results, zero_divisor) =
        kernel.forward(shape, inputs, any_layout).map_err(|error| error.within(kernel.info.name))?;
    if zero_divisor && !jit::tolerates_value_errors() {
        bail!(Value, "{}: integer division by zero", kernel.info.name);
    }
    Ok(results)
}

/// A plain number as input `i` of a kernel's loops.
fn encode(kernel: &Kernel, i: usize, number: Scalar) -> Result<Bits> {
    let kind = kernel.info.inputs[i];
    let number = if kernel.info.compares && kind.dtype.is_float() { (kind.encode)(number).1 } else { number };
    let (bits, cast) = (kind.compute().encode)(number);
    if kind.dtype.is_integer() && cast != number {
        number.check(kind.dtype, cast).map_err(|error| error.within(kernel.info.name))?;
    }
    Ok(bits)
}
