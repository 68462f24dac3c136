//! A loader gives every tensor of a pickle or fails, wherever Python has put it.

use tensor_core::io::{self, Reader};
use tensor_core::prelude::*;

use crate::bad_files::bytes_of;
use crate::pickles::assert_holds;
use crate::support::*;

const FORMS: [&str; 4] = ["2", "5", "older", "deflated"];

/// Tensors that count up from zero.
fn numbered(keys: &[&str]) -> TensorMap {
    keys.iter().zip(0u8..).map(|(&key, number)| (key, Tensor::new([f32::from(number)]))).collect()
}

#[test]
fn keys_go_by_their_values() {
    let long = "größe".repeat(20);
    let keys =
        ["-3", "200", "0.5", "false", &long, "raw", "None", "/data/a.png", "train", "2", "7.x", "torch.float16", "#12"];
    FORMS.iter().for_each(|form| assert_holds(&format!("objects/keys_{form}.pt"), &numbered(&keys)));
}

#[test]
fn tensors_inside_any_object_load() {
    for form in FORMS {
        // Before protocol 4 a set is made of a list.
        let set = if form == "5" { "set.0" } else { "set.0.0" };
        let mut expected = numbered(&[
            "state.weight",
            "state.owner.slots.bias",
            "noted",
            "queue.0",
            "array",
            "noted.master",
            set,
            "reduced.1",
            "by_tensor.#0.key",
            "by_tensor.#0",
            "partial.2.other",
            "storage",
        ]);
        expected.metadata_mut().extend([("state.step", "7"), ("best", "0.25")].map(|(a, b)| (a.into(), b.into())));
        assert_holds(&format!("objects/objects_{form}.pt"), &expected);
    }
    assert!(io::load(fixture("objects/root.pt")).unwrap().keys().eq(["weight"]));
}

#[test]
fn numpys_arrays_load_from_pytorchs_files() {
    let mut expected = samples_without(DType::BFloat16);
    for name in ["fortran", "big"] {
        expected.insert(name, Tensor::<i16>::arange(0, 600, 1).reshape([2, 3, 100]));
    }
    FORMS.iter().for_each(|form| assert_holds(&format!("objects/arrays_{form}.pt"), &expected));
}

#[test]
fn what_cannot_load_is_named_and_the_rest_can_be_read() {
    assert_fails(io::load(fixture("objects/odd.pt")), &["\"words\"", "string array", "Reader"]);
    let reader = Reader::open(fixture("objects/odd.pt")).unwrap();
    for (key, words) in [("ragged", "object array"), ("masked", "numpy.asarray"), ("inner.weight", "state_dict")] {
        assert_fails(reader.read(key), &[key, words]);
    }
    assert_eq!(reader.get::<f32>("dense").unwrap().to_vec(), [1.0]);
    assert_fails(Reader::open(fixture("objects/script.pt")), &["TorchScript", "state_dict"]);
}

#[test]
fn a_file_that_was_saved_to_twice_is_refused() {
    let scratch = Scratch::new();
    for names in
        [["torch/lone_older.pt"; 2], ["paddle/lone.pdtensor"; 2], ["paddle/model_results.npz", "gguf/packed.npz"]]
    {
        assert_fails(io::load(scratch.write("twice", names.map(bytes_of).concat())), &["saved to twice"]);
    }
    for second in ["torch/lone.pt", "torch/views.pt"] {
        assert_fails(
            io::load(scratch.write("twice", ["torch/lone.pt", second].map(bytes_of).concat())),
            &["zip archive"],
        );
    }
}

#[test]
fn stale_checksums_can_be_ignored() {
    assert_fails(io::load(fixture("objects/edited.pt")), &["checksum", "mmap", "ignore_checksums()"]);
    let reader = Reader::open(fixture("objects/edited.pt")).unwrap().ignore_checksums();
    assert_eq!(reader.get::<f32>("w").unwrap().to_vec(), [1.0; 3]);
    assert_eq!(reader.read_all().unwrap().get::<f32>("w").unwrap().to_vec(), [1.0; 3]);
}

#[test]
fn a_log_with_too_many_values_for_keys_becomes_json() {
    const LOSSES: usize = 1_100_000;
    // `{"w": array, "epoch": 3, "log": [{"a": "x", "b": None}, nan, 7, 7, ..]}`, where each 7 is a copy of the last.
    let array = bytes_of("paddle/lone.pdtensor");
    let array = &array[2..array.len() - 1];
    let log = [&b"](}(U\x01aU\x01xU\x01bNuG\x7f\xf8\0\0\0\0\0\0K\x07"[..], &vec![b'2'; LOSSES - 1], b"e"].concat();
    let file = [b"\x80\x04}(U\x01w", array, b"U\x05epochK\x03U\x03log", &log, b"u."].concat();
    let loaded = io::load(Scratch::new().write("x.pdparams", file)).unwrap();
    assert_eq!(loaded.get::<i64>("w").unwrap().to_vec(), [1, 2, 3]);
    assert_eq!((loaded.metadata().len(), &loaded.metadata()["epoch"][..]), (2, "3"));
    assert!(loaded.metadata()["log"] == format!(r#"[{{"a":"x","b":null}},"NaN"{}]"#, ",7".repeat(LOSSES)));
}
