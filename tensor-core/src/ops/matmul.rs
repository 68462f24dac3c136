//! Matrix products.

use super::elementwise::{apply_raw, conj};
use crate::backend::{self, Array, Factor, MULTIPLIERS, Multiplier, profile};
use crate::dtype::{Element, Number};
use crate::error::{OrPanic, Result, bail};
use crate::ir::{Primitive, Product};
use crate::layout::{self, Dims};
use crate::tensor::{Argument, Backward, Gradients, Op, Raw, Saver, Tensor};
use smallvec::smallvec;

/// A `Tensor<T>`, owned or borrowed, as the other factor of a product.
#[diagnostic::on_unimplemented(
    message = "a tensor of dtype `{T}` can't be multiplied by `{Self}`",
    label = "expected a `Tensor<{T}>`",
    note = "dtypes never mix by themselves: cast one side, as in `.cast::<{T}>()`, or both with `promote(&a, &b)`"
)]
pub trait TensorOperand<T>: HoldsRaw {}

/// Seals [`TensorOperand`].
pub trait HoldsRaw {
    fn raw_of(this: &Self) -> &Raw;
}

macro_rules! tensor_operands {
    ($($type:ty),*) => {$(
        impl<T: Element> HoldsRaw for $type {
            #[inline]
            fn raw_of(this: &Self) -> &Raw {
                &this.raw
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element> TensorOperand<T> for $type {}
    )*};
}
tensor_operands!(Tensor<T>, &Tensor<T>, &&Tensor<T>);

impl<T: Element> Tensor<T> {
    /// The matrix product.
    ///
    /// The last two axes of each side are a matrix, and the axes before them broadcast. A side with one
    /// axis is a row on the left and a column on the right, and the result then lacks that matrix axis.
    /// Integers wrap. f16 and bf16 are summed in f32 and rounded once. A transposed side is not copied,
    /// except a batch of matrices with under 32 rows each, on the left of one wider matrix.
    ///
    /// ```
    /// use tensor_core::prelude::*;
    ///
    /// let a = Tensor::<f32>::new([[1.0, 2.0], [3.0, 4.0]]);
    /// assert_eq!(a.matmul(&a).to_vec(), [7.0, 10.0, 15.0, 22.0]);
    /// assert_eq!(a.matmul(Tensor::new([1.0, -1.0])).to_vec(), [-1.0, -1.0]);
    /// ```
    ///
    /// # Panics
    /// If a side has no axes, the inner sizes differ, or the batch axes don't broadcast.
    #[doc(alias = "mm", alias = "bmm", alias = "mv")]
    #[track_caller]
    pub fn matmul(&self, other: impl TensorOperand<T>) -> Tensor<T>
    where
        T: Number,
    {
        self.try_matmul(other).or_panic()
    }

    /// [`matmul`](Self::matmul), or an error if the shapes don't go together.
    #[track_caller]
    pub fn try_matmul(&self, other: impl TensorOperand<T>) -> Result<Tensor<T>>
    where
        T: Number,
    {
        Ok(matmul(MULTIPLIERS.of::<T>(), &self.raw, HoldsRaw::raw_of(&other))?.typed())
    }

    /// The sum of the products of two vectors' elements. Neither side is conjugated.
    ///
    /// # Panics
    /// Unless both sides have one axis, of the same size.
    #[track_caller]
    pub fn dot(&self, other: impl TensorOperand<T>) -> Tensor<T>
    where
        T: Number,
    {
        dot(MULTIPLIERS.of::<T>(), &self.raw, HoldsRaw::raw_of(&other)).or_panic().typed()
    }

    /// `self · weightᵀ + bias` in one pass, from `[.., in]`, `[out, in]` and `[out]` to `[.., out]`.
    #[track_caller]
    pub(crate) fn linear(&self, weight: &Tensor<T>, bias: Option<&Tensor<T>>) -> Tensor<T>
    where
        T: Number,
    {
        linear(MULTIPLIERS.of::<T>(), &self.raw, &weight.raw, bias.map(|bias| &bias.raw)).or_panic().typed()
    }
}

impl Raw {
    /// [`Tensor::matmul`], for two tensors of one number dtype.
    #[track_caller]
    pub(crate) fn matmul(&self, other: &Raw) -> Result<Raw> {
        matmul(multiplier("matmul", self, &[other])?, self, other)
    }

    /// [`Tensor::linear`], for tensors of one number dtype.
    #[track_caller]
    pub(crate) fn linear(&self, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
        linear(multiplier("linear", self, &[weight, bias.unwrap_or(weight)])?, self, weight, bias)
    }
}

/// The loops for untyped inputs, which may come from a file.
fn multiplier(op: &str, first: &Raw, others: &[&Raw]) -> Result<&'static Multiplier> {
    if let Some(other) = others.iter().find(|other| other.dtype() != first.dtype()) {
        bail!(DType, "{op}: dtypes {} and {} differ", first.dtype(), other.dtype());
    }
    let Some(multiplier) = MULTIPLIERS.get(first.dtype()) else {
        bail!(DType, "{op}: needs a number dtype, but the dtype is {}", first.dtype());
    };
    Ok(multiplier)
}

#[track_caller]
fn matmul(multiplier: &Multiplier, a: &Raw, b: &Raw) -> Result<Raw> {
    product("matmul", multiplier, Product::Matmul, &[a, b])
}

#[track_caller]
fn dot(multiplier: &Multiplier, a: &Raw, b: &Raw) -> Result<Raw> {
    if a.rank() != 1 || a.shape() != b.shape() {
        bail!(Shape, "dot: needs two vectors of one size, but the shapes are {:?} and {:?}", a.shape(), b.shape());
    }
    product("dot", multiplier, Product::Matmul, &[a, b])
}

#[track_caller]
fn linear(multiplier: &Multiplier, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
    let &[outputs, inputs] = weight.shape() else {
        bail!(Shape, "linear: the weight must have shape [out, in], but has {:?}", weight.shape());
    };
    if x.shape().last() != Some(&inputs) {
        bail!(
            Shape,
            "linear: a weight of shape {:?} needs an input of shape [.., {inputs}], not {:?}",
            weight.shape(),
            x.shape()
        );
    }
    match bias {
        None => product("linear", multiplier, Product::Linear, &[x, weight]),
        Some(bias) if bias.shape() == [outputs] => product("linear", multiplier, Product::Linear, &[x, weight, bias]),
        Some(bias) => {
            bail!(
                Shape,
                "linear: a weight of shape {:?} needs a bias of shape [{outputs}], not {:?}",
                weight.shape(),
                bias.shape()
            )
        }
    }
}

/// The inputs are the two factors and perhaps a bias.
#[track_caller]
fn product(name: &'static str, multiplier: &Multiplier, product: Product, inputs: &[&Raw]) -> Result<Raw> {
    let _op = profile::op(name);
    let (a, b, bias) = (&inputs[0].array, &inputs[1].array, inputs.get(2).map(|bias| &bias.array));
    let sizes = Sizes::new(product, a.shape(), b.shape());
    let (result, sizes) = sizes
        .and_then(|sizes| Ok((sizes.multiply(multiplier, a, b, bias)?, sizes)))
        .map_err(|error| error.within(format_args!("{name} of shapes {:?} and {:?}", a.shape(), b.shape())))?;
    Ok(Op::new(name, inputs).traced_as(|| Primitive::Product(product)).finish(result, |save| {
        let derivative = Derivative::new(sizes, inputs, save);
        move |back: &Backward| derivative.gradients(back)
    }))
}

/// A batch of products of `m × k` and `k × n` matrices.
struct Sizes {
    product: Product,
    batch: Dims,
    m: usize,
    k: usize,
    n: usize,
}

impl Sizes {
    fn new(product: Product, a: &[usize], b: &[usize]) -> Result<Sizes> {
        let ((a_batch, m, k), (b_batch, inner, n)) = (
            match *a {
                [] => bail!(Shape, "the left side has no axes; multiply by a scalar with `*`"),
                [k] => (&[][..], 1, k),
                [ref batch @ .., m, k] => (batch, m, k),
            },
            match *b {
                [] => bail!(Shape, "the right side has no axes; multiply by a scalar with `*`"),
                [k] => (&[][..], k, 1),
                [n, k] if product == Product::Linear => (&[][..], k, n),
                [ref batch @ .., k, n] => (batch, k, n),
            },
        );
        if k != inner {
            bail!(Shape, "the left side has {k} columns, but the right side has {inner} rows");
        }
        let batch = match b_batch {
            [] => Dims::from_slice(a_batch),
            _ => layout::broadcast([a_batch, b_batch].into_iter()).map_err(|error| error.within("the batch axes"))?,
        };
        Ok(Sizes { product, batch, m, k, n })
    }

    fn multiply(&self, multiplier: &Multiplier, a: &Array, b: &Array, bias: Option<&Array>) -> Result<Array> {
        let &Sizes { product, ref batch, m, k, n } = self;
        let (a_rank, b_rank) = (a.shape().len(), b.shape().len());
        let mut shape = Dims::from_slice(batch);
        shape.extend((a_rank > 1).then_some(m).into_iter().chain((b_rank > 1).then_some(n)));
        // The kernel joins evenly spaced matrices into one. Others each take a pass over a shared `b`,
        // which for a few rows costs more than copying them together.
        let joined;
        let a = if a_rank > 2 && b_rank == 2 && m < n.min(32) && !a.layout().is_contiguous() {
            joined = a.reshape(&[batch.iter().product::<usize>() * m, k])?.reshape(a.shape())?;
            &joined
        } else {
            a
        };
        let b = Factor { array: b, transposed: b_rank == 1 || product == Product::Linear };
        backend::matmul(multiplier, [Factor { array: a, transposed: false }, b], bias, batch, [m, k, n], &shape)
    }
}

/// What the backward pass knows of one factor.
struct Side {
    shape: Dims,
    /// Its shape as a batch of matrices.
    matrices: Dims,
    /// Whether its matrices lie in memory by columns. Its gradient is made to lie the same way, so that
    /// it is contiguous once it has passed back through the transpose.
    by_columns: bool,
    /// Where it is saved, if the other factor's gradient needs it.
    saved: Option<usize>,
}

struct Derivative {
    sides: [Side; 2],
    /// The shape of the result as a batch of matrices.
    result: Dims,
    product: Product,
    has_bias: bool,
}

impl Derivative {
    fn new(Sizes { product, batch, m, k, n }: Sizes, inputs: &[&Raw], save: &mut Saver) -> Derivative {
        let (a, b) = (inputs[0], inputs[1]);
        let right = if b.rank() == 1 { smallvec![k, 1] } else { Dims::from_slice(b.shape()) };
        // Against one matrix the batch is just more rows, and that matrix's gradient is one product.
        let (left, result) = if b.rank() <= 2 {
            let rows = batch.iter().product::<usize>() * m;
            (smallvec![rows, k], smallvec![rows, n])
        } else {
            let left = if a.rank() == 1 { smallvec![1, k] } else { Dims::from_slice(a.shape()) };
            (left, batch.into_iter().chain([m, n]).collect())
        };
        let mut side = |input: usize, matrices: Dims| {
            let raw = inputs[input];
            let by_columns =
                matrices[..] == *raw.shape() && matches!(raw.array.layout().strides(), &[.., 1, step] if step > 1);
            let saved = save.needs(1 - input).then(|| save.tensor(raw));
            Side { shape: Dims::from_slice(raw.shape()), matrices, by_columns, saved }
        };
        Derivative { sides: [side(0, left), side(1, right)], result, product, has_bias: inputs.len() > 2 }
    }

    /// The gradients that the back end gives together, as matrices. `factors` are those that a wanted gradient needs.
    fn fused(&self, back: &Backward, grad: &Raw, factors: &[Option<Raw>; 2]) -> Result<[Option<Raw>; 3]> {
        if back.is_recording() || grad.rank() > 2 {
            return Ok(Default::default());
        }
        let transposed = [false, self.product == Product::Linear];
        let factors =
            [0, 1].map(|i| factors[i].as_ref().map(|raw| Factor { array: &raw.array, transposed: transposed[i] }));
        let by_columns = [0, 1].map(|i| self.sides[i].by_columns != transposed[i]);
        let fused = backend::matmul_backward(&grad.array, factors, by_columns, self.has_bias && back.needs(2))?;
        let [a, b, bias] = fused.map(|gradient| gradient.map(Raw::from));
        Ok([a, b.map(|b| turned(&b, transposed[1])).transpose()?, bias])
    }

    fn gradients(&self, back: &Backward) -> Result<Gradients> {
        let grad = shaped(back.grad(), &self.result)?;
        let factor = |input: usize| {
            let side = &self.sides[input];
            let saved = side.saved.filter(|_| back.needs(1 - input));
            saved.map(|saved| conjugate(shaped(back.saved(saved), &side.matrices)?)).transpose()
        };
        let factors = [factor(0)?, factor(1)?];
        let mut fused = self.fused(back, &grad, &factors)?;
        back.each(|input| {
            let Some(side) = self.sides.get(input) else {
                return fused[input].take().map_or_else(|| grad.sum_to(&self.result[1..]), Ok);
            };
            if let Some(gradient) = fused[input].take() {
                return shaped(&gradient, &side.shape);
            }
            let other = factors[1 - input].as_ref().expect("a factor is saved if the other one is tracked");
            // Each factor of the gradient, and whether it is transposed.
            let [first, second] = match (input, self.product) {
                (0, product) => [(&grad, false), (other, product == Product::Matmul)],
                (_, Product::Matmul) => [(other, true), (&grad, false)],
                (_, Product::Linear) => [(&grad, true), (other, false)],
            };
            let gradient = if side.by_columns {
                turned(second.0, !second.1)?.matmul(&turned(first.0, !first.1)?)?.transpose(-2, -1)?
            } else {
                turned(first.0, first.1)?.matmul(&turned(second.0, second.1)?)?
            };
            shaped(&gradient.sum_to(&side.matrices)?, &side.shape)
        })
    }
}

fn turned(raw: &Raw, turn: bool) -> Result<Raw> {
    if turn { raw.transpose(-2, -1) } else { Ok(raw.clone()) }
}

fn conjugate(raw: Raw) -> Result<Raw> {
    if raw.dtype().is_complex() {
        apply_raw(conj::kernels().at(raw.dtype()), &mut [Argument::Owned(raw)])
    } else {
        Ok(raw)
    }
}

fn shaped(raw: &Raw, shape: &[usize]) -> Result<Raw> {
    if raw.shape() == shape { Ok(raw.clone()) } else { raw.reshape(shape) }
}

#[cfg(test)]
mod tests {
    use crate::Tensor;

    #[test]
    fn linear_has_exact_values_and_gradients() {
        let x = Tensor::<f32>::new([[[1.0, 2.0]], [[3.0, 4.0]]]).with_grad();
        let weight = Tensor::new([[1.0, 0.0], [0.0, -1.0], [2.0, 3.0]]).with_grad();
        let bias = Tensor::new([10.0, 20.0, 30.0]).with_grad();
        let y = x.linear(&weight, Some(&bias));
        assert_eq!((y.shape(), y.to_vec()), (&[2, 1, 3][..], vec![11.0, 18.0, 38.0, 13.0, 16.0, 48.0]));
        y.backward_with(&Tensor::new([[[1.0, 2.0, 3.0]], [[4.0, 5.0, 6.0]]]));
        assert_eq!(x.grad().unwrap().to_vec(), [7.0, 7.0, 16.0, 13.0]);
        assert_eq!(weight.grad().unwrap().to_vec(), [13.0, 18.0, 17.0, 24.0, 21.0, 30.0]);
        assert_eq!(bias.grad().unwrap().to_vec(), [5.0, 7.0, 9.0]);
        assert_eq!(Tensor::new([1.0, 2.0]).linear(&weight, None).to_vec(), [1.0, -2.0, 8.0]);
        assert_eq!(Tensor::zeros([1, 0]).linear(&Tensor::zeros([3, 0]), Some(&bias)).to_vec(), [10.0, 20.0, 30.0]);
    }
}
