//! The ops along axes.

use crate::dtype::DType;

/// An op along axes, as a trace keeps it. Each has one input and one result.
#[derive(Clone, Debug, PartialEq)]
pub enum Reduction {
    /// The axes are sorted. With none, each element is reduced alone.
    Reduce {
        reducer: Reducer,
        axes: Vec<usize>,
        keep: bool,
    },
    Softmax {
        axis: usize,
        log: bool,
    },
    /// The input has the result's dtype, as for `Cumprod`.
    Cumsum {
        axis: usize,
        reverse: bool,
    },
    Cumprod {
        axis: usize,
        reverse: bool,
    },
    /// The i64 positions of the first `count` elements, or of all, in a stable sort where NaN is greatest.
    Argsort {
        axis: usize,
        descending: bool,
        count: Option<usize>,
    },
}

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    /// Integers and bool give i64, and u64 itself, as for `Prod`.
    Sum,
    Prod,
    Mean,
    Max,
    Min,
    /// The first position of the extreme, or of a NaN, counted through all the reduced axes in row-major order.
    ArgMax,
    ArgMin,
    /// The input is bool, as for `Any`.
    All,
    Any,
    LogSumExp,
    /// With its correction. It is real for complex numbers too, as the next two are.
    Variance(f64),
    Deviation(f64),
    /// With its `p`, which is one whose powers [may leave the range](Reducer::norm_needs_scale).
    Norm(f64),
}

impl Reducer {
    /// The method's name.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Reducer::Sum => "sum",
            Reducer::Prod => "prod",
            Reducer::Mean => "mean",
            Reducer::Max => "max",
            Reducer::Min => "min",
            Reducer::ArgMax => "argmax",
            Reducer::ArgMin => "argmin",
            Reducer::All => "all",
            Reducer::Any => "any",
            Reducer::LogSumExp => "logsumexp",
            Reducer::Variance(_) => "var",
            Reducer::Deviation(_) => "std",
            Reducer::Norm(_) => "norm",
        }
    }

    /// Whether `|x|^p` can overflow or underflow where the norm does not.
    pub(crate) fn norm_needs_scale(p: f64) -> bool {
        p.is_finite() && !(-0.5..=1.0).contains(&p)
    }

    pub(crate) fn takes(self, dtype: DType) -> bool {
        match self {
            Reducer::Sum | Reducer::Prod => true,
            Reducer::Mean | Reducer::LogSumExp | Reducer::Variance(_) | Reducer::Deviation(_) => {
                dtype.is_differentiable()
            }
            Reducer::Norm(p) => dtype.is_differentiable() && Reducer::norm_needs_scale(p),
            Reducer::Max | Reducer::Min | Reducer::ArgMax | Reducer::ArgMin => !dtype.is_complex(),
            Reducer::All | Reducer::Any => dtype == DType::Bool,
        }
    }
}
