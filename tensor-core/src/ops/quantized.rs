//! Weights in blocks of small integers, and the ops that read them.

use crate::backend::quantized::{self, blocks_shape, shape_of, slabs};
use crate::backend::{Array, Device};
use crate::dtype::{DType, Float, Integer, Kind, Quantization};
use crate::error::{OrPanic, Result, bail};
use crate::ir::Layer;
use crate::layout::{Dims, Shape, sizes_of};
use crate::tensor::{Op, Raw, Tensor};
use std::fmt;

/// Frozen weights, packed in GGUF's blocks at 2.6 to 8.5 bits an element.
///
/// Pack a tensor with [`new`](Self::new), or read a GGUF file's with
/// [`Reader::read_quantized`](crate::io::Reader::read_quantized). It can be a field of a module, which then saves, loads
/// and moves it, and never trains it. `clone` is O(1).
///
/// ```
/// use tensor_core::{Quantization, Quantized, prelude::*};
///
/// let weight = Tensor::<f32>::randn([48, 64]);
/// let packed = Quantized::new(&weight, Quantization::Q8_0);
/// let x = Tensor::<f32>::randn([3, 64]);
/// assert_close!(packed.linear(&x), x.matmul(weight.t()), atol = 0.5);
/// ```
#[doc(alias = "QTensor", alias = "QMatMul")]
#[derive(Clone)]
pub struct Quantized {
    quantization: Quantization,
    shape: Dims,
    /// `[.., blocks in a row, bytes in a block]`.
    pub(crate) blocks: Tensor<u8>,
}

impl Quantized {
    /// Packs the values of `weight` along its last axis, as Q8_0 or Q4_0, with llama.cpp's bits and on the same device.
    ///
    /// # Panics
    /// For another kind, a last axis that is no multiple of 32, or a value that is not finite or needs a scale past f16.
    #[doc(alias = "quantize")]
    #[track_caller]
    pub fn new<T: Float>(weight: &Tensor<T>, quantization: Quantization) -> Quantized {
        Quantized::try_new(weight, quantization).or_panic()
    }

    /// [`new`](Self::new), or an error.
    #[track_caller]
    pub fn try_new<T: Float>(weight: &Tensor<T>, quantization: Quantization) -> Result<Quantized> {
        Quantized::packing(weight.raw.read("Quantized::new"), quantization)
    }

    /// Zeros of any kind, to load a state dict into.
    ///
    /// # Panics
    /// Unless the last axis is a whole number of blocks.
    #[track_caller]
    pub fn zeros(shape: impl Shape, quantization: Quantization) -> Quantized {
        Quantized::blank(&shape.written_sizes(), quantization).or_panic()
    }

    fn packing(weight: &Array, quantization: Quantization) -> Result<Quantized> {
        let blocks = quantized::quantize(quantization, weight).map_err(|error| error.within("Quantized::new"))?;
        Ok(Quantized::from_blocks(blocks, quantization))
    }

    fn blank(shape: &[i128], quantization: Quantization) -> Result<Quantized> {
        const OP: &str = "Quantized::zeros";
        let blocks = blocks_shape(quantization, &sizes_of(OP, shape)?)
            .and_then(|shape| Array::zeros_on(Device::current(), Kind::of(DType::UInt8), &shape));
        Ok(Quantized::from_blocks(blocks.map_err(|error| error.within(OP))?, quantization))
    }

    pub(crate) fn from_blocks(blocks: Array, quantization: Quantization) -> Quantized {
        Quantized { quantization, shape: shape_of(quantization, &blocks), blocks: Raw::from(blocks).typed() }
    }

    /// The size of each axis, in elements.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The kind of its blocks.
    pub fn quantization(&self) -> Quantization {
        self.quantization
    }

    /// Where the blocks are.
    pub fn device(&self) -> Device {
        self.blocks.device()
    }

    /// The same blocks on `device`, as [`Tensor::to`] moves them.
    #[must_use]
    #[track_caller]
    pub fn to(&self, device: Device) -> Quantized {
        Quantized { blocks: self.blocks.to(device), ..self.clone() }
    }

    /// The values, rounded from f32 to `T`.
    #[track_caller]
    pub fn dequantize<T: Float>(&self) -> Tensor<T> {
        dequantize("Quantized::dequantize", self.quantization, &self.blocks.raw, T::DTYPE).or_panic().typed()
    }

    /// The rows of this `[count, width]` table at `ids`, from any shape to that shape and `width`.
    ///
    /// # Panics
    /// Unless it has two axes, or if an id is out of range.
    #[doc(alias = "index_select")]
    #[track_caller]
    pub fn embedding<T: Float>(&self, ids: &Tensor<impl Integer>) -> Tensor<T> {
        self.rows(&ids.raw, T::DTYPE).or_panic().typed()
    }

    /// `x · selfᵀ`, from `[.., inputs]` and this `[outputs, inputs]` to `[.., outputs]`.
    ///
    /// As in llama.cpp, each 32 inputs are first rounded to 8 bits, which moves each by up to 1/254 of the largest of
    /// them. The products are summed in f32 for every `T`. A row with a value that is not finite gives NaN. For more
    /// than 8 rows of a half type, a GPU also rounds those inputs and the weights to `T`, to use its tensor cores.
    ///
    /// The gradient of `x` is that of a product with the [dequantized](Self::dequantize) weight. A trace can't keep it.
    ///
    /// # Panics
    /// If the shapes don't go together.
    #[doc(alias = "matmul", alias = "forward")]
    #[track_caller]
    pub fn linear<T: Float>(&self, x: &Tensor<T>) -> Tensor<T> {
        self.product(&x.raw).or_panic().typed()
    }

    #[track_caller]
    fn rows(&self, ids: &Raw, dtype: DType) -> Result<Raw> {
        const OP: &str = "Quantized::embedding";
        if self.shape.len() != 2 {
            bail!(Shape, "{OP}: the table must be [count, width], but its shape is {:?}", self.shape);
        }
        dequantize(OP, self.quantization, &self.blocks.raw.take(OP, 0, ids)?, dtype)
    }

    #[track_caller]
    fn product(&self, x: &Raw) -> Result<Raw> {
        const OP: &str = "Quantized::linear";
        if self.shape.len() != 2 {
            bail!(Shape, "{OP}: the weight must have shape [out, in], but has {:?}", self.shape);
        }
        Layer::QuantizedLinear(self.quantization).apply_one(OP, &[x, &self.blocks.raw])
    }
}

#[track_caller]
fn dequantize(op: &'static str, kind: Quantization, blocks: &Raw, dtype: DType) -> Result<Raw> {
    let values = quantized::dequantize(kind, &blocks.array, dtype);
    Ok(Op::new(op, &[blocks]).finish_untracked(values.map_err(|error| error.within(op))?))
}

/// `grad · weight`, of `shape`. Only a slab of the weight is unpacked at a time.
pub(super) fn gradient(kind: Quantization, blocks: &Array, grad: &Raw, shape: &[usize]) -> Result<Raw> {
    let (wide, mut total) = (grad.widened()?, None::<Raw>);
    for (first, count) in slabs(blocks.shape()[0], shape[shape.len() - 1]) {
        let weight =
            quantized::dequantize(kind, &blocks.view(blocks.layout().slice(0, first, count, 1)), wide.dtype())?;
        let part = wide.narrow("narrow", -1, first as i128, count as i128)?;
        let part = part.matmul(&weight.into())?;
        total = Some(match total {
            Some(total) => total.accumulate(part)?,
            None => part,
        });
    }
    total.map_or_else(|| Raw::zeros(grad.device(), grad.kind(), shape), |total| total.cast(grad.dtype()))
}

/// Shows the kind and the shape, but no values.
impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quantized({} {:?})", self.quantization, self.shape)
    }
}
