//! What `save` writes, what it refuses, and what it leaves on the disk.

use std::fs;

use tensor_core::io::{self, SaveOptions};
use tensor_core::prelude::*;

use crate::support::*;

const MAP_FORMATS: [&str; 3] = ["x.safetensors", "x.npz", "x.safetensors.index.json"];

fn one(value: f32) -> TensorMap {
    TensorMap::from([("x", Tensor::new([value]))])
}

#[test]
fn dtypes_order_and_metadata_survive() {
    let scratch = Scratch::new();
    for (name, missing, options) in [
        ("a.SafeTensors", DType::Complex128, SaveOptions::new()),
        ("b.Safetensors.Index.JSON", DType::Complex128, SaveOptions::new().max_shard_size(40)),
        ("c.NPZ", DType::BFloat16, SaveOptions::new()),
        ("d.npz", DType::BFloat16, SaveOptions::new().compress(true)),
    ] {
        let mut tensors = samples_without(missing);
        tensors.insert("empty", Tensor::<f32>::zeros([0, 3]));
        tensors.insert("scalar", Tensor::new(-1i8));
        tensors.insert("rank 64", Tensor::<u8>::ones(&[1usize; 64][..]));
        tensors.metadata_mut().insert("PK\u{5}\u{6} \"é\"".into(), "\\\n\0".into());
        options.save(scratch.path(name), &tensors).unwrap();
        let loaded = io::load(scratch.path(name)).unwrap();
        assert_same(&loaded, &tensors);
        assert!(loaded.keys().eq(tensors.keys()), "{name}");
    }
}

#[test]
fn npy_files_are_numpys_byte_for_byte() {
    let scratch = Scratch::new();
    for name in ["bool.npy", "uint8.npy", "int8.npy", "scalar.npy", "empty.npy"] {
        io::save(scratch.path(name), &io::load(fixture(name)).unwrap()).unwrap();
        assert_eq!(fs::read(scratch.path(name)).unwrap(), fs::read(fixture(name)).unwrap(), "{name}");
    }
}

#[test]
fn safetensors_data_is_aligned_whatever_the_order() {
    let scratch = Scratch::new();
    let mut tensors = TensorMap::from([("a", Tensor::new([9u8]))]);
    tensors.insert("b", Tensor::new(1.5f32));
    io::save(scratch.path("x.safetensors"), &tensors).unwrap();
    let header = format!("{{{},{}}}", record("a", "U8", "1", [4, 5]), record("b", "F32", "", [0, 4]));
    let expected = safetensors(&format!("{header:0$}", header.len().next_multiple_of(8)), &[0, 0, 0xc0, 0x3f, 9]);
    assert_eq!(fs::read(scratch.path("x.safetensors")).unwrap(), expected);
}

#[test]
fn views_are_saved_in_logical_order() {
    let scratch = Scratch::new();
    let grid = Tensor::<f32>::new([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]).with_grad();
    for (view, expected) in [
        (grid.transpose(0, 1), vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0]),
        (grid.narrow(0, 1, 1), vec![3.0, 4.0, 5.0]),
        (grid.narrow(1, 1, 2), vec![1.0, 2.0, 4.0, 5.0]),
        (grid.narrow(0, 2, 0), vec![]),
    ] {
        for name in MAP_FORMATS.into_iter().chain(["x.npy"]) {
            io::save(scratch.path(name), &[("x", view.clone())].into()).unwrap();
            let loaded = io::load(scratch.path(name)).unwrap().get::<f32>("x").unwrap();
            assert_eq!((loaded.shape(), &loaded.to_vec(), loaded.requires_grad()), (view.shape(), &expected, false));
        }
    }
}

#[test]
fn odd_names_and_empty_maps_survive() {
    let scratch = Scratch::new();
    let names = ["", "a/b", "../up", "/root", "a\\b", "c:", "x.npy", "data.pkl", "größe", "\"\n", "dir/"];
    for tensors in [names.into_iter().map(|name| (name, Tensor::new(1u8))).collect(), TensorMap::new()] {
        for name in MAP_FORMATS {
            io::save(scratch.path(name), &tensors).unwrap();
            assert_same(&io::load(scratch.path(name)).unwrap(), &tensors);
        }
    }
}

#[test]
fn compression_shrinks_a_npz() {
    let scratch = Scratch::new();
    let tensors = TensorMap::from([("x", Tensor::<u8>::ones([100_000]))]);
    SaveOptions::new().compress(true).save(scratch.path("x.npz"), &tensors).unwrap();
    assert!(fs::metadata(scratch.path("x.npz")).unwrap().len() < 2000);
    assert_same(&io::load(scratch.path("x.npz")).unwrap(), &tensors);
}

#[test]
fn a_refused_save_names_the_way_out_and_touches_nothing() {
    let named = |name: &str, dtype| TensorMap::from([(name, sample(dtype))]);
    let mut wordy = one(1.0);
    wordy.metadata_mut().insert("log".into(), "x".repeat(70_000));
    let rows: [(&str, TensorMap, &[&str]); 11] = [
        ("x.safetensors", named("z", DType::Complex128), &["\"z\"", "complex128", ".npz", "complex64"]),
        ("x.safetensors.index.json", named("z", DType::Complex128), &["\"z\"", "complex128"]),
        ("x.npz", named("w", DType::BFloat16), &["\"w\"", "bfloat16", ".safetensors", "float32"]),
        ("x.npy", named("w", DType::BFloat16), &["\"w\"", "bfloat16", ".safetensors", "float32"]),
        ("x.npy", samples_without(DType::BFloat16), &["one tensor, not 14", ".npz"]),
        ("x.npy", TensorMap::new(), &["one tensor, not 0"]),
        ("x.safetensors", named("__metadata__", DType::Bool), &["reserves this name"]),
        ("x.npz", named("a\0b", DType::Bool), &["rename"]),
        ("x.npz", wordy, &["metadata", ".safetensors"]),
        ("x.pt", one(1.0), &[".safetensors", ".npz"]),
        ("x", one(1.0), &["extension"]),
    ];
    for (name, tensors, words) in rows {
        let scratch = Scratch::new();
        let path = scratch.write(name, "old");
        assert_fails(io::save(&path, &tensors), &[&[name], words].concat());
        assert_eq!((fs::read_to_string(path).unwrap().as_str(), scratch.names()), ("old", vec![name.to_owned()]));
    }
}

#[test]
fn the_target_must_be_a_file_in_a_folder_that_exists() {
    let scratch = Scratch::new();
    assert_fails(io::save(scratch.path("absent/x.npy"), &one(1.0)), &["absent", "folder does not exist"]);
    fs::create_dir(scratch.path("x.npy")).unwrap();
    assert_fails(io::save(scratch.path("x.npy"), &one(1.0)), &["is a folder"]);
    let longest = format!("{}.npy", "é".repeat(125));
    io::save(scratch.path(&longest), &one(1.0)).unwrap();
    assert_eq!(scratch.names(), ["x.npy", &longest]);
}

#[test]
fn racing_saves_leave_one_whole_file() {
    let scratch = Scratch::new();
    let path = scratch.path("x.safetensors");
    std::thread::scope(|scope| {
        for value in 0..4u8 {
            let path = &path;
            scope.spawn(move || {
                for _ in 0..5 {
                    io::save(path, &[("x", Tensor::from_vec(vec![value; 9999], [9999]))].into()).unwrap();
                    let seen = io::load(path).unwrap().get::<u8>("x").unwrap().into_vec();
                    assert_eq!(seen, [seen[0]; 9999]);
                }
            });
        }
    });
    assert_eq!(scratch.names(), ["x.safetensors"]);
}

#[cfg(unix)]
#[test]
fn permissions_and_links_are_kept() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let scratch = Scratch::new();
    let mode = |name| fs::metadata(scratch.path(name)).unwrap().permissions().mode() & 0o777;
    symlink("real.npz", scratch.path("link.npz")).unwrap();
    io::save(scratch.path("link.npz"), &one(1.0)).unwrap();
    scratch.write("plain", "");
    assert_eq!(mode("real.npz"), mode("plain"));

    fs::set_permissions(scratch.path("real.npz"), fs::Permissions::from_mode(0o640)).unwrap();
    io::save(scratch.path("link.npz"), &one(2.0)).unwrap();
    assert!(scratch.path("link.npz").is_symlink());
    assert_eq!(mode("real.npz"), 0o640);
    assert_same(&io::load(scratch.path("real.npz")).unwrap(), &one(2.0));

    symlink("loop.npz", scratch.path("loop.npz")).unwrap();
    assert_fails(io::save(scratch.path("loop.npz"), &one(1.0)), &["loop"]);
}

#[test]
fn a_header_is_read_whole_wherever_its_reads_are_cut() {
    let scratch = Scratch::new();
    // As Python's `json` escapes it. The padding moves each kind of value across the end of a read.
    let tail = r#""note":"\u00e9é\ud83d\ude00\n\"\\"},"w":{"x":[true,null,-1.5e3],"dtype":"U8","shape":[12],"data_offsets":[0,12]}} "#;
    for padding in (8_060..8_180).chain([100_000]) {
        let header = format!(r#"{{"__metadata__":{{"pad":"{}",{tail}"#, "p".repeat(padding));
        let loaded = io::load(scratch.write("x", safetensors(&header, &[7; 12]))).unwrap();
        assert_eq!((loaded.metadata()["pad"].len(), &*loaded.metadata()["note"]), (padding, "éé😀\n\"\\"));
        assert_eq!(loaded.get::<u8>("w").unwrap().to_vec(), [7; 12]);
    }
}

/// Reads as Java's `ZipInputStream` does: each entry by the header before it, never by the directory.
#[test]
fn a_npz_can_be_read_from_front_to_back() {
    let scratch = Scratch::new();
    let names = ["bool", "uint8", "int8"];
    let tensors = TensorMap::from(names.map(|name| (name, sample(name.parse().unwrap()))));
    for compress in [false, true] {
        SaveOptions::new().compress(compress).save(scratch.path("x.npz"), &tensors).unwrap();
        let file = fs::read(scratch.path("x.npz")).unwrap();
        let mut rest = &file[..];
        for name in names.map(|name| format!("{name}.npy")) {
            let field = |at: usize, len| rest[at..at + len].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
            let numpys = fs::read(fixture(&name)).unwrap();
            let mut crc = flate2::Crc::new();
            crc.update(&numpys);
            assert!(rest.starts_with(b"PK\x03\x04") && rest[30..].starts_with(name.as_bytes()));
            assert_eq!(field(6, 2) & 8, 0, "no data descriptor");
            assert_eq!((field(12, 2) >> 5 & 15, field(12, 2) & 31), (1, 1), "a month and a day");
            assert_eq!((field(14, 4), field(22, 4)), (crc.sum() as usize, numpys.len()));
            let (stored, next) = rest[30 + field(26, 2) + field(28, 2)..].split_at(field(18, 4));
            let inflated = std::io::Read::bytes(std::io::BufReader::new(flate2::read::DeflateDecoder::new(stored)));
            assert_eq!(if compress { inflated.map(Result::unwrap).collect() } else { stored.to_vec() }, numpys);
            rest = next;
        }
        assert!(rest.starts_with(b"PK\x01\x02"));
    }
}

#[test]
fn a_npz_may_hold_more_arrays_than_a_plain_zip_can_count() {
    let scratch = Scratch::new();
    let tensors: TensorMap = (0..66_000u32).map(|at| (at.to_string(), Tensor::new(at))).collect();
    io::save(scratch.path("x.npz"), &tensors).unwrap();
    let reader = io::Reader::open(scratch.path("x.npz")).unwrap();
    assert_eq!((reader.entries().len(), reader.get::<u32>("65999").unwrap().item()), (66_000, 65_999));
}
