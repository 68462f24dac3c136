//! GGUF files and their dequantized values, both from the `gguf` Python package.

use std::collections::BTreeMap;
use tensor_core::io::{self, Reader};
use tensor_core::{Quantization, Quantized, prelude::*};

use crate::bad_files::{bytes_of, check};
use crate::support::*;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn header(tensors: u64, keys: u64, rest: &[u8]) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), rest].concat()
}

/// Each tensor has its sizes in the file's order, its kind and its offset.
fn gguf(tensors: &[(&str, &[u64], u32, u64)], data: &[u8]) -> Vec<u8> {
    let mut file = header(tensors.len() as u64, 0, &[]);
    for (name, sizes, kind, offset) in tensors {
        file.extend([text(name), (sizes.len() as u32).to_le_bytes().into()].concat());
        file.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
        file.extend([&kind.to_le_bytes()[..], &offset.to_le_bytes()].concat());
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [&file, data].concat()
}

#[test]
fn plain_tensors_and_metadata_load_from_versions_2_and_3() {
    let names = "int8 int16 int32 int64 float16 float32 float64 bfloat16";
    let mut expected: TensorMap = names.split(' ').map(|name| (name, sample(name.parse().unwrap()))).collect();
    let metadata = [
        ("general.architecture", "llama"),
        ("general.alignment", "64"),
        ("uint8", "255"),
        ("uint16", "65535"),
        ("uint32", "4294967295"),
        ("uint64", "18446744073709551615"),
        ("int8", "-128"),
        ("int16", "-32768"),
        ("int32", "-2147483648"),
        ("int64", "-9223372036854775808"),
        ("float32", "1e-5"),
        ("float64", "0.1"),
        ("bool", "true"),
        ("words", r#"["a\"b","größe\n"]"#),
        ("scores", r#"[0.5,"-inf"]"#),
        ("nested", "[[1,2],[3]]"),
    ];
    expected.metadata_mut().extend(metadata.map(|(key, value)| (key.into(), value.into())));
    for version in [2, 3] {
        let mut file = bytes_of("gguf/plain.gguf");
        file[4] = version;
        assert_same(&io::load(Scratch::new().write("x", file)).unwrap(), &expected);
    }
}

#[test]
fn each_quantized_kind_has_the_bits_of_the_reference() {
    let mut expected = io::load(fixture("gguf/dequantized.npz")).unwrap();
    expected.metadata_mut().insert("general.architecture".into(), "llama".into());
    assert_eq!(expected.len(), 10);
    assert_same(&io::load(fixture("gguf/quantized.gguf")).unwrap(), &expected);
}

#[test]
fn a_reader_keeps_the_blocks() {
    let (reader, expected) =
        (Reader::open(fixture("gguf/quantized.gguf")).unwrap(), io::load(fixture("gguf/dequantized.npz")).unwrap());
    for (name, values) in &expected {
        let (packed, kind) = (reader.read_quantized(name).unwrap(), name.parse().unwrap());
        assert_eq!(
            (packed.quantization(), reader.quantization(name), packed.shape()),
            (kind, Some(kind), values.shape())
        );
        assert_eq!(describe(&packed.dequantize::<f32>().into()), describe(values), "{name}");
    }
    let reader = Reader::open(fixture("gguf/other.gguf")).unwrap();
    assert_eq!(["float32", "other", "absent"].map(|name| reader.quantization(name)), [None; 3]);
    assert_fails(reader.read_quantized("float32"), &["other.gguf", "float32", "not quantized"]);
    assert_fails(reader.read_quantized("other"), &["IQ4_NL"]);
}

#[test]
fn packing_gives_the_bytes_of_the_reference() {
    let recorded = io::load(fixture("gguf/packed.npz")).unwrap();
    let values = recorded.get::<f32>("values").unwrap();
    for name in ["Q4_0", "Q8_0"] {
        for values in [values.double(), values.t().contiguous().t().unsqueeze(0).double()] {
            let state = Quantized::new(&values, name.parse().unwrap()).state_dict();
            let bytes = state.get::<u8>(&format!("{name}.v1")).unwrap().to_vec();
            assert_eq!(bytes, recorded.get::<u8>(name).unwrap().to_vec(), "{name}");
        }
    }
}

/// The file stands for what users have saved. Never regenerate it.
#[test]
fn version_1_of_a_state_dict_loads_into_its_own_kind_alone() {
    let (state, expected) = (
        io::load(fixture("written/quantized-1.safetensors")).unwrap(),
        io::load(fixture("gguf/dequantized.npz")).unwrap(),
    );
    let blank = |(name, values): (&str, &AnyTensor)| {
        (name.to_lowercase(), Quantized::zeros(values.shape(), name.parse().unwrap()))
    };
    let mut module: BTreeMap<_, _> = expected.iter().map(blank).collect();
    module.load_state_dict(&state).unwrap();
    for (name, values) in &expected {
        assert_eq!(describe(&module[&name.to_lowercase()].dequantize::<f32>().into()), describe(values), "{name}");
    }
    assert_same(&module.state_dict(), &state);

    let later: TensorMap =
        state.iter().map(|(key, blocks)| (key.replace("Q8_0.v1", "Q8_0.v2"), blocks.clone())).collect();
    assert_fails(module.load_state_dict(&later), &["missing key \"q8_0.Q8_0.v1\"", "extra key \"q8_0.Q8_0.v2\""]);
    module.insert("q4_0".into(), Quantized::zeros([2, 64], Quantization::Q8_0));
    assert_fails(module.load_state_dict(&state), &["q4_0.Q8_0.v1", "q4_0.Q4_0.v1"]);
}

#[test]
fn a_long_tensor_is_dequantized_to_its_end() {
    // Q8_0 with a scale of 0.5.
    let blocks: Vec<u8> = (0..1300).flat_map(|row| [&[0, 0x38][..], &[(row % 101) as u8; 32]].concat()).collect();
    let loaded = io::load(Scratch::new().write("x", gguf(&[("w", &[32, 1300], 8, 0)], &blocks))).unwrap();
    let expected: Vec<_> = (0..1300u16).flat_map(|row| [f32::from(row % 101) / 2.0; 32]).collect();
    assert_eq!((loaded["w"].shape(), loaded.get::<f32>("w").unwrap().to_vec()), (&[1300, 32][..], expected));
}

#[test]
fn another_kind_is_refused_by_name_and_the_rest_can_be_read() {
    assert_fails(io::load(fixture("gguf/other.gguf")), &["\"other\"", "IQ4_NL", "Q4_0"]);
    let reader = Reader::open(fixture("gguf/other.gguf")).unwrap();
    let entry = reader.entry("other").unwrap();
    assert_eq!((entry.dtype(), entry.dtype_name().as_str(), entry.shape()), (None, "IQ4_NL", &[1, 32][..]));
    assert_eq!(describe(&reader.read("float32").unwrap()), describe(&sample(DType::Float32)));
}

#[test]
fn bad_gguf_files() {
    let key = |name, kind: u32, value: &[u8]| header(0, 1, &[&text(name)[..], &kind.to_le_bytes(), value].concat());
    check(vec![
        (b"GGUF\x01\0\0\0\0\0\0\0".into(), "version is 1"),
        (b"GGUF\0\0\0\x03\0\0\0\0".into(), "big-endian"),
        (header(u64::MAX, 0, &[]), "limit of 1000000"),
        (header(1, 0, &[0xff; 8]), "truncated"),
        (key("a", 13, &[]), "13 is not the type"),
        (key("a", 9, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0]), "truncated"),
        (key("a", 9, &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(200)), "limit of 100"),
        (key("general.alignment", 4, &[0; 4]), "power of two"),
        (gguf(&[("w", &[2], 0, 0)], &[0; 7]), "truncated"),
        (gguf(&[("w", &[2], 0, u64::MAX)], &[0; 8]), "truncated"),
        (gguf(&[("w", &[32], 2, 0)], &[0; 17]), "truncated"),
        (gguf(&[("w", &[16, 2], 2, 0)], &[0; 18]), "not whole blocks of 32"),
        (gguf(&[("w", &[1 << 32, 1 << 32], 2, 0)], &[]), "overflows"),
        (gguf(&[("w", &[1; 65], 0, 0)], &[0; 4]), "the limit is 64"),
        (gguf(&[("w", &[1], 77, 0)], &[0; 4]), "GGUF kind 77"),
        (gguf(&[("a", &[32], 2, 0), ("b", &[1], 0, 0)], &[0; 18]), "overlap"),
        (gguf(&[("a", &[1], 0, 0), ("a", &[1], 0, 32)], &[0; 36]), "two tensors are named"),
    ]);
}

#[test]
fn any_part_of_a_split_model_gives_all_of_it_or_fails() {
    let part = |number: usize| format!("model-0000{number}-of-00003.gguf");
    let expected: TensorMap = ["int8", "float16", "float32"].map(|name| (name, sample(name.parse().unwrap()))).into();
    for number in 1..=3 {
        let mut model = io::load(fixture(&format!("split/{}", part(number)))).unwrap();
        assert_eq!(std::mem::take(model.metadata_mut())["general.architecture"], "llama");
        assert_same(&model, &expected);
    }
    let (scratch, bytes) = (Scratch::new(), |number| bytes_of(&format!("split/{}", part(number))));
    let first = scratch.write(&part(1), bytes(1));
    scratch.write(&part(2), bytes(2));
    assert_fails(Reader::open(&first), &[&part(3)]);
    scratch.write(&part(3), bytes(2));
    assert_fails(Reader::open(&first), &[&part(3), "not part 3"]);
    assert_fails(Reader::open(scratch.write("renamed.gguf", bytes(1))), &["3 parts", "-00001-of-00003.gguf"]);
}
