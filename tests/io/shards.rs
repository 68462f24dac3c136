//! Checkpoints split over several safetensors files.

use std::fs;

use tensor_core::io::{self, SaveOptions};
use tensor_core::prelude::*;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

fn layers(count: u8, value: u8) -> TensorMap {
    (0..count).map(|layer| (format!("layer.{layer}"), Tensor::new([layer, value]))).collect()
}

fn save(scratch: &Scratch, tensors: &TensorMap) {
    SaveOptions::new().max_shard_size(4).save(scratch.path(INDEX), tensors).unwrap();
}

#[test]
fn shards_from_huggingface_hub_load_in_the_order_of_their_index() {
    let dtypes = [DType::Float32, DType::Int64, DType::Bool, DType::BFloat16];
    let mut expected: TensorMap = dtypes.map(|dtype| (dtype.to_string(), sample(dtype))).into();
    expected.metadata_mut().insert("format".into(), "pt".into());
    let loaded = io::load(fixture("sharded").join(INDEX)).unwrap();
    assert_same(&loaded, &expected);
    assert!(loaded.keys().eq(expected.keys()));

    let scratch = Scratch::new();
    SaveOptions::new().max_shard_size(50).save(scratch.path(INDEX), &expected).unwrap();
    let theirs = fs::read_to_string(fixture("sharded").join(INDEX)).unwrap();
    assert_eq!(fs::read_to_string(scratch.path(INDEX)).unwrap().trim_end(), theirs);
}

#[test]
fn saving_again_keeps_the_usual_names_and_removes_only_the_old_shards() {
    let scratch = Scratch::new();
    scratch.write("model-00007-of-00009.safetensors", "not in the index");
    for (count, value) in [(6, 1), (6, 2), (3, 3)] {
        save(&scratch, &layers(count, value));
        assert_same(&io::load(scratch.path(INDEX)).unwrap(), &layers(count, value));
        let shards = count.div_ceil(2);
        let mut expected: Vec<_> = (1..=shards).map(|n| format!("model-{n:05}-of-{shards:05}.safetensors")).collect();
        expected.extend(["model-00007-of-00009.safetensors".to_owned(), INDEX.to_owned()]);
        assert_eq!(scratch.names(), expected);
    }
}

#[test]
fn a_bad_index_is_refused() {
    let scratch = Scratch::new();
    io::save(scratch.path("outside.safetensors"), &layers(1, 0)).unwrap();
    fs::create_dir(scratch.path("model")).unwrap();
    io::save(scratch.path("model/a.safetensors"), &layers(1, 0)).unwrap();
    scratch.write("model/pointer", "version https://git-lfs.github.com/spec/v1\n");
    let absolute = format!("{:?}", scratch.path("outside.safetensors"));
    for (map, cause) in [
        (r#""layer.0": "../outside.safetensors""#, "outside the index's folder"),
        (r#""layer.0": "a/../../outside.safetensors""#, "outside the index's folder"),
        (&format!(r#""layer.0": {absolute}"#), "outside the index's folder"),
        (r#""layer.0": "absent.safetensors""#, "shard \"absent.safetensors\""),
        (r#""layer.0": "pointer""#, "Git LFS"),
        (r#""layer.0": "index.json""#, "not a safetensors file"),
        (r#""layer.0": """#, "folder"),
        (r#""layer.0": 3"#, "expected a string"),
        (r#""layer.1": "a.safetensors""#, "\"layer.1\" in shard \"a.safetensors\", which lacks it"),
        (r#""layer.0": "a.safetensors", "layer.0": "./a.safetensors""#, "twice"),
    ] {
        let index = scratch.write("model/index.json", format!(r#"{{"weight_map": {{{map}}}}}"#));
        assert_fails(io::load(index), &["index.json", cause]);
    }
}

#[test]
fn a_tensor_that_the_index_forgot_is_not_lost() {
    let scratch = Scratch::new();
    io::save(scratch.path("a.safetensors"), &layers(3, 0)).unwrap();
    let index = scratch.write(INDEX, r#"{"weight_map": {"layer.1": "a.safetensors"}}"#);
    assert_same(&io::load(index).unwrap(), &layers(3, 0));
}

/// Hugging Face's cache is a folder of links to files that other revisions share.
#[cfg(unix)]
#[test]
fn linked_shards_load_and_their_targets_are_never_overwritten() {
    let (blobs, snapshot) = (Scratch::new(), Scratch::new());
    save(&blobs, &layers(4, 1));
    for name in blobs.names() {
        std::os::unix::fs::symlink(blobs.path(&name), snapshot.path(&name)).unwrap();
    }
    assert_same(&io::load(snapshot.path(INDEX)).unwrap(), &layers(4, 1));
    save(&snapshot, &layers(4, 2));
    assert_same(&io::load(snapshot.path(INDEX)).unwrap(), &layers(4, 2));
    assert_same(&io::load(blobs.path(INDEX)).unwrap(), &layers(4, 1));
}

#[test]
fn an_index_that_was_edited_on_windows_loads() {
    let (scratch, tensors) = (Scratch::new(), TensorMap::from([("w", Tensor::new([1f32]))]));
    let path = scratch.path("model.safetensors.index.json");
    io::save(&path, &tensors).unwrap();
    let text = std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
    std::fs::write(&path, format!("\u{feff}{text}")).unwrap();
    assert_same(&io::load(path).unwrap(), &tensors);
}
