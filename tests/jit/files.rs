//! Saving, loading and running programs, with good input and bad.

use crate::any;
use crate::harness::{Saved, scratch};
use std::fs;
use tensor_core::{ErrorKind, jit, prelude::*};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/jit");

#[to_static]
fn lookup(ids: &Tensor<i64>, limit: &Tensor<f32>) -> (Tensor<f32>, Tensor<i64>) {
    let table = Tensor::<f32>::new([[1.0, -2.0], [3.0, 4.0], [-5.0, 6.0]]);
    let (mut rows, mut halvings) = (table.index_select(0, ids).relu(), Tensor::new(0));
    while rows.sum(..).gt(limit).item() {
        rows = rows.matmul(Tensor::new([[0.5, 0.0], [0.0, 0.5]]));
        halvings += 1;
    }
    (rows, halvings)
}
const LOOKUP_LINE: u32 = line!() - 7;

fn program() -> jit::Program {
    let ids = jit::Input::new(&Tensor::new([0, 1])).free(0).name("token ids");
    let program = jit::trace((ids, jit::Input::new(&Tensor::new(5.0)).name("t1")), lookup).unwrap();
    program.with_output_names(["rows", "100%"]).unwrap()
}

fn check_lookup(program: &jit::Program) {
    let outputs = program.run(&any![Tensor::new([2i64, 1, 1]), Tensor::new(6f32)]).unwrap();
    assert_eq!(outputs[0].cast::<f32>().to_vec(), [0.0, 1.5, 0.75, 1.0, 0.75, 1.0]);
    assert_eq!(outputs[1].cast::<i64>().item(), 2);
    assert!(program.input_names().chain(program.output_names()).eq(["token ids", "t1", "rows", "100%"]));
}

fn saved_bytes(name: &str) -> Vec<u8> {
    let path = scratch(name);
    program().save(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();
    bytes
}

fn load_bytes(name: &str, bytes: &[u8]) -> tensor_core::Result<jit::Program> {
    let path = scratch(name);
    fs::write(&path, bytes).unwrap();
    let loaded = jit::Program::load(&path);
    fs::remove_file(path).unwrap();
    loaded
}

fn replaced(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    let at = bytes.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
    [&bytes[..at], to.as_bytes(), &bytes[at + from.len()..]].concat()
}

#[test]
fn names_and_origins_survive_a_file() {
    let loaded = load_bytes("names.onnx", &saved_bytes("names.onnx")).unwrap();
    check_lookup(&loaded);
    let error = loaded.run(&any![Tensor::new([3i64]), Tensor::new(6f32)]).unwrap_err();
    let expected = format!("index_select at {}:{LOOKUP_LINE}:43: index 3 is out of range", file!());
    assert!(error.to_string().starts_with(&expected) && error.kind() == ErrorKind::Index, "{error}");

    let (ids, limit) = (Tensor::new([1, 2, 0]), Tensor::new(0.5));
    let (rows, halvings) = lookup(&ids, &limit);
    Saved::new("names", loaded).unwrap().check(&any![ids, limit], &any![rows, halvings]).unwrap();
}

#[test]
fn saving_is_repeatable() {
    let (bytes, path) = (saved_bytes("first.onnx"), scratch("again.onnx"));
    load_bytes("first.onnx", &bytes).unwrap().save(&path).unwrap();
    assert!(bytes == fs::read(&path).unwrap() && bytes == saved_bytes("second.onnx"));
    fs::remove_file(path).unwrap();
}

/// The fixture is what version 0.1.0 saved for `program()`. Never write it again: users have such files.
#[test]
fn a_file_of_format_1_still_loads() {
    check_lookup(&jit::Program::load(format!("{FIXTURES}/format-1.onnx")).unwrap());
}

#[test]
fn wrong_inputs_are_named() {
    let (program, ids, limit) = (program(), Tensor::new([0i64]), Tensor::new(1f32));
    for (inputs, words) in [
        (any![ids], "takes 2 inputs (token ids, t1), but got 1"),
        (any![ids, limit.double()], "input 1 (\"t1\") has dtype float64, but the program takes float32[]"),
        (any![ids.unsqueeze(0), limit], "input 0 (\"token ids\") has shape [1, 1], but the program takes int64[?]"),
    ] {
        let message = program.run(&inputs).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn free_sizes_that_do_not_go_together_name_the_op() {
    let input = || jit::Input::new(&Tensor::<f32>::ones([2])).free(0);
    let (line, program) = (line!(), jit::trace((input(), input()), |a, b| a + b).unwrap());
    let message = program.run(&any![Tensor::<f32>::ones([2]), Tensor::<f32>::ones([3])]).unwrap_err().to_string();
    assert!(message.starts_with(&format!("add at {}:{line}:", file!())) && message.contains("[3]"), "{message}");
}

#[test]
fn damage_never_goes_unnoticed() {
    let bytes = saved_bytes("damaged.onnx");
    for len in (0..bytes.len()).step_by(37).chain([bytes.len() - 1]) {
        let message = load_bytes("cut.onnx", &bytes[..len]).unwrap_err().to_string();
        assert!(message.contains("cut.onnx"), "{message}");
    }
    for at in (0..bytes.len()).step_by(7) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        // Only what says nothing about the program, such as the producer's name, may change.
        if let Ok(loaded) = load_bytes("flipped.onnx", &flipped) {
            assert_eq!(loaded.to_string(), program().to_string());
            check_lookup(&loaded);
        }
    }
}

#[test]
fn bad_files_say_what_is_wrong() {
    let bytes = saved_bytes("bad.onnx");
    for (file, words) in [
        (replaced(&bytes, "MatMul", "Einsum"), "op \"Einsum\""),
        (replaced(&bytes, "Matmul", "Matpow"), "op \"Matpow\""),
        (replaced(&bytes, "\x03Add", "\x03Sub"), "edited"),
        (replaced(&bytes, "format\x12\x011", "format\x12\x012"), "format \"2\""),
        (replaced(&bytes, "tensor_core.program", "someone_else.writes"), "Program::save"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        (b"\x3a\xff\xff\xff\xff\xff\xff\xff\x7f".to_vec(), "truncated"),
        (Vec::new(), "no graph"),
    ] {
        let error = load_bytes("bad.onnx", &file).unwrap_err();
        assert!(error.to_string().contains(words) && error.kind() == ErrorKind::Format, "{words}: {error}");
    }
    assert_eq!(jit::Program::load(scratch("missing.onnx")).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
#[cfg(not(feature = "onnx"))]
fn somebody_elses_file_is_named_as_that_whatever_its_ops() {
    // A model whose graph has one node.
    for file in [&b"\x08\x0a\x3a\x08\x0a\x06\x22\x04Relu"[..], b"\x08\x0a\x3a\x08\x0a\x06\x22\x04Gemm"] {
        let message = load_bytes("foreign.onnx", file).unwrap_err().to_string();
        assert!(message.contains("feature `onnx`") && !message.contains("version"), "{message}");
    }
}

#[test]
fn complex_arithmetic_runs_but_is_not_saved() {
    let input = jit::Input::new(&Tensor::<f32>::ones([2]));
    let (line, program) = (line!(), jit::trace(input, |x| (x.cfloat() * Complex::new(0f32, 2.0)).imag()).unwrap());
    assert_eq!(program.run(&any![Tensor::new([1f32, 3.0])]).unwrap()[0].cast::<f32>().to_vec(), [2.0, 6.0]);

    let path = scratch("complex.onnx");
    fs::write(&path, "kept").unwrap();
    let message = program.save(&path).unwrap_err().to_string();
    assert!(message.contains(&format!("cast at {}:{line}:", file!())) && message.contains("complex"), "{message}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "kept");
    fs::remove_file(path).unwrap();
}

#[test]
fn a_program_runs_on_many_threads_and_leaves_its_inputs_alone() {
    let program = jit::trace(jit::Input::new(&Tensor::<f32>::ones([3])), |x| (x + 1) * 2).unwrap();
    let inputs = any![Tensor::new([1f32, 2.0, 3.0])];
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(program.run(&inputs).unwrap()[0].cast::<f32>().to_vec(), [4.0, 6.0, 8.0]));
        }
    });
    assert_eq!(inputs[0].cast::<f32>().to_vec(), [1.0, 2.0, 3.0]);
}

#[test]
fn a_long_program_needs_no_deep_stack() {
    let chain = |x: &Tensor<i64>| (0..20_000).fold(x.clone(), |x, _| x + 1);
    let program = jit::trace(jit::Input::new(&Tensor::new(0)), chain).unwrap();
    assert_eq!(program.run(&any![Tensor::new(5i64)]).unwrap()[0].cast::<i64>().item(), 20_005);
}
