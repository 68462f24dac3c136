//! Files that NumPy, safetensors and huggingface_hub wrote, and files that this library wrote when it was new.

use std::fs;

use tensor_core::io::{self, Reader};
use tensor_core::prelude::*;

use crate::support::*;

fn load(name: &str) -> TensorMap {
    io::load(fixture(name)).unwrap()
}

fn load_bytes(bytes: Vec<u8>) -> TensorMap {
    io::load(Scratch::new().write("x.bin", bytes)).unwrap()
}

#[test]
fn npy_files_load_under_their_stem() {
    let rows: [(&str, AnyTensor); 10] = [
        ("fortran", Tensor::<i8>::new([[0, 1, 2], [3, 4, 5]]).into()),
        ("fortran_big_endian", Tensor::<f32>::from_vec((0..24u8).map(f32::from).collect(), [2, 3, 4]).into()),
        ("big_endian", Tensor::<i16>::new([1, 258]).into()),
        ("scalar", Tensor::<f64>::new(2.5).into()),
        ("empty", Tensor::<f32>::zeros([0, 3]).into()),
        ("bool", sample(DType::Bool)),
        ("uint8", sample(DType::UInt8)),
        ("int8", sample(DType::Int8)),
        ("v2", sample(DType::Float32)),
        ("v3", sample(DType::Float32)),
    ];
    for (name, expected) in rows {
        assert_same(&load(&format!("{name}.npy")), &TensorMap::from([(name, expected)]));
    }
    assert!(fs::read(fixture("fortran.npy")).unwrap().ends_with(&[0, 3, 1, 4, 2, 5]));
}

#[test]
fn arrays_appended_to_a_npy_file_are_all_loaded() {
    let expected = [("appended", sample(DType::Int16)), ("appended.1", sample(DType::Float64))];
    assert_same(&load("appended.npy"), &expected.into());
}

#[test]
fn npy_headers_from_other_writers_load() {
    for header in [
        r#"{"shape":(1,2),"fortran_order":False,"descr":"<i2"}"#,
        "{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }\n",
        "{ 'descr' : '<i2' ,\n 'fortran_order' : True , 'shape' : ( 1 , 2 , ) }",
        &format!("{{'descr': '<i2', 'fortran_order': False, 'shape': (1, 2)}}{}\n", " ".repeat(70_000)),
    ] {
        assert_same(&load_bytes(npy_with(header, &[1, 0, 2, 1])), &[("x", Tensor::<i16>::new([[1, 258]]))].into());
    }
}

/// The dtypes are those of `numpy.dtype(descr)` on 64-bit Linux.
#[test]
fn npy_dtypes_load_in_each_of_numpys_spellings() {
    for (dtype, spellings) in [
        (DType::Bool, "? |? bool"),
        (DType::Int8, "b |b byte int8"),
        (DType::UInt8, "B =B uint8"),
        (DType::Int16, "h <h short"),
        (DType::UInt16, "H uint16"),
        (DType::Int32, "i <i intc"),
        (DType::UInt32, "I <I"),
        (DType::Int64, "q <q l p i8 int int64"),
        (DType::UInt64, "Q <L u8 uint"),
        (DType::Float16, "e <e half"),
        (DType::Float32, "f <f f4 float32"),
        (DType::Float64, "d <d float double"),
        (DType::Complex64, "F <F complex64"),
        (DType::Complex128, "D <D complex"),
    ] {
        for descr in spellings.split(' ') {
            assert_eq!(load_bytes(npy(descr, "2,", &vec![0; 2 * dtype.size()]))["x"].dtype(), dtype, "{descr}");
        }
    }
    assert_eq!(load_bytes(npy(">h", "", &[1, 2])).get::<i16>("x").unwrap().item(), 258);
    for descr in ["<F4", "<U4", "I4", "g", "G", "c", "f32", "bfloat16"] {
        assert_fails(io::load(Scratch::new().write("x.npy", npy(descr, "", &[0; 4]))), &[descr]);
    }
}

#[test]
fn numpys_codes_are_case_sensitive_as_dtype_names() {
    for name in ["F4", "<U4", "U4", "<U8", "U1", "F8", "<F8", "I4", "C8", "C16", "B1", "np.F4"] {
        assert_fails(name.parse::<DType>(), &[name, "not a dtype"]);
    }
    let parsed = ["f4", " <u4 ", "U8", "<u8", "F16", "b1", "NP.f8"].map(|name| name.parse::<DType>().unwrap());
    assert_eq!(parsed.map(|dtype| dtype.to_string()).join(" "), "float32 uint32 uint8 uint64 float16 bool float64");
}

#[test]
fn npz_files_hold_every_numpy_dtype() {
    for name in ["stored.npz", "deflated.npz", "swapped.npz"] {
        assert_same(&load(name), &samples_without(DType::BFloat16));
    }
    assert!(load("nothing.npz").is_empty());
    assert_eq!(load("zeros.npz").get::<f32>("arr_0").unwrap().into_vec(), vec![0.0; 1 << 20]);
    assert_same(&load("zip64.npz"), &[("int64", sample(DType::Int64)), ("float32", sample(DType::Float32))].into());
}

#[test]
fn safetensors_files_hold_every_dtype_but_complex128() {
    let mut expected = samples_without(DType::Complex128);
    expected.metadata_mut().extend([("format".into(), "pt".into()), ("note".into(), "größe \"1\"\n".into())]);
    assert_same(&load("all.safetensors"), &expected);
}

#[test]
fn safetensors_files_may_hold_next_to_nothing() {
    let mut edges = TensorMap::from([("empty", Tensor::<f32>::zeros([0, 3]))]);
    edges.insert("scalar", Tensor::new(7i64));
    assert_same(&load("edges.safetensors"), &edges);
    assert_same(&load("empty_metadata.safetensors"), &edges);
    assert_same(&load("nothing.safetensors"), &TensorMap::new());
    assert_same(&load_bytes(safetensors(r#"{"__metadata__":null}"#, &[])), &TensorMap::new());
    let only_metadata = load("only_metadata.safetensors");
    assert_eq!((only_metadata.len(), only_metadata.metadata()["a"].as_str()), (0, "b"));
}

#[test]
fn unaligned_safetensors_data_loads() {
    let records = [record("a", "U8", "1", [0, 1]), record("b", "F32", "", [1, 5])];
    let loaded = load_bytes(safetensors_of(&records, &[9, 0, 0, 0xc0, 0x3f]));
    assert_eq!((loaded.get::<u8>("a").unwrap().item(), loaded.get::<f32>("b").unwrap().item()), (9, 1.5));
}

#[test]
fn any_byte_but_zero_is_true() {
    let bytes = [2, 0, 255, 1];
    for file in [npy("|b1", "4,", &bytes), safetensors_of(&[record("x", "BOOL", "4", [0, 4])], &bytes)] {
        let mask = load_bytes(file).get::<bool>("x").unwrap();
        assert_eq!(mask.to_vec().into_iter().map(u8::from).collect::<Vec<_>>(), [1, 0, 1, 1]);
    }
}

#[test]
fn content_decides_the_format() {
    let scratch = Scratch::new();
    for (from, to) in [("all.safetensors", "a.npz"), ("stored.npz", "b.safetensors"), ("deflated.npz", "c")] {
        assert_same(&io::load(scratch.write(to, fs::read(fixture(from)).unwrap())).unwrap(), &load(from));
    }
}

#[test]
fn a_header_length_may_spell_another_formats_magic() {
    for magic in [b"{\0", b"\x80\x02", b"\x1f\x8b", b"<!", b" {", b"PK"] {
        let header = format!("{{{}}}", record("x", "U8", "", [0, 1]));
        let padded = format!("{header:0$}", usize::from(u16::from_le_bytes(*magic)));
        assert_eq!(load_bytes(safetensors(&padded, &[5])).get::<u8>("x").unwrap().item(), 5);
    }
}

#[test]
fn an_unknown_dtype_leaves_the_other_tensors_readable() {
    let scratch = Scratch::new();
    for (path, bad, spelling, good, dtype) in [
        (with_unknown_dtype(&scratch), "codes", "F8_E8M0", "float32", DType::Float32),
        (fixture("mixed.npz"), "labels", "<U3", "größe/x", DType::Int32),
    ] {
        let file = path.file_name().unwrap().to_str().unwrap();
        assert_fails(io::load(&path), &[file, bad, spelling]);
        let reader = Reader::open(&path).unwrap();
        let entry = reader.entry(bad).unwrap();
        assert_eq!((entry.dtype(), entry.dtype_name().as_str()), (None, spelling));
        assert_fails(reader.read(bad), &[file, bad, spelling]);
        assert_eq!(describe(&reader.read(good).unwrap()), describe(&sample(dtype)));
    }
}

/// These files stand for what users have saved. Never regenerate them.
#[test]
fn files_written_by_the_first_release_still_load() {
    let with_metadata = |mut tensors: TensorMap| {
        tensors.metadata_mut().insert("format".into(), "pt".into());
        tensors
    };
    for name in ["written/model.safetensors", "written/sharded.safetensors.index.json"] {
        assert_same(&load(name), &with_metadata(samples_without(DType::Complex128)));
    }
    for name in ["written/stored.npz", "written/deflated.npz"] {
        assert_same(&load(name), &with_metadata(samples_without(DType::BFloat16)));
    }
    assert_same(&load("written/float32.npy"), &[("float32", sample(DType::Float32))].into());
}

#[test]
fn float8_loads_as_pytorch_saves_it_and_is_saved_as_safetensors() {
    assert_eq!(load("float8.safetensors").get::<f8e4m3>("codes").unwrap().float().to_vec(), [1.0, -2.0, 0.5]);
    let (scratch, expected) = (Scratch::new(), TensorMap::from(FLOAT8.map(|dtype| (dtype.to_string(), sample(dtype)))));
    assert_same(&load("torch/float8.pt"), &expected);
    assert_same(&load("torch/float8_older.pt"), &expected);
    io::save(scratch.path("x.safetensors"), &expected).unwrap();
    assert_same(&io::load(scratch.path("x.safetensors")).unwrap(), &expected);
    assert_fails(io::save(scratch.path("x.npz"), &expected), &["float8_e4m3fn", ".safetensors", "float32"]);
}
