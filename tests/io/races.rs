//! Savers and loaders at one path at the same time. `subprocess.rs` runs the same race between processes.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_core::io::{self, Reader, SaveOptions};
use tensor_core::prelude::*;

use crate::support::*;

pub const INDEX: &str = "model.safetensors.index.json";
pub const RACED: [&str; 3] = [INDEX, "model.safetensors", "model.npz"];
pub const SAVERS: u8 = 4;
const SAVES: u8 = 10;

/// One shard for each tensor, all of which hold `mark`.
pub fn save_marked(path: &Path, count: usize, mark: u8) {
    let tensors = (0..count).map(|layer| (format!("layer.{layer}"), Tensor::new([mark; 4]))).collect();
    SaveOptions::new().max_shard_size(4).save(path, &tensors).unwrap();
}

/// Most saves want the same shard names, and some want others.
fn count_for(mark: u8) -> usize {
    if mark % 4 == 3 { 3 } else { 5 }
}

/// The mark of the save that the file holds, which must be all of one.
fn load_whole(path: &Path) -> u8 {
    let tensors = io::load(path).unwrap();
    let marks: Vec<u8> = tensors.values().flat_map(|tensor| tensor.cast::<u8>().to_vec()).collect();
    assert_eq!(marks, vec![marks[0]; 4 * count_for(marks[0])]);
    marks[0]
}

pub fn save_and_load(path: &Path, saver: u8) {
    for mark in saver * SAVES..(saver + 1) * SAVES {
        save_marked(path, count_for(mark), mark);
        load_whole(path);
    }
}

/// Loads without pause while `SAVERS` calls of `saver` run, and then checks what is left.
pub fn race(name: &str, saver: impl Fn(&Path, u8) + Sync) {
    let scratch = Scratch::new();
    let (path, over, saver) = (&scratch.path(name), &AtomicBool::new(false), &saver);
    save_marked(path, count_for(200), 200);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                load_whole(path);
            }
        });
        let savers: Vec<_> = (0..SAVERS).map(|number| scope.spawn(move || saver(path, number))).collect();
        let outcomes: Vec<_> = savers.into_iter().map(|thread| thread.join()).collect();
        over.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    let last = load_whole(path);
    assert_eq!(last % SAVES, SAVES - 1, "the last save of some saver wins");
    let shards = if name == INDEX { count_for(last) } else { 0 };
    let mut expected: Vec<_> = (1..=shards).map(|n| format!("model-{n:05}-of-{shards:05}.safetensors")).collect();
    expected.push(name.to_owned());
    assert_eq!(scratch.names(), expected);
}

#[test]
fn threads_see_and_leave_one_whole_checkpoint() {
    for name in RACED {
        race(name, save_and_load);
    }
}

#[test]
fn writers_that_overlap_leave_the_one_that_finished_last() {
    let scratch = Scratch::new();
    let entries = ["a", "b"].map(|name| io::Entry::new(name, DType::UInt8, &[]));
    let create = || SaveOptions::new().max_shard_size(1).create(scratch.path(INDEX), entries.clone(), &[].into());
    for (mark, mut writer) in (1u8..).zip([create().unwrap(), create().unwrap(), create().unwrap()]) {
        let tensors = TensorMap::from(["a", "b"].map(|name| (name, Tensor::new(mark))));
        tensors.iter().for_each(|(name, tensor)| writer.write(name, tensor).unwrap());
        writer.finish().unwrap();
        assert_same(&io::load(scratch.path(INDEX)).unwrap(), &tensors);
    }
    assert_eq!(scratch.names().len(), 3);
}

#[test]
fn a_reader_never_gives_tensors_of_a_later_save() {
    let scratch = Scratch::new();
    let replaced = |count| {
        save_marked(&scratch.path(INDEX), count, 1);
        let reader = Reader::open(scratch.path(INDEX)).unwrap();
        assert_eq!(reader.get::<u8>("layer.1").unwrap().to_vec(), [1; 4]);
        save_marked(&scratch.path(INDEX), count, 2);
        reader.get::<u8>("layer.1")
    };
    assert_eq!(replaced(128).unwrap().to_vec(), [1; 4]);
    assert_fails(replaced(129), &[INDEX, "layer.1", "replaced"]);
}

#[test]
fn a_lock_that_a_killed_saver_left_is_taken_over() {
    let scratch = Scratch::new();
    scratch.write(".model.lock", "");
    save_marked(&scratch.path(INDEX), 1, 1);
    assert_eq!(scratch.names(), ["model-00001-of-00001.safetensors", INDEX]);
}
