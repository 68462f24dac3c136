//! The lazy reader and the streaming writer.

use std::fs;

use tensor_core::io::{self, Entry, Reader, SaveOptions, Writer};
use tensor_core::prelude::*;

use crate::support::*;

const FORMATS: [&str; 3] = ["x.safetensors", "x.npz", "x.safetensors.index.json"];

fn writer(scratch: &Scratch, name: &str) -> Writer {
    let entries = [Entry::new("a", DType::UInt8, &[2, 2]), Entry::new("b", DType::Float32, &[])];
    SaveOptions::new().max_shard_size(4).create(scratch.path(name), entries, &Default::default()).unwrap()
}

#[test]
fn a_reader_lists_entries_and_serves_threads() {
    for name in ["all.safetensors", "deflated.npz"] {
        let reader = &Reader::open(fixture(name)).unwrap();
        assert_eq!(reader.entries().len(), 14);
        std::thread::scope(|scope| {
            for entry in reader.entries() {
                let dtype: DType = entry.name().parse().unwrap();
                assert_eq!(entry, &Entry::new(entry.name(), dtype, &[2, 3]));
                scope
                    .spawn(move || assert_eq!(describe(&reader.read(entry.name()).unwrap()), describe(&sample(dtype))));
            }
        });
        assert_eq!(reader.get::<u8>("uint8").unwrap().to_vec(), [0, 1, 2, 3, 100, 255]);
        assert_fails(reader.get::<f32>("uint8"), &[name, "it is uint8, not float32"]);
        assert_fails(reader.read("model.bool"), &[name, "did you mean \"bool\""]);
    }
}

#[test]
fn tensors_come_in_any_order_and_in_parts() {
    for name in FORMATS {
        let scratch = Scratch::new();
        let mut writer = writer(&scratch, name);
        writer.write("b", Tensor::new(0.5f32)).unwrap();
        writer.write_parts("a", [Tensor::new([1u8]), Tensor::new([[2u8, 3, 4]])]).unwrap();
        assert!(!scratch.path(name).exists());
        writer.finish().unwrap();
        let mut expected = TensorMap::from([("a", Tensor::<u8>::new([[1, 2], [3, 4]]))]);
        expected.insert("b", Tensor::new(0.5f32));
        assert_same(&io::load(scratch.path(name)).unwrap(), &expected);
    }
}

#[test]
fn a_writer_holds_to_what_was_declared() {
    for name in FORMATS {
        let scratch = Scratch::new();
        let mut writer = writer(&scratch, name);
        assert_fails(writer.write("c", Tensor::new(1f32)), &["\"c\"", "not among"]);
        assert_fails(writer.write("b", Tensor::new(1f64)), &["declared as float32, but is float64"]);
        assert_fails(writer.write("a", Tensor::<u8>::ones([4])), &["shape [2, 2], but has [4]"]);
        writer.write("b", Tensor::new(1f32)).unwrap();
        assert_fails(writer.write("b", Tensor::new(1f32)), &["already written"]);
        assert_fails(writer.finish(), &[name, "\"a\" was never written"]);
        assert!(scratch.names().is_empty());
    }
}

#[test]
fn wrong_parts_end_the_save() {
    let rows: [(AnyTensor, &str); 3] = [
        (Tensor::<u8>::ones([3]).into(), "1 elements short"),
        (Tensor::<u8>::ones([5]).into(), "more elements"),
        (Tensor::<i8>::ones([4]).into(), "a part is int8"),
    ];
    for name in FORMATS {
        for (part, cause) in rows.clone() {
            let scratch = Scratch::new();
            let mut writer = writer(&scratch, name);
            assert_fails(writer.write_parts("a", [part]), &[cause]);
            assert_fails(writer.write("a", Tensor::<u8>::ones([2, 2])), &["earlier write failed"]);
            assert_fails(writer.finish(), &["earlier write failed"]);
            assert!(scratch.names().is_empty());
        }
    }
}

#[test]
fn impossible_entries_are_refused() {
    let scratch = Scratch::new();
    let entry = |name, shape: &[usize]| Entry::new(name, DType::UInt8, shape);
    for (entries, cause) in [
        (vec![entry("a", &[1]), entry("a", &[2])], "two tensors are named"),
        (vec![entry("a", &[1; 65])], "the limit is 64"),
        (vec![entry("a", &[usize::MAX, 2])], "overflows"),
        (vec![entry("a", &[usize::MAX / 2]), entry("b", &[usize::MAX / 2])], "more than a file can hold"),
    ] {
        assert_fails(Writer::create(scratch.path("x.safetensors"), entries, &Default::default()), &[cause]);
    }
}

#[test]
fn a_dtype_that_we_lack_is_copied_between_safetensors_files() {
    let scratch = Scratch::new();
    let original = with_unknown_dtype(&scratch);
    let reader = Reader::open(&original).unwrap();
    let create = |name| Writer::create(scratch.path(name), reader.entries().cloned(), reader.metadata());
    let mut writer = create("x.safetensors").unwrap();
    for entry in reader.entries() {
        writer.copy_from(&reader, entry.name()).unwrap();
    }
    writer.finish().unwrap();
    assert_eq!(fs::read(scratch.path("x.safetensors")).unwrap(), fs::read(original).unwrap());
    assert_fails(create("x.npz"), &["\"codes\"", "F8_E8M0", ".safetensors"]);
}
