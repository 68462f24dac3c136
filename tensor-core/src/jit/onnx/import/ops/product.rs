//! Products of matrices.

use super::super::call::Call;
use super::elementwise::activation;
use super::math::{add, same_dtype, scaled};
use super::{Operator, operators};
use crate::error::{Result, bail};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "MatMul/2" => c.input(0)?.matmul(&c.input(1)?),
    "Gemm/3 alpha beta transA transB" => gemm(c),
    "Einsum/* equation" => {
        let operands = c.all()?;
        same_dtype(&operands)?;
        crate::ops::einsum::einsum(c.text("equation", "")?, &Vec::from_iter(&operands))
    },
    "ms.FusedMatMul/2 alpha transA transB transBatchA=0 transBatchB=0" => {
        scaled(factor(c, 0, "transA")?.matmul(&factor(c, 1, "transB")?)?, c.float("alpha", 1.0)?)
    },
    "ms.FusedGemm/3 alpha beta transA transB activation_alpha activation_beta \
     activation=Relu|Tanh|Sigmoid|Softplus|Softsign|LeakyRelu|ThresholdedRelu|Elu|HardSigmoid" => {
        let parameters = [c.optional_float("activation_alpha")?, c.optional_float("activation_beta")?];
        activation(c.text("activation", "Affine")?, gemm(c)?, parameters)
    },
};

#[cfg(feature = "linalg")]
pub const WITH_LINALG: &[Operator] = operators! { |c|
    "Det/1" => match c.input(0)? {
        x if x.dtype().is_float() && matches!(x.shape(), [.., rows, columns] if rows == columns) => {
            crate::ops::linalg::det(&x.cast(crate::DType::Float64)?.typed::<f64>()).raw.cast(x.dtype())
        }
        x => bail!(Shape, "it needs square matrices of floats, not {} {:?}", x.dtype(), x.shape()),
    },
};

/// An input, with its last two axes swapped if this attribute says so.
pub fn factor(c: &Call, at: usize, transposed: &str) -> Result<Raw> {
    let x = c.input(at)?;
    if c.flag(transposed)? && x.rank() > 1 { x.transpose(-1, -2) } else { Ok(x) }
}

fn gemm(c: &Call) -> Result<Raw> {
    let (a, b, alpha, beta) = (factor(c, 0, "transA")?, c.input(1)?, c.float("alpha", 1.0)?, c.float("beta", 1.0)?);
    let (weight, bias) =
        (if c.flag("transB")? { b } else { b.transpose(0, 1)? }, c.optional(2)?.filter(|_| beta != 0.0));
    match bias.map(|bias| scaled(bias, beta)).transpose()? {
        None => scaled(a.linear(&weight, None)?, alpha),
        Some(bias) if alpha == 1.0 && Some(bias.shape()) == weight.shape().get(..1) => a.linear(&weight, Some(&bias)),
        Some(bias) => match scaled(a.linear(&weight, None)?, alpha)? {
            product if crate::layout::stretches_to(bias.shape(), product.shape()) => add(product, bias),
            product => bail!(Shape, "a bias of shape {:?} can't broadcast to {:?}", bias.shape(), product.shape()),
        },
    }
}
