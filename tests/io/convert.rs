//! The `convert` example, run in this process.

use std::fs;
use std::path::Path;

use tensor_core::io;
use tensor_core::prelude::*;

use crate::support::*;

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/convert.rs"]
mod example;

fn run(paths: &[&Path], options: &str) -> std::result::Result<String, String> {
    let arguments = paths.iter().map(|path| path.as_os_str()).chain(options.split_whitespace().map(AsRef::as_ref));
    let mut out = Vec::new();
    let arguments = clap::Parser::try_parse_from(["convert".as_ref()].into_iter().chain(arguments));
    example::run(arguments.map_err(|error| error.to_string())?, &mut out).map_err(|error| error.to_string())?;
    Ok(String::from_utf8(out).unwrap())
}

fn checkpoint() -> TensorMap {
    let mut tensors = TensorMap::from([
        ("dense.weight", Tensor::<f32>::new([1026.5, 1e-10, 65520.0, -1e9, f32::INFINITY, f32::NAN])),
        ("norm.weight", Tensor::new([0.1])),
        ("dense.bias", Tensor::new([0.1])),
        ("nothing", Tensor::zeros([0, 3])),
    ]);
    tensors.insert("steps", Tensor::new([i64::MAX]));
    tensors.metadata_mut().insert("format".into(), "pt".into());
    tensors
}

#[test]
fn casts_floats_in_place_and_reports_the_losses() {
    for name in ["x.safetensors", "x.npz", "x.safetensors.index.json"] {
        let scratch = Scratch::new();
        let path = scratch.path(name);
        io::save(&path, &checkpoint()).unwrap();
        let report = run(&[&path, &path], "--to f16 --keep norm --keep *.bias --max-shard-size 16").unwrap();

        let mut expected = checkpoint();
        let rounded = [1026.0, 0.0, f32::INFINITY, f32::NEG_INFINITY, f32::INFINITY, f32::NAN];
        expected.insert("dense.weight", Tensor::new(rounded.map(f16::from_f32)));
        expected.insert("nothing", Tensor::<f16>::zeros([0, 3]));
        assert_same(&io::load(&path).unwrap(), &expected);
        for line in [
            "cast 2 to float16, kept 3 unchanged",
            "worst rounding error: 5.000e-1 in \"dense.weight\"",
            "underflow: 1 value became zero",
            "overflow: 2 values in \"dense.weight\"",
        ] {
            assert!(report.contains(line), "{report}");
        }
    }
}

#[test]
fn a_tensor_of_several_blocks_keeps_its_order() {
    let scratch = Scratch::new();
    let (input, output) = (scratch.path("x.npy"), scratch.path("y.npz"));
    let values = || (0..150_000).map(f64::from);
    io::save(&input, &[("x", Tensor::from_vec(values().collect(), [3, 50_000]))].into()).unwrap();
    assert!(run(&[&input, &output], "--to f32").unwrap().ends_with("worst rounding error: 0\noverflow: none\n"));
    let cast = io::load(output).unwrap().get::<f32>("x").unwrap();
    assert!(cast.shape() == [3, 50_000] && cast.into_vec().into_iter().map(f64::from).eq(values()));
}

#[test]
fn lists_a_file_when_given_no_output() {
    let scratch = Scratch::new();
    let records = [record(r"\u001b[2J", "U8", "2", [0, 2]), record("w", "F8_E8M0", "1,1", [2, 3])];
    let listing = run(&[&scratch.write("x", safetensors_of(&records, &[0; 3]))], "").unwrap();
    let lines: Vec<_> = listing.lines().collect();
    assert_eq!(lines[..2], [r"\u{1b}[2J  uint8       [2]", "w          F8_E8M0     [1, 1]  (dtype not supported)"]);
}

#[test]
fn a_mistake_in_the_arguments_changes_nothing() {
    let scratch = Scratch::new();
    let path = scratch.path("x.npz");
    io::save(&path, &checkpoint()).unwrap();
    let before = fs::read(&path).unwrap();
    for (options, cause) in [
        ("--to f16 --keep nrom", "matches no tensor"),
        ("--to int8", "not int8"),
        ("--to float12", "float12"),
        ("--to bf16", "no bfloat16"),
        ("--max-shard-size lots", "such as 500MB"),
        ("--fast", "Usage"),
    ] {
        assert_fails(run(&[&path, &path], options), &[cause]);
    }
    assert_fails(run(&[&path], "--to f16"), &["required", "<OUTPUT>"]);
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn converts_pickles_and_gguf_files() {
    let scratch = Scratch::new();
    let output = scratch.path("x.safetensors");
    for name in ["torch/views.pt", "torch/nested_older.pt", "paddle/nested_2.pdopt", "gguf/quantized.gguf"] {
        run(&[&fixture(name), &output], "--to f64").unwrap();
        let mut expected = io::load(fixture(name)).unwrap();
        for (_, tensor) in expected.iter_mut().filter(|(_, tensor)| tensor.dtype().is_float()) {
            *tensor = tensor.to_dtype(DType::Float64);
        }
        assert_same(&io::load(&output).unwrap(), &expected);
    }
}

#[test]
fn casts_to_float8_and_back_and_reports_what_saturates() {
    let scratch = Scratch::new();
    let path = scratch.path("x.safetensors");
    io::save(&path, &[("w", Tensor::<f32>::new([1.3, 460.0, -1e6, 0.0009]))].into()).unwrap();
    let report = run(&[&path, &path], "--to float8_e4m3fn").unwrap();
    assert!(report.contains("1 value became zero") && report.contains("1 value in \"w\" became ±448"), "{report}");
    assert!(run(&[&path, &path], "--to f8e5m2").unwrap().ends_with("overflow: none\n"));
    run(&[&path, &path], "--to f32").unwrap();
    assert_eq!(io::load(&path).unwrap().get::<f32>("w").unwrap().to_vec(), [1.25, 448.0, -448.0, 0.0]);
}

#[test]
fn a_listing_names_quantized_kinds_and_shortens_long_metadata() {
    assert!(run(&[&fixture("gguf/quantized.gguf")], "").unwrap().contains("Q6_K  Q6_K        [2, 256]"));
    let (scratch, mut tensors) = (Scratch::new(), checkpoint());
    tensors.metadata_mut().insert("words".into(), "€".repeat(100_000));
    io::save(scratch.path("x.safetensors"), &tensors).unwrap();
    let listing = run(&[&scratch.path("x.safetensors")], "").unwrap();
    assert!(listing.len() < 2000 && listing.contains("€\".. (300.00 kB)"), "{listing}");
}
