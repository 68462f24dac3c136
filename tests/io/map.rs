//! `TensorMap` as a collection.

use tensor_core::ErrorKind;
use tensor_core::prelude::*;

use crate::support::assert_fails;

fn letters() -> TensorMap {
    ["z", "a", "m"].into_iter().zip(0i32..).map(|(name, value)| (name, Tensor::new(value))).collect()
}

#[test]
fn order_survives_replacement_and_removal() {
    let mut map = letters();
    assert_eq!(map.insert("z", Tensor::new(1.5f32)).unwrap().dtype(), DType::Int32);
    map.extend([("b", Tensor::new(true))]);
    assert!(map.remove("a").is_some() && map.remove("a").is_none() && !map.contains_key("a"));
    assert_eq!(map.keys().collect::<Vec<_>>(), ["z", "m", "b"]);
    map.retain(|_, tensor| tensor.dtype() != DType::Int32);
    assert_eq!(map.into_iter().rev().map(|(name, _)| name).collect::<Vec<_>>(), ["b", "z"]);
}

#[test]
fn a_clone_is_independent() {
    let mut map = letters();
    let copy = map.clone();
    for (_, tensor) in map.iter_mut() {
        *tensor = tensor.to_dtype(DType::Float64);
    }
    assert_eq!((map.get::<f64>("m").unwrap().item(), copy.get::<i32>("m").unwrap().item()), (2.0, 2));
}

#[test]
fn a_failed_look_up_says_what_is_there() {
    let map = letters();
    assert_fails(map.get::<f32>("a"), &["\"a\" is int32, not float32", "cast"]);
    assert_eq!(map.get::<f32>("a").err().map(|error| error.kind()), Some(ErrorKind::DType));
    assert_fails(map.get::<i32>("q"), &["\"q\"", r#""z", "a", "m""#]);
    assert_fails(map.get::<i32>("model.a"), &["did you mean \"a\""]);
    assert!(map.get_any("q").is_none());
}

#[test]
#[should_panic(expected = "no tensor is named \"q\"")]
fn indexing_by_a_missing_name_panics() {
    let _ = &letters()["q"];
}

#[test]
fn debug_output_is_a_summary() {
    let mut map = TensorMap::from([("w\n", Tensor::<bf16>::zeros([2, 3]))]);
    map.metadata_mut().insert("k".into(), "v".into());
    assert_eq!(format!("{map:?}"), r#"TensorMap {"w\n": bfloat16 [2, 3], metadata: {"k": "v"}}"#);
}
