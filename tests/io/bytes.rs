//! Loading from bytes and saving to them.

use crate::support::{Scratch, assert_fails, assert_same, describe, fixture, sample, samples_without};
use std::fs;
use tensor_core::io::{self, Format, Reader, SaveOptions};
use tensor_core::prelude::*;

#[test]
fn bytes_load_as_their_file_does() {
    let names = ["all.safetensors", "float8.safetensors", "deflated.npz", "zip64.npz", "torch.pt", "torch_legacy.pt"];
    for path in names.map(fixture) {
        assert_same(&io::from_bytes(&fs::read(&path).unwrap()).unwrap(), &io::load(&path).unwrap());
    }
    let lone = io::from_bytes(include_bytes!("../fixtures/io/int8.npy")).unwrap();
    assert_eq!(describe(&lone["tensor"]), describe(&sample(DType::Int8)));

    let reader = Reader::from_bytes(include_bytes!("../fixtures/io/all.safetensors")).unwrap();
    assert_eq!(describe(&reader.read("bfloat16").unwrap()), describe(&sample(DType::BFloat16)));
}

#[test]
fn saved_bytes_are_those_of_the_file() {
    let scratch = Scratch::new();
    let one = TensorMap::from_iter([("x", Tensor::<f32>::arange(0, 6, 1).reshape([2, 3]).t())]);
    let cases = [
        ("a.safetensors", Format::Safetensors, samples_without(DType::Complex128)),
        ("a.npz", Format::Npz, samples_without(DType::BFloat16)),
        ("a.npy", Format::Npy, one),
    ];
    for (name, format, mut tensors) in cases {
        tensors.metadata_mut().insert("step".into(), "7".into());
        for options in [SaveOptions::new(), SaveOptions::new().compress(true)] {
            let path = scratch.write(name, b"");
            options.save(&path, &tensors).unwrap();
            assert_eq!(options.to_bytes(&tensors, format).unwrap(), fs::read(path).unwrap(), "{name}");
        }
    }
}

#[test]
fn what_bytes_cannot_be_is_refused() {
    assert_fails(io::from_bytes(b""), &["cannot load the bytes", "empty"]);
    assert_fails(io::from_bytes(br#"{"weight_map": {"x": "x.safetensors"}}"#), &["index", "shard"]);
    let part = fs::read_dir(fixture("split")).unwrap().next().unwrap().unwrap().path();
    assert_fails(io::from_bytes(&fs::read(part).unwrap()), &["parts of a model"]);
    for name in ["all.safetensors", "deflated.npz", "torch.pt", "int8.npy"] {
        let bytes = fs::read(fixture(name)).unwrap();
        for len in [9, bytes.len() / 2, bytes.len() - 1] {
            assert_fails(io::from_bytes(&bytes[..len]), &["cannot load the bytes"]);
        }
    }
    let halves = TensorMap::from_iter([("x", sample(DType::BFloat16))]);
    assert_fails(io::to_bytes(&halves, Format::Npz), &["cannot save the bytes", "\"x\"", "bfloat16"]);
}
