//! The models in `tests/fixtures/onnx`, and what ONNX Runtime made of them. `scripts/record_onnx.py` wrote both.

use std::path::{Path, PathBuf};
use tensor_core::jit::Program;
use tensor_core::{io, prelude::*};

pub fn model(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/onnx/{name}.onnx"))
}

pub fn models() -> Vec<PathBuf> {
    let all = std::fs::read_dir(model("any").parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(all.filter(|path| path.extension().is_some_and(|end| end == "onnx")));
    paths.sort();
    paths
}

/// The recorded tensors whose names start with `prefix`, without it.
pub fn recorded(model: &Path, prefix: &str, device: Device) -> TensorMap {
    let all = io::load(model.with_extension("safetensors")).unwrap();
    all.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?, tensor.to(device)))).collect()
}

/// Integers must be equal, and floats within `tolerance` of the tensor's greatest.
#[track_caller]
pub fn assert_agree(actual: &TensorMap, expected: &TensorMap, tolerance: f64, case: &str) {
    for (name, expected) in expected {
        let (actual, case) = (actual[name].to(Device::Cpu), format!("{name} of {case}"));
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{case}");
        let [ours, theirs] = [&actual, expected].map(|tensor| tensor.cast::<f64>().to_vec());
        let greatest = theirs.iter().fold(1e-3, |most: f64, value| most.max(value.abs()));
        let bound = if expected.dtype().is_float() { tolerance * greatest } else { 0.0 };
        assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= bound), "{case}: {ours:?} for {theirs:?}");
    }
}

/// Each input comes three times: it runs eagerly, is traced, and then runs fused.
pub fn assert_matches_recording(program: &Program, model: &Path, device: Device) {
    // A value that lies near the middle of two codes may get the other one, which is a step of 1 in 255.
    let tolerance = if model.to_str().unwrap().ends_with("bytes.onnx") { 1e-2 } else { 1e-5 };
    for round in 0..3 {
        for run in 0.. {
            let [inputs, expected] = ["in", "out"].map(|side| recorded(model, &format!("{run}/{side}/"), device));
            if run > 0 && inputs.is_empty() {
                break;
            }
            let case = format!("run {run} of {} in round {round}", model.display());
            let outputs = program.run_named(&inputs).unwrap_or_else(|error| panic!("{case}: {error}"));
            assert_agree(&outputs, &expected, tolerance, &case);
        }
    }
}
