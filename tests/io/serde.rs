//! The feature `serde`, with JSON as the human-readable format and postcard as the binary one.

use tensor_core::prelude::*;

use crate::support::*;

#[test]
fn a_map_of_every_dtype_survives_both_kinds_of_format() {
    let mut map: TensorMap = DType::ALL.iter().map(|&dtype| (dtype.to_string(), sample(dtype))).collect();
    map.insert("empty", Tensor::<f32>::zeros([0, 3]));
    map.insert("view", Tensor::<f32>::new([[0.1, f32::NAN], [f32::MAX, f32::NEG_INFINITY]]).transpose(0, 1));
    map.metadata_mut().insert("a".into(), "b".into());
    let json: TensorMap = serde_json::from_str(&serde_json::to_string(&map).unwrap()).unwrap();
    let binary: TensorMap = postcard::from_bytes(&postcard::to_allocvec(&map).unwrap()).unwrap();
    for copy in [json, binary] {
        assert_same(&copy, &map);
        assert!(copy.keys().eq(map.keys()));
    }
    // A `Value` sorts its keys, which puts `data` before `dtype`.
    assert_same(&serde_json::from_value(serde_json::to_value(&map).unwrap()).unwrap(), &map);
}

#[test]
fn the_encodings_are_the_documented_ones() {
    let json = serde_json::to_string(&Tensor::<f32>::new([[0.1, f32::INFINITY]])).unwrap();
    assert_eq!(json, r#"{"dtype":"float32","shape":[1,2],"data":[0.1,"inf"]}"#);
    let json = serde_json::to_string(&Tensor::new(Complex::new(1f64, -2.0))).unwrap();
    assert_eq!(json, r#"{"dtype":"complex128","shape":[],"data":[[1.0,-2.0]]}"#);
    assert_eq!(postcard::to_allocvec(&Tensor::<i16>::new([1, 258])).unwrap(), b"\x05int16\x01\x02\x04\x01\x00\x02\x01");
}

#[test]
fn data_must_match_its_dtype_and_shape() {
    for (dtype, shape, data, cause) in [
        ("uint8", "[2]", "[1, 300]", "element 1"),
        ("uint64", "[1]", "[-1]", "does not fit uint64"),
        ("int32", "[1]", "[1.5]", "does not fit int32"),
        ("float16", "[1]", "[1e5]", "does not fit float16"),
        ("float32", "[1]", "[[1, 2]]", "does not fit float32"),
        ("float32", "[3]", "[1, 2]", "2 values"),
        ("float32", "[4294967296, 4294967296]", "[]", "0 values"),
        ("float8", "[]", "[1]", "float8"),
    ] {
        let json = format!(r#"{{"dtype": "{dtype}", "shape": {shape}, "data": {data}}}"#);
        assert_fails(serde_json::from_str::<AnyTensor>(&json), &[cause]);
    }
    let json = r#"{"dtype": "int8", "shape": [], "data": [1]}"#;
    assert_fails(serde_json::from_str::<Tensor<f32>>(json), &["int8", "float32"]);
    assert!(postcard::from_bytes::<AnyTensor>(b"\x05int16\x01\x7f\x02\x01\x00").is_err());
    assert_eq!(postcard::from_bytes::<Tensor<bool>>(b"\x04bool\x00\x01\x02").unwrap().byte().item(), 1);
}
