//! A tensor's `data`: little-endian bytes in a binary format, a flat list of values in a human-readable one.

use crate::backend::Device;
use std::fmt;

use num_complex::Complex;
use serde_core::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde_core::ser::{self, Serialize, Serializer};

use crate::io::swap_byte_order;
use crate::{AnyTensor, DType, Element, Tensor};

pub(super) struct DataOf<'a>(pub &'a AnyTensor);

impl Serialize for DataOf<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (tensor, dtype) = (self.0, self.0.dtype());
        if !serializer.is_human_readable() {
            let array = tensor.raw.read("serialize").host().map_err(ser::Error::custom)?;
            let bytes = array.bytes().expect("a contiguous array has bytes");
            if cfg!(target_endian = "little") {
                return serializer.serialize_bytes(bytes);
            }
            let mut bytes = bytes.to_vec();
            swap_byte_order(&mut bytes, dtype);
            return serializer.serialize_bytes(&bytes);
        }
        match dtype {
            DType::Bool => serializer.collect_seq(values::<bool>(tensor)),
            DType::UInt64 => serializer.collect_seq(values::<u64>(tensor)),
            DType::Float64 => serializer.collect_seq(values::<f64>(tensor).map(Float)),
            DType::Complex64 => serializer.collect_seq(values::<Complex<f32>>(tensor).map(parts)),
            DType::Complex128 => serializer.collect_seq(values::<Complex<f64>>(tensor).map(parts)),
            _ if dtype.is_float() => serializer.collect_seq(values::<f32>(tensor).map(Float)),
            _ => serializer.collect_seq(values::<i64>(tensor)),
        }
    }
}

fn values<T: Element>(tensor: &AnyTensor) -> std::vec::IntoIter<T> {
    tensor.to(Device::Cpu).cast::<T>().into_vec().into_iter()
}

fn parts<F>(value: Complex<F>) -> [Float<F>; 2] {
    [Float(value.re), Float(value.im)]
}

/// JSON has no infinity or NaN and would write `null`, so these become the strings `inf`, `-inf` and `NaN`.
struct Float<F>(F);

impl<F: Serialize + Copy + Into<f64>> Serialize for Float<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let wide: f64 = self.0.into();
        if wide.is_finite() { self.0.serialize(serializer) } else { serializer.collect_str(&wide) }
    }
}

/// Data whose dtype may not be known yet: fields can come in any order.
pub(super) enum Data {
    Bytes(Vec<u8>),
    Values(Vec<Datum>),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Datum {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Datum {
    fn real(self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            _ => None,
        }
    }

    fn complex(self) -> Option<Complex<f64>> {
        if let Self::Complex(re, im) = self { Some(Complex::new(re, im)) } else { self.real().map(Complex::from) }
    }

    fn integer<I: TryFrom<i128>>(self) -> Option<I> {
        if let Self::Integer(value) = self { value.try_into().ok() } else { None }
    }

    fn boolean(self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(value) } else { None }
    }
}

impl Data {
    pub(super) fn into_tensor(self, dtype: DType, shape: &[usize]) -> Result<AnyTensor, String> {
        let (found, unit, each) = match &self {
            Self::Bytes(bytes) => (bytes.len(), "bytes", dtype.size()),
            Self::Values(values) => (values.len(), "values", 1),
        };
        if shape.iter().try_fold(each, |count, &size| count.checked_mul(size)) != Some(found) {
            return Err(format!("{found} {unit} are not the data of a {dtype} tensor of shape {shape:?}"));
        }
        let values = match self {
            Self::Values(values) => values,
            Self::Bytes(bytes) => {
                let tensor = AnyTensor::from_bytes_with(dtype, shape, |buffer| {
                    buffer.copy_from_slice(&bytes);
                    if cfg!(target_endian = "big") {
                        swap_byte_order(buffer, dtype);
                    }
                    Ok(())
                });
                return tensor.map_err(|error| error.to_string());
            }
        };
        match dtype {
            DType::Bool => build(&values, Datum::boolean, dtype, shape),
            DType::UInt64 => build(&values, Datum::integer::<u64>, dtype, shape),
            _ if dtype.is_complex() => build(&values, Datum::complex, dtype, shape),
            _ if dtype.is_float() => build(&values, Datum::real, dtype, shape),
            _ => build(&values, Datum::integer::<i64>, dtype, shape),
        }
    }
}

/// Goes through `Wide`, the widest type of the dtype's kind, and refuses a value that does not fit the dtype.
fn build<Wide: Element + Survives>(
    values: &[Datum],
    widen: fn(Datum) -> Option<Wide>,
    dtype: DType,
    shape: &[usize],
) -> Result<AnyTensor, String> {
    let misfit = |at: usize| format!("element {at}, {:?}, does not fit {dtype}", values[at]);
    let wide = values.iter().enumerate().map(|(at, &value)| widen(value).ok_or_else(|| misfit(at)));
    let wide = wide.collect::<Result<_, _>>()?;
    let wide = Device::Cpu.scope(|| Tensor::try_from_vec(wide, shape)).map_err(|error| error.to_string())?;
    let tensor = AnyTensor::from(wide.clone()).to_dtype(dtype);
    let mut pairs = wide.into_vec().into_iter().zip(self::values::<Wide>(&tensor));
    pairs.position(|(before, after)| !before.survives(after)).map_or(Ok(tensor), |at| Err(misfit(at)))
}

/// Whether a value came back well enough from a narrower type: integers unchanged, floats still finite.
trait Survives: Sized + PartialEq {
    fn survives(self, after: Self) -> bool {
        self == after
    }
}

impl Survives for bool {}
impl Survives for u64 {}
impl Survives for i64 {}

impl Survives for f64 {
    fn survives(self, after: Self) -> bool {
        self.is_finite() == after.is_finite()
    }
}

impl Survives for Complex<f64> {
    fn survives(self, after: Self) -> bool {
        self.re.survives(after.re) && self.im.survives(after.im)
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // `any`, because serde's buffering for flattened structs claims to be human-readable even when it holds bytes.
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(DataVisitor)
        } else {
            deserializer.deserialize_byte_buf(DataVisitor)
        }
    }
}

struct DataVisitor;

impl<'de> Visitor<'de> for DataVisitor {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a flat list of values, or bytes")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Data, E> {
        Ok(Data::Bytes(bytes.to_vec()))
    }

    fn visit_byte_buf<E>(self, bytes: Vec<u8>) -> Result<Data, E> {
        Ok(Data::Bytes(bytes))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Data, A::Error> {
        std::iter::from_fn(|| values.next_element().transpose()).collect::<Result<_, _>>().map(Data::Values)
    }
}

impl<'de> Deserialize<'de> for Datum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Datum;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a bool, \"inf\", \"-inf\", \"NaN\" or a pair of a real and an imaginary part")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Datum, E> {
        Ok(Datum::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Datum, E> {
        Ok(Datum::Integer(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Datum, E> {
        Ok(Datum::Integer(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Datum, E> {
        Ok(Datum::Float(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Datum, E> {
        match text {
            "inf" => Ok(Datum::Float(f64::INFINITY)),
            "-inf" => Ok(Datum::Float(f64::NEG_INFINITY)),
            "NaN" => Ok(Datum::Float(f64::NAN)),
            _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Datum, A::Error> {
        let mut part = || {
            let part = parts.next_element::<Datum>()?.and_then(Datum::real);
            part.ok_or_else(|| <A::Error as de::Error>::invalid_value(de::Unexpected::Seq, &self))
        };
        Ok(Datum::Complex(part()?, part()?))
    }
}
