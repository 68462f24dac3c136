//! Compares a program, before and after saving, with eager results. If `TENSOR_CORE_ONNX_DIR` names
//! a folder, each program and its cases stay there for `scripts/check_onnx.py`.

use std::path::PathBuf;
use tensor_core::{jit, prelude::*};

/// The tensors as a program takes and returns them.
#[macro_export]
macro_rules! any {
    ($($tensor:expr),* $(,)?) => { Vec::from([$(AnyTensor::from($tensor.clone())),*]) };
}

pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()))
}

pub struct Saved {
    name: String,
    traced: jit::Program,
    reloaded: jit::Program,
    export: Option<PathBuf>,
    cases: usize,
}

impl Saved {
    pub fn new(name: &str, traced: jit::Program) -> Result<Self, String> {
        let export = std::env::var_os("TENSOR_CORE_ONNX_DIR").map(|folder| PathBuf::from(folder).join(name));
        let path = export.as_ref().map_or_else(|| scratch(&format!("{name}.onnx")), |at| at.join("program.onnx"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        traced.save(&path).map_err(|error| format!("{name}: {error}"))?;
        let reloaded = jit::Program::load(&path).map_err(|error| format!("{name}: {error}"))?;
        if export.is_none() {
            std::fs::remove_file(&path).unwrap();
        }
        if reloaded.to_string() != traced.to_string() {
            return Err(format!("{name}: saved\n{traced}\nand loaded\n{reloaded}"));
        }
        Ok(Self { name: name.into(), traced, reloaded, export, cases: 0 })
    }

    pub fn check(&mut self, inputs: &[AnyTensor], eager: &[AnyTensor]) -> Result<(), String> {
        for (stage, program) in [("traced", &self.traced), ("reloaded", &self.reloaded)] {
            let context = |what: String| format!("{}, {stage}, case {}: {what}", self.name, self.cases);
            let outputs = program.run(inputs).map_err(|error| context(error.to_string()))?;
            if outputs.len() != eager.len() {
                return Err(context(format!("{} outputs, not {}", outputs.len(), eager.len())));
            }
            if let Some((got, wanted)) = outputs.iter().zip(eager).find(|(got, wanted)| !same(got, wanted)) {
                return Err(context(format!("got {got}\nwanted {wanted}")));
            }
        }
        if let Some(folder) = &self.export {
            let mut case = TensorMap::new();
            let names = self.traced.input_names().chain(self.traced.output_names());
            for (name, tensor) in names.zip(inputs.iter().chain(eager)) {
                let numpy_lacks = matches!(tensor.dtype(), DType::BFloat16 | DType::Float8E4M3 | DType::Float8E5M2);
                let dtype = if numpy_lacks { DType::Float32 } else { tensor.dtype() };
                case.insert(name, tensor.to_dtype(dtype));
            }
            tensor_core::io::save(folder.join(format!("{}.npz", self.cases)), &case).unwrap();
        }
        self.cases += 1;
        Ok(())
    }
}

/// Floats may differ in their last digits, as a user's op runs from its formula once it is reloaded.
fn same(got: &AnyTensor, wanted: &AnyTensor) -> bool {
    let tolerance = match wanted.dtype() {
        _ if (got.dtype(), got.shape()) != (wanted.dtype(), wanted.shape()) => return false,
        DType::Float64 => 1e-13,
        DType::Float32 => 2e-6,
        dtype if dtype.is_float() => 0.0,
        _ => return got.cast::<i64>().to_vec() == wanted.cast::<i64>().to_vec(),
    };
    let close = |(a, b): (f64, f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0))
    };
    got.cast::<f64>().to_vec().into_iter().zip(wanted.cast::<f64>().to_vec()).all(close)
}

/// Traces `function` on each of `cases` in turn, with `free` axes, and runs it on all of them.
#[track_caller]
pub fn agree<T: Element>(
    name: &str,
    free: &[usize],
    cases: &[Tensor<T>],
    function: &dyn Fn(&Tensor<T>) -> Vec<AnyTensor>,
) {
    for (i, example) in cases.iter().enumerate() {
        let input = free.iter().fold(jit::Input::new(example), |input, &axis| input.free(axis));
        let program = jit::trace(input, function).unwrap_or_else(|error| panic!("{name}, example {i}: {error}"));
        let mut saved = Saved::new(&format!("{name}-{i}"), program).unwrap_or_else(|error| panic!("{error}"));
        for case in cases {
            saved.check(&any![case], &function(case)).unwrap_or_else(|error| panic!("{error}"));
        }
    }
}
