//! Applies an op that writes some of its inputs.

use super::apply::{Results, run};
use super::primitive_kernel;
use crate::backend::{Array, Kernel, Routine};
use crate::dtype::Element;
use crate::error::{OrPanic, Result, bail};
use crate::layout::same_shape;
use crate::tensor::{Argument, Raw, Tensor};
use smallvec::SmallVec;

/// An input that is `&mut`.
pub struct Target<'a>(&'a mut Raw);

/// Erases its type.
#[inline(always)]
pub fn target<T: Element>(tensor: &mut Tensor<T>) -> Target<'_> {
    Target(&mut tensor.raw)
}

/// Runs an op that returns `N` results. `read` are its other inputs.
#[inline]
#[track_caller]
pub fn apply_in_place<const N: usize>(
    kernel: &'static Kernel,
    targets: &mut [Target],
    read: &mut [Argument],
) -> [Raw; N] {
    let mut results = write(kernel, targets, read).or_panic().into_iter();
    std::array::from_fn(|_| results.next().expect("the kernel returns N results"))
}

/// By the rules of `+=`, for each target.
#[inline(never)]
#[track_caller]
fn write(kernel: &'static Kernel, targets: &mut [Target], read: &mut [Argument]) -> Result<Results> {
    let (routine, op) = (Routine::of_kernel(kernel, primitive_kernel), kernel.info.name);
    let (places, count) = (&routine.written, routine.map.inputs.len() - routine.draws.len());
    assert!(places.len() == targets.len() && places.len() + read.len() == count);
    let mut shapes: SmallVec<[&[usize]; 8]> = read.iter().map(Argument::shape).collect();
    places.iter().zip(&*targets).for_each(|(&i, target)| shapes.insert(i, target.0.shape()));
    let shape = routine.shape(shapes.iter().copied()).map_err(|error| error.within(op))?;
    drop(shapes);

    let (mut origins, mut stand_ins) = (SmallVec::<[_; 4]>::new(), SmallVec::<[Option<Raw>; 4]>::new());
    for (&i, Target(target)) in places.iter().zip(targets.iter_mut()) {
        let whole = routine.input_shape(i, &shape);
        if !same_shape(target.shape(), &whole) {
            bail!(
                Shape,
                "{op}: the inputs broadcast to {whole:?}, but one that is written has shape {:?}, which a write keeps",
                target.shape()
            );
        }
        origins.push(target.begin_write(op)?);
        // Bad data is found while the results are written. Nothing else fails after that has begun.
        let in_place = !routine.may_fail && !shape.contains(&0) && target.array.is_writable();
        stand_ins.push(in_place.then(|| Array::zeros(target.kind(), &[0])).transpose()?.map(Raw::from));
    }
    let mut args: SmallVec<[Argument; 8]> = read.iter_mut().map(|arg| arg.lend()).collect();
    for ((&i, Target(target)), stand_in) in places.iter().zip(targets.iter_mut()).zip(stand_ins) {
        let stand_in = stand_in.unwrap_or_else(|| target.clone());
        args.insert(i, Argument::Owned(std::mem::replace(target, stand_in)));
    }
    let mut results = Results::new();
    let outcome = run(kernel, &mut args, true, &mut results);
    let new = results.drain(results.len().saturating_sub(targets.len())..).map(Some).chain(std::iter::repeat(None));
    for (((&i, Target(target)), origin), new) in places.iter().zip(targets).zip(origins).zip(new) {
        let Argument::Owned(old) = &mut args[i] else { unreachable!("a target is owned") };
        match new.filter(|_| outcome.is_ok()) {
            Some(new) => {
                assert!(new.dtype() == old.dtype(), "a write keeps the dtype");
                **target = new;
                target.end_write(origin);
            }
            None => std::mem::swap(*target, old),
        }
    }
    outcome.map(|()| results)
}
