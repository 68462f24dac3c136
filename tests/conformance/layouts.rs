//! The same values, placed differently in memory.

use crate::values::{Value, Values, typed};
use tensor_core::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// Column-major.
    Transposed,
    /// Every other element of a buffer.
    Strided,
    /// In the middle of a buffer, off its alignment.
    Offset,
    /// With a gap after each row.
    Padded,
    /// With a stride of 0 along each axis where the values repeat.
    Broadcast,
}

impl Layout {
    pub fn place(self, values: &Values) -> AnyTensor {
        let (shape, rank) = (&values.shape[..], values.shape.len());
        let stored = |shape: Vec<usize>, elements| Values { dtype: values.dtype, shape, elements }.tensor();
        // What an op would show if it read between the elements.
        let filler = match values.dtype {
            dtype if dtype.is_complex() => Value::Complex(f64::NAN, f64::NAN),
            dtype if dtype.is_float() => Value::Float(f64::NAN),
            _ => Value::Integer(0x55),
        };
        macro_rules! view {
            ($buffer:expr, $($view:tt)*) => {{
                let buffer = $buffer;
                typed!(values.dtype, T: Element => buffer.downcast::<T>().unwrap().$($view)*.into())
            }};
        }
        match self {
            Layout::Transposed => {
                let order: Vec<usize> = (0..rank).rev().collect();
                let reversed: Vec<usize> = shape.iter().rev().copied().collect();
                let steps: Vec<usize> = strides(shape).into_iter().rev().collect();
                view!(values.pick(&positions(&reversed, &steps), &reversed).tensor(), permute(&order[..]))
            }
            Layout::Strided => {
                let elements = values.elements.iter().flat_map(|&x| [filler, x]).collect();
                view!(stored([shape, &[2]].concat(), elements), select(-1, 1))
            }
            Layout::Offset => {
                let count = values.elements.len();
                let elements = [&[filler; 3], &values.elements[..], &[filler]].concat();
                view!(stored(vec![count + 4], elements), narrow(0, 3, count).reshape(shape))
            }
            Layout::Padded if rank > 1 && !values.elements.is_empty() => {
                let width = shape[rank - 1];
                let elements = values.elements.chunks(width).flat_map(|row| [row, &[filler]].concat()).collect();
                view!(stored([&shape[..rank - 1], &[width + 1]].concat(), elements), narrow(-1, 0, width))
            }
            Layout::Broadcast => {
                let least = unrepeated(values);
                view!(values.pick(&positions(&least, &strides(shape)), &least).tensor(), expand(shape))
            }
            Layout::Contiguous | Layout::Padded => values.tensor(),
        }
    }
}

/// The shape with 1 for each axis along which the values repeat.
pub fn unrepeated(values: &Values) -> Vec<usize> {
    let repeats = |size: usize, step: usize| {
        let same = |(at, x): (usize, &Value)| (at / step).is_multiple_of(size) || x.is(values.elements[at - step]);
        !values.elements.is_empty() && values.elements.iter().enumerate().all(same)
    };
    let axes = values.shape.iter().zip(strides(&values.shape));
    axes.map(|(&size, step)| if repeats(size, step) { 1 } else { size }).collect()
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

/// The offset of each index of `shape`, in row-major order.
fn positions(shape: &[usize], steps: &[usize]) -> Vec<usize> {
    shape.iter().zip(steps).fold(vec![0], |starts, (&size, step)| {
        starts.iter().flat_map(|start| (0..size).map(move |i| start + i * step)).collect()
    })
}
