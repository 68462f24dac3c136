//! Reductions, scans, softmax and sorting.

use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::rows;
use tensor_core::{Ordered, prelude::*};

/// Up to 67 terms, added in another order than PyTorch's.
const SUM: Tolerance = ulps(16, 4).cancels();
/// Up to 67 factors.
const PRODUCT: Tolerance = ulps(8, 8).complex(16, 16);
const STATISTIC: Tolerance = ulps(4, 8).gradient_cancels();

/// Calls a reduction with the axes that the case names, in the form that a user would write.
macro_rules! over {
    ($call:ident, $x:ident.$method:ident($([$before:expr],)? _ $(, $after:expr)?)) => {
        match ($call.text("axes"), $call.int("keep")) {
            ("all", _) => $x.$method($($before,)? .. $(, $after)?),
            (_, 0) => $x.$method($($before,)? $call.list("axes") $(, $after)?),
            _ => $x.$method($($before,)? Keep($call.list("axes")) $(, $after)?),
        }
    };
}
pub(super) use over;

rows! {
    "sum": Element, SUM, |x; c| over!(c, x.sum(_));
    "mean": Differentiable, ulps(2, 1).cancels(), |x; c| over!(c, x.mean(_));
    "prod": Element, PRODUCT, |x; c| over!(c, x.prod(_));
    "max": Ordered, ulps(0, 1), |x; c| over!(c, x.max(_));
    "min": Ordered, ulps(0, 1), |x; c| over!(c, x.min(_));
    "argmax": Ordered, EXACT, |x; c| over!(c, x.argmax(_));
    "argmin": Ordered, EXACT, |x; c| over!(c, x.argmin(_));
    "all": Element, EXACT, |x; c| over!(c, x.all(_));
    "any": Element, EXACT, |x; c| over!(c, x.any(_));
    "logsumexp": Differentiable, ulps(4, 8).cancels(), |x; c| over!(c, x.logsumexp(_));
    "var": Differentiable, STATISTIC, |x; c| over!(c, x.var(_));
    "var_with": Differentiable, STATISTIC, |x; c| over!(c, x.var_with(_, c.get::<f64>("correction")));
    "std": Differentiable, STATISTIC, |x; c| over!(c, x.std(_));
    "std_with": Differentiable, STATISTIC, |x; c| over!(c, x.std_with(_, c.get::<f64>("correction")));
    "norm": Differentiable, ulps(4, 4), |x; c| over!(c, x.norm(_));
    "norm_p": Differentiable, ulps(8, 16), |x; c| over!(c, x.norm_p([c.get::<f64>("ord")], _));

    "cumsum": Element, ulps(8, 8).cancels(), |x; c| x.cumsum(c.int("axis"));
    "cumprod": Element, ulps(8, 16).complex(16, 32).gradient_cancels(), |x; c| x.cumprod(c.int("axis"));
    "recurrence": Differentiable, ulps(8, 16).cancels(), |x, a; c| x.recurrence(a, c.int("axis"));
    "recurrence_reverse": Differentiable, ulps(8, 16).cancels(), |x, a; c| x.recurrence_reverse(a, c.int("axis"));
    "softmax": Float, ulps(6, 4).gradient_cancels(), |x; c| x.softmax(c.int("axis"));
    "log_softmax": Float, ulps(4, 8).cancels(), |x; c| x.log_softmax(c.int("axis"));
    "sort": Ordered, EXACT, |x; c| x.sort(c.int("axis"));
    "sort_descending": Ordered, EXACT, |x; c| x.sort_descending(c.int("axis"));
    "topk": Ordered, EXACT, |x; c| x.topk(c.get("k"), c.int("axis"));

    "equal": Element, EXACT, |a, b| Tensor::new(a.equal(b));
    "allclose": Differentiable, EXACT, |a, b| Tensor::new(a.allclose(b, 0.1, 0.01));
}
