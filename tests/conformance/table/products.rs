//! matmul, dot, outer and einsum.

use crate::compare::{Tolerance, ulps};
use crate::row::rows;
use tensor_core::prelude::*;

/// Up to 35 products of numbers below 1, added in another order than PyTorch's.
const PRODUCTS: Tolerance = ulps(4, 8).cancels();

rows! {
    "matmul": Number, PRODUCTS, |a, b| a.matmul(b);
    "dot": Number, PRODUCTS, |a, b| a.dot(b);
    "outer": Number, ulps(0, 4).complex(2, 4).gradient_cancels(), |a, b| a.outer(b);
    "einsum": Number, PRODUCTS, |; c| Tensor::einsum(c.text("equation"), &c.inputs::<T>());
}
