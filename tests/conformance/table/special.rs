//! Special functions, and the elementwise ops that guard an edge case.

use crate::compare::{EXACT, ulps};
use crate::row::rows;
use tensor_core::prelude::*;

rows! {
    "erfc": Float, ulps(8, 8).gradient_cancels(), |x| x.erfc();
    "erfinv": Float, ulps(4, 64), |x| x.erfinv();
    "lgamma": Float, ulps(8, 16).cancels(), |x| x.lgamma();
    "digamma": Float, ulps(16, 16).cancels(), |x| x.digamma();
    "exp2": Float, ulps(2, 4), |x| x.exp2();
    "logsigmoid": Float, ulps(4, 4), |x| x.logsigmoid();
    "hardsigmoid": Float, ulps(1, 1), |x| x.hardsigmoid();
    "hardswish": Float, ulps(1, 2).gradient_cancels(), |x| x.hardswish();
    "logaddexp": Float, ulps(4, 4).cancels(), |a, b| a.logaddexp(b);
    "logaddexp/number": Float, ulps(4, 4).cancels(), |a; c| a.logaddexp(c.number::<T>("n"));
    "hypot": Float, ulps(2, 4), |a, b| a.hypot(b);
    "hypot/number": Float, ulps(2, 4), |a; c| a.hypot(c.number::<T>("n"));
    "copysign": Float, EXACT, |a, b| a.copysign(b);
    "copysign/number": Float, EXACT, |a; c| a.copysign(c.number::<T>("n"));
    "xlogy": Float, ulps(4, 4), |a, b| a.xlogy(b);
    "xlogy/number": Float, ulps(4, 4), |a; c| a.xlogy(c.number::<T>("n"));
    "fmod": Real, EXACT, |a, b| a.fmod(b);
    "isclose": Differentiable, EXACT, |a, b| a.isclose(b, 0.1, 0.01);
    "rpow": Number, ulps(2, 4).complex(32, 32), |x; c| x.rpow(c.number::<T>("n"));
}
