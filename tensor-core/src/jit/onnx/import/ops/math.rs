//! Our ops on tensors whose dtypes come from a file: a mistake is an error, never a panic.
//!
//! An operand may be a `Result`, so a formula reads `add(mul(x, 0.5), 1)` with one `?` at its end.

use crate::backend::{Array, Device, Kernel, iota};
use crate::dtype::{DType, Element, Kind, Scalar, Table};
use crate::error::{Result, bail};
use crate::ir::{Reducer, Reduction};
use crate::ops::elementwise::apply_raw;
use crate::tensor::{Argument, Raw};

pub trait Shaped {
    /// `reshape`, which checks the number of elements. That of `Raw` trusts its caller.
    fn shaped(&self, shape: &[usize]) -> Result<Raw>;
}

impl Shaped for Raw {
    fn shaped(&self, shape: &[usize]) -> Result<Raw> {
        self.reshape_written(&Vec::from_iter(shape.iter().map(|&size| size as i128)))
    }
}

pub trait Term {
    fn term(self) -> Result<Argument<'static>>;
}

macro_rules! terms {
    ($($type:ty: $value:ident => $term:expr;)*) => {$(
        impl Term for $type {
            fn term(self) -> Result<Argument<'static>> {
                let $value = self;
                Ok($term)
            }
        }
    )*};
}

terms! {
    Raw: raw => Argument::Owned(raw);
    &Raw: raw => Argument::Owned(raw.clone());
    Result<Raw>: raw => Argument::Owned(raw?);
    f64: value => Argument::Number(Scalar::Float(value));
    i32: value => Argument::Number(Scalar::Integer(value.into()));
    i64: value => Argument::Number(Scalar::Integer(value.into()));
    i128: value => Argument::Number(Scalar::Integer(value));
    usize: value => Argument::Number(Scalar::Integer(value as i128));
}

/// Runs the kernel that takes these dtypes. Operands on the host go to the device of the others.
pub fn elementwise(name: &str, table: &'static Table<Kernel>, terms: &mut [Argument]) -> Result<Raw> {
    let tensors = || terms.iter().filter_map(Argument::raw);
    let takes = |kernel: &&Kernel| {
        let mut ports = kernel.info.inputs.iter().zip(&*terms);
        ports.all(|(kind, term)| term.raw().is_none_or(|raw| raw.dtype() == kind.dtype))
    };
    // The last operand comes first, since a mask does not choose the dtype.
    let Some(kernel) = tensors().rev().filter_map(|raw| table.get(raw.dtype())).find(takes) else {
        let dtypes = Vec::from_iter(tensors().map(|raw| raw.dtype().to_string()));
        bail!(DType, "{name} can't take {}", dtypes.join(" and "));
    };
    let device = tensors().map(Raw::device).find(|&device| device != Device::Cpu);
    for term in terms.iter_mut() {
        if let Some((raw, device)) = term.raw().filter(|raw| raw.rank() > 0 && raw.device() == Device::Cpu).zip(device)
        {
            *term = Argument::Owned(raw.clone().to(device)?);
        }
    }
    apply_raw(kernel, terms)
}

/// `op!(name, operands..)` is the built-in elementwise op of this name.
macro_rules! op {
    ($name:ident, $($term:expr),+ $(,)?) => {
        super::math::elementwise(
            stringify!($name),
            crate::ops::elementwise::$name::kernels(),
            &mut [$(super::math::Term::term($term)?),+],
        )
    };
}
pub(super) use op;

macro_rules! binary {
    ($($name:ident)*) => {$(
        pub fn $name(a: impl Term, b: impl Term) -> Result<Raw> {
            op!($name, a, b)
        }
    )*};
}
binary!(add sub mul div);

/// `x + other`, if there is one.
pub fn plus(x: Raw, other: Option<Raw>) -> Result<Raw> {
    match other {
        Some(other) => add(x, other),
        None => Ok(x),
    }
}

pub fn scaled(x: Raw, factor: f64) -> Result<Raw> {
    match x.dtype() {
        _ if factor == 1.0 => Ok(x),
        dtype if dtype.is_integer() => mul(x.cast(DType::Float64), factor)?.cast(dtype),
        _ => mul(x, factor),
    }
}

/// Computes a half type in f32, so that it is rounded once.
pub fn widely(x: Raw, compute: impl FnOnce(Raw) -> Result<Raw>) -> Result<Raw> {
    let (dtype, wide) = (x.dtype(), x.widened()?);
    drop(x);
    compute(wide)?.cast(dtype)
}

pub fn reduce(x: &Raw, reducer: Reducer, axes: impl IntoIterator<Item = usize>, keep: bool) -> Result<Raw> {
    Reduction::Reduce { reducer, axes: axes.into_iter().collect(), keep }.apply(x)
}

pub fn softmax(x: &Raw, axis: usize, log: bool) -> Result<Raw> {
    Reduction::Softmax { axis, log }.apply(x)
}

/// A tensor of one axis, on the host.
pub fn list<T: Element>(values: Vec<T>) -> Result<Raw> {
    let len = values.len();
    Ok(Array::from_vec(values, &[len])?.into())
}

/// One number in this shape, which takes no memory.
pub fn full(dtype: DType, shape: &[usize], value: f64) -> Result<Raw> {
    Raw::number(Kind::of(DType::Float64), Scalar::Float(value))?.cast(dtype)?.expand(shape)
}

/// The i64 positions `0..len`, on the host.
pub fn positions(len: usize) -> Result<Raw> {
    Ok(iota(Device::Cpu, len, 0, 1)?.into())
}

/// A list, shaped to run along `axis` of a tensor with `rank` axes. A single number stays one.
pub fn along(list: Raw, axis: usize, rank: usize) -> Result<Raw> {
    match list.array.numel() {
        1 => list.shaped(&[]),
        len => list.shaped(&[vec![len], vec![1; rank.saturating_sub(axis + 1)]].concat()),
    }
}

pub fn narrow(x: &Raw, axis: usize, start: usize, len: usize) -> Result<Raw> {
    x.narrow("slice", axis as i128, start as i128, len as i128)
}

/// Joins tensors of one dtype, on the device of any that is not on the host.
pub fn cat(parts: &[Raw], axis: i128) -> Result<Raw> {
    let device = parts.iter().map(Raw::device).find(|&device| device != Device::Cpu).unwrap_or(Device::Cpu);
    let parts = parts.iter().map(|part| part.clone().to(device)).collect::<Result<Vec<_>>>()?;
    same_dtype(&parts)?;
    Raw::cat("concat", &Vec::from_iter(&parts), axis)
}

pub fn stack(parts: &[Raw], axis: i128) -> Result<Raw> {
    cat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
}

pub fn same_dtype<'a>(all: impl IntoIterator<Item = &'a Raw>) -> Result<()> {
    let mut dtypes = all.into_iter().map(Raw::dtype);
    let first = dtypes.next();
    match first.zip(dtypes.find(|&dtype| Some(dtype) != first)) {
        Some((first, other)) => bail!(DType, "its inputs must have one dtype, but have {first} and {other}"),
        None => Ok(()),
    }
}

/// Pads each axis by `(before, after)` with a number.
pub fn pad(x: &Raw, pads: &[(i128, i128)], value: f64) -> Result<Raw> {
    pad_with(x, pads, &full(x.dtype(), &[], value)?)
}

/// A negative pad crops, after the others have been added.
pub fn pad_with(x: &Raw, pads: &[(i128, i128)], value: &Raw) -> Result<Raw> {
    if pads.len() != x.rank() {
        bail!(Shape, "it needs {} axes, but an input has shape {:?}", pads.len(), x.shape());
    }
    [i128::max, i128::min].into_iter().try_fold(x.clone(), |x, side| {
        let pads = Vec::from_iter(pads.iter().map(|&(before, after)| (side(before, 0), side(after, 0))));
        if pads.iter().all(|&pair| pair == (0, 0)) { Ok(x) } else { x.pad(&pads, value) }
    })
}

/// Pads one axis.
pub fn pad_along(x: &Raw, axis: usize, sides: (i128, i128), value: f64) -> Result<Raw> {
    pad(x, &Vec::from_iter((0..x.rank()).map(|at| if at == axis { sides } else { (0, 0) })), value)
}
