//! Each op as a saved program, against its own eager results on other values and sizes.
//!
//! If `TENSOR_CORE_ONNX_DIR` names a folder, every real dtype is checked, and the programs stay there for
//! `scripts/check_onnx.py`.

#[allow(dead_code, unused_macros, reason = "shared with the static mode tests")]
#[path = "../jit/harness.rs"]
mod programs;

use crate::fixture::Case;
use crate::harness::{CASES, Outcome, caught, check_each};
use crate::row::Row;
use crate::values::{Values, typed};
use programs::Saved;
use tensor_core::{jit, prelude::*};

/// They read values or bits.
const UNTRACEABLE: [&str; 8] =
    ["bitcast", "cast_checked", "equal", "allclose", "bincount", "bincount_with", "histc", "repeat_interleave_with"];
/// The size of an axis decides how many results they have, or of which rank.
const NEED_SIZES: [&str; 6] = ["unstack", "split", "chunk", "squeeze", "slice_assign", "cov"];
/// They need the sizes of a kernel, of heads, of groups, of steps, or of an axis that they halve.
const NEED_SETTINGS: [&str; 8] = [
    "grouped_matmul",
    "nn.ctc_loss",
    "nn.conv_transpose1d",
    "nn.conv_transpose2d",
    "nn.conv3d",
    "nn.scaled_dot_product_attention",
    "fft.fftshift",
    "fft.ifftshift",
];

#[test]
fn as_saved_programs() {
    let every_dtype = std::env::var_os("TENSOR_CORE_ONNX_DIR").is_some();
    check_each(|row, case| {
        let usual = matches!(case.dtype, DType::Bool | DType::Int16 | DType::Float32);
        if !(is_real(case) && (usual || every_dtype)) {
            return Ok(());
        }
        // One program serves all the cases that differ only in values and sizes. The first is its example.
        let cases = &CASES[row.name];
        let group: Vec<_> = (0..cases.len()).filter(|&i| is_real(&cases[i]) && alike(&cases[i], case)).collect();
        if !std::ptr::eq(&cases[group[0]], case) {
            return Ok(());
        }
        let name = format!("{}-{}-{}", row.name.replace('/', "."), case.dtype, group[0]);
        check(row, &name, &group.iter().map(|&i| &cases[i]).collect::<Vec<_>>())
    });
}

fn is_real(case: &Case) -> bool {
    let mut dtypes =
        case.inputs.iter().chain(case.outputs.iter().map(|output| &output.values)).map(|values| values.dtype);
    !(case.refused || case.inputs.is_empty() || case.outputs.is_empty() || dtypes.any(DType::is_complex))
}

fn alike(a: &Case, b: &Case) -> bool {
    let signature = |case: &Case| case.inputs.iter().map(|input| (input.dtype, input.shape.len())).collect::<Vec<_>>();
    a.dtype == b.dtype && a.settings == b.settings && signature(a) == signature(b)
}

fn check(row: &Row, name: &str, cases: &[&Case]) -> Outcome {
    let example = cases[0];
    let trace = |free| typed!(example.dtype, T: Element => trace::<T>(row, example, free));
    let is_placeholder = row.op() == "cat" && example.inputs.iter().any(|input| input.shape == [0]);
    let (program, free) = match trace(true) {
        Err(_) if UNTRACEABLE.contains(&row.op()) => return Ok(()),
        Err(_) if NEED_SIZES.contains(&row.op()) || NEED_SETTINGS.contains(&row.op()) || is_placeholder => {
            (trace(false), false)
        }
        // ONNX has no solvers, and no complex numbers for a transform.
        Err(error) if ["linalg.", "fft."].iter().any(|module| row.name.starts_with(module)) => {
            let name = row.op().split_once('.').unwrap().1;
            return if error.to_string().contains(&format!("`{name}`")) { Ok(()) } else { Err(error.to_string()) };
        }
        program => (program, true),
    };
    let mut saved = Saved::new(name, program.map_err(|error| error.to_string())?)?;
    let same_sizes = |case: &Case| case.inputs.iter().zip(&example.inputs).all(|(a, b)| a.shape == b.shape);
    for case in cases.iter().filter(|case| free || same_sizes(case)) {
        saved.check(&arguments(case, &case.tensors()), &row.run(case, &case.tensors()))?;
    }
    let others: Vec<_> = example.inputs.iter().map(|input| reversed(input, if free { 2 } else { 1 })).collect();
    // The settings may not suit the other sizes.
    caught(|| row.run(example, &others)).map_or(Ok(()), |eager| saved.check(&arguments(example, &others), &eager))
}

/// The elements backwards, with the first axis `times` as long.
fn reversed(values: &Values, times: usize) -> AnyTensor {
    let mut shape = values.shape.clone();
    shape.iter_mut().take(1).for_each(|size| *size *= times);
    let positions: Vec<_> = (0..values.elements.len()).rev().cycle().take(shape.iter().product()).collect();
    values.pick(&positions, &shape).tensor()
}

/// `trace` wants its dtypes in types, so every program has the same inputs, and uses those that it needs.
fn slots(case: &Case) -> ([DType; 7], Vec<usize>) {
    let dtypes = [case.dtype, case.dtype, case.dtype, case.dtype, DType::Bool, DType::Int64, DType::Float64];
    let mut taken = Vec::new();
    for input in &case.inputs {
        taken.push((0..dtypes.len()).find(|slot| dtypes[*slot] == input.dtype && !taken.contains(slot)).unwrap());
    }
    (dtypes, taken)
}

fn arguments(case: &Case, inputs: &[AnyTensor]) -> [AnyTensor; 7] {
    let (dtypes, taken) = slots(case);
    let mut all = dtypes.map(|dtype| AnyTensor::from(Tensor::new(false)).to_dtype(dtype));
    taken.into_iter().zip(inputs).for_each(|(slot, input)| all[slot] = input.clone());
    all
}

fn input<T: Element>(example: &AnyTensor, free: bool) -> jit::Input<T> {
    let axes = if free { example.shape().len() } else { 0 };
    (0..axes).fold(jit::Input::new(&example.downcast().unwrap()), jit::Input::free)
}

fn trace<T: Element>(row: &Row, case: &Case, free: bool) -> tensor_core::Result<jit::Program> {
    let all = arguments(case, &case.tensors());
    let own = |slot: usize| input::<T>(&all[slot], free);
    let inputs = (
        own(0),
        own(1),
        own(2),
        own(3),
        input::<bool>(&all[4], free),
        input::<i64>(&all[5], free),
        input::<f64>(&all[6], free),
    );
    jit::trace(inputs, |a, b, c, d, mask, index, wide| {
        let all: [AnyTensor; 7] = [a.into(), b.into(), c.into(), d.into(), mask.into(), index.into(), wide.into()];
        row.run(case, &slots(case).1.into_iter().map(|slot| all[slot].clone()).collect::<Vec<_>>())
    })
}
