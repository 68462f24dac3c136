//! Deterministic constructors, and casts.

use crate::compare::{EXACT, ulps};
use crate::row::rows;
use tensor_core::{Float as Part, prelude::*};

rows! {
    "zeros": Element, EXACT, |; c| Tensor::<T>::zeros(c.list("size"));
    "ones": Element, EXACT, |; c| Tensor::<T>::ones(c.list("size"));
    "full": Element, EXACT, |; c| Tensor::<T>::full(c.list("size"), c.get::<f64>("fill_value"));
    "arange": Real, ulps(1, 0), |; c| Tensor::<T>::arange(c.get::<f64>("start"), c.get::<f64>("end"), c.get::<f64>("step"));
    "linspace": Number, ulps(1, 0).cancels(), |; c| {
        Tensor::<T>::linspace(c.get::<f64>("start"), c.get::<f64>("end"), c.get("steps"))
    };
    "eye": Element, EXACT, |; c| Tensor::<T>::eye(c.get("n"));
    "zeros_like": Element, EXACT, |x| x.zeros_like();
    "ones_like": Element, EXACT, |x| x.ones_like();
    "full_like": Element, EXACT, |x| x.full_like(7);
    "full_like_as": Element, EXACT, |x| x.full_like_as::<f64>(0.1);

    "cast": Element, EXACT, |x; c| typed!(c.get::<DType>("to"), U: Element => AnyTensor::from(x.cast::<U>()));
    "cast_saturating": Element, EXACT, |x; c| {
        typed!(c.get::<DType>("to"), U: Element => AnyTensor::from(x.cast_saturating::<U>()))
    };
    "cast_checked": Element, EXACT, |x; c| match c.get("to") {
        DType::Bool => x.cast_checked::<bool>().map(AnyTensor::from),
        DType::UInt8 => x.cast_checked::<u8>().map(AnyTensor::from),
        DType::Int8 => x.cast_checked::<i8>().map(AnyTensor::from),
        _ => x.cast_checked::<f64>().map(AnyTensor::from),
    }
    .unwrap_or_else(|error| panic!("{error}"));
    "bitcast": Part, EXACT, |x| match T::DTYPE {
        DType::Float32 => AnyTensor::from(x.float().bitcast::<i32>()),
        _ => AnyTensor::from(x.double().bitcast::<i64>()),
    };
}
