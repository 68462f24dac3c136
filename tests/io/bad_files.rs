//! Every bad file gets an error that names its path and the cause.

use std::fs;

use tensor_core::{DType, ErrorKind, TensorMap, io};

use crate::support::*;

/// Reports every row whose file loads, or fails for another cause.
pub fn check(rows: Vec<(Vec<u8>, &str)>) {
    let scratch = Scratch::new();
    let mut failures = Vec::new();
    for (row, (bytes, cause)) in rows.into_iter().enumerate() {
        let path = scratch.write("bad.file", bytes);
        match io::load(&path).map_err(|error| error.to_string()) {
            Err(message) if message.contains(path.to_str().unwrap()) && message.contains(cause) => {}
            other => failures.push(format!("row {row}: expected {cause:?}, got {other:?}")),
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

pub fn bytes_of(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

#[test]
fn files_of_other_kinds_are_named() {
    check(vec![
        (vec![], "empty"),
        (vec![1, 2, 3], "truncated"),
        (vec![0; 1000], "zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n".into(), "git lfs pull"),
        ([&[b'x'; 257][..], b"ustar"].concat(), "tar archive"),
        (b"GGUF\x03\0\0\0\0\0\0\0".into(), "GGUF"),
        (b"<!DOCTYPE html><html>".into(), "web page"),
        (br#"{"hidden_size": 384}"#.into(), "not a shard index"),
        (b"label,pixel0,pixel1\n".into(), "starts with \"label,pixel0"),
        (zip(&["notes.txt"], 0, b"hello", 5), "not a .npy array"),
    ]);
}

#[test]
fn bad_safetensors_files() {
    let one = |dtype, shape: &str, offsets, data: &[u8]| safetensors_of(&[record("w", dtype, shape, offsets)], data);
    let two = |a, b, name| safetensors_of(&[record("a", "U8", "2", a), record(name, "U8", "2", b)], &[0; 4]);
    check(vec![
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "header claims 18446744073709551615 bytes"),
        (safetensors("{\"w\":", &[]), "header is truncated"),
        (safetensors("[1, 2]", &[]), "expected an object"),
        (safetensors("{} x", &[]), "trailing characters"),
        (safetensors(r#"{"w":{"dtype":"U8"}}"#, &[]), "needs all of"),
        (safetensors(r#"{"__metadata__":{"step":3}}"#, &[]), "expected a string"),
        (safetensors(&format!(r#"{{"w":{{"x":{}"#, "[".repeat(200_000)), &[]), "header is truncated"),
        (safetensors(r#"{"w":{"data_offsets":[0,1,2]}}"#, &[]), "a start and an end"),
        (safetensors(r#"{"w":{"data_offsets":[0]}}"#, &[]), "a start and an end"),
        (safetensors(r#"{"w":{"shape":[[1]]}}"#, &[]), "expected a size, found a list"),
        (safetensors(r#"{"w":{"dtype":7}}"#, &[]), "expected a string, found the number 7"),
        (safetensors(r#"{"w":{},}"#, &[]), "not valid"),
        (safetensors(r#"{"w\ud800":{}}"#, &[]), "not valid"),
        (one("F32", "1.0", [0, 4], &[0; 4]), "expected a size, found the number 1.0"),
        (one("F32", "2", [0, 8], &[0; 7]), "truncated"),
        (one("F32", "2", [0, 4], &[0; 4]), "takes 8 bytes, but its offsets span 4"),
        (one("F32", "1", [4, 0], &[0; 4]), "backwards"),
        (one("F32", "1", [0, 4], &[0; 6]), "2 bytes of its data belong to no tensor"),
        (one("F32", "-1", [0, 4], &[0; 4]), "-1"),
        (one("F32", "1000000000000", [0, 4_000_000_000_000], &[]), "truncated"),
        (one("F32", "4294967296,4294967296", [0, 0], &[]), "overflows"),
        (one("F32", "0,4294967296,4294967296", [0, 0], &[]), "overflows"),
        (one("U8", &["1"; 65].join(","), [0, 1], &[0]), "limit of 64"),
        (one("Q4", "2", [0, 1], &[0]), "tensor \"w\": its dtype \"Q4\" is unknown"),
        (two([0, 2], [1, 3], "b"), "\"a\" (0..2) and \"b\" (1..3) overlap"),
        (two([0, 2], [0, 2], "b"), "overlap"),
        (two([0, 2], [2, 4], "a"), "two tensors are named \"a\""),
    ]);
}

#[test]
fn bad_npy_files() {
    check(vec![
        (bytes_of("object.npy"), "object array"),
        (bytes_of("string.npy"), "string array"),
        (bytes_of("structured.npy"), "structured array"),
        (npy("<f16", "1,", &[0; 16]), "\"<f16\": it is unknown"),
        (npy("<M8[s]", "1,", &[0; 8]), "dates"),
        (npy("<f4", "3,", &[0; 11]), "takes 12 bytes, and only 11 follow"),
        (npy("<f4", "1,", &[0; 9]), "5 bytes after the array's data"),
        (npy("<f4", "1000000, 1000000", &[]), "truncated"),
        (npy("<f4", "4294967296, 4294967296", &[]), "overflows"),
        (npy("<f4", "-1,", &[]), "expected a size"),
        (npy("<f4", "99999999999999999999999,", &[]), "expected a size"),
        (npy("|u1", &"1,".repeat(65), &[0]), "limit of 64"),
        (npy_with("{'descr': '<f4'}", &[]), "needs all of"),
        (npy_with(&format!("{{'descr': {}", "[".repeat(200_000)), &[]), "not valid"),
        (npy_with(&" ".repeat((1 << 20) + 1), &[]), "the limit is 1048576"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".into(), "header claims 4294967307 bytes"),
        (b"\x93NUMPY\x04\x00\0\0\0\0".into(), "version is 4.0"),
    ]);
}

#[test]
fn bad_npz_files() {
    let array = npy("|u1", "2,", &[1, 2]);
    let len = array.len() as u32;
    check(vec![
        (zip(&["x.npy"], 0, &array, len), "checksum"),
        (zip(&["x.npy"], 0, &array, 4_000_000_000), "claims 4000000000 bytes, more than"),
        (zip(&["x.npy"], 8, &array, 4_000_000_000), "claims 4000000000 bytes, more than"),
        (zip(&["x.npy"], 8, &[0xff; 40], len), "damaged"),
        (zip(&["x.npy"], 12, &array, len), "compression method"),
        (zip(&["x.npy", "y.npy"], 0, &array, len), "overlap"),
        (zip(&["x.npy"], 0, &array[..array.len() - 1], len - 1), "truncated"),
        (npz_short_of(1_000_000, 2000), "but holds only"),
        (npz_short_of(3000, 2000), "truncated"),
    ]);
}

#[test]
fn a_damaged_npz_member_is_not_taken_for_an_unknown_dtype() {
    let scratch = Scratch::new();
    let path = scratch.path("x.npz");
    let tensors: TensorMap = [("x".to_owned(), sample(DType::Float32))].into_iter().collect();
    for compress in [false, true] {
        io::SaveOptions::new().compress(compress).save(&path, &tensors).unwrap();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[at] ^= 0x55;
            match io::load(scratch.write("flipped.npz", bytes)) {
                // Some bytes, such as dates, mean nothing to a reader.
                Ok(found) => assert!(found.values().map(describe).eq(tensors.values().map(describe)), "byte {at}"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Format, "byte {at}: {error}"),
            }
        }
    }
    for member in [b"not an array".to_vec(), npy("<U1", "1,", &[0; 4])] {
        let path = scratch.write("listed.npz", zip(&["x.npy"], 0, &member, member.len() as u32));
        assert_fails(io::Reader::open(path), &["x.npy", "damaged"]);
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let scratch = Scratch::new();
    for name in ["edges.safetensors", "float8.safetensors", "v2.npy", "fortran.npy", "zip64.npz"] {
        let whole = bytes_of(name);
        for len in 1..whole.len() {
            assert_fails(io::Reader::open(scratch.write(name, &whole[..len])), &[name, "truncated"]);
        }
    }
}

#[test]
fn a_file_cut_after_it_was_opened_is_refused() {
    let scratch = Scratch::new();
    let path = scratch.write("x.npy", npy("|u1", "4,", &[1; 4]));
    let reader = io::Reader::open(&path).unwrap();
    fs::write(&path, b"").unwrap();
    assert_fails(reader.read("x"), &["x.npy", "truncated"]);
}

#[test]
fn paths_that_are_not_files() {
    let scratch = Scratch::new();
    assert_fails(io::load(&scratch.0), &["is a folder"]);
    let error = io::load(scratch.path("absent.npy")).unwrap_err();
    let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
    assert_eq!((error.kind(), source.map(std::io::Error::kind)), (ErrorKind::Io, Some(std::io::ErrorKind::NotFound)));
    assert_eq!(io::load(scratch.write("empty", b"")).unwrap_err().kind(), ErrorKind::Format);
}

#[test]
fn names_from_files_are_escaped_and_cut_short() {
    let scratch = Scratch::new();
    let name = format!(r"\u001b[2J\n\u202e{}", "x".repeat(10_000));
    let path = scratch.write("x", safetensors_of(&[record(&name, r"\u0007", "", [0, 0])], &[]));
    let message = io::load(path).unwrap_err().to_string();
    assert!(message.contains(r"\u{1b}[2J\n\u{202e}xx") && message.contains(r"\u{7}"), "{message}");
    assert!(message.len() < 1000 && !message.contains(char::is_control), "{message}");
}
