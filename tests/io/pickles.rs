//! What `torch.save` and `paddle.save` wrote, as `scripts/record_checkpoints.py` had them do.

use tensor_core::io::{self, Reader};
use tensor_core::{ErrorKind, nn, prelude::*};

use crate::bad_files::{bytes_of, check};
use crate::support::*;

/// Both ways to read must give `expected`.
#[track_caller]
pub fn assert_holds(name: &str, expected: &TensorMap) {
    assert_same(&io::load(fixture(name)).unwrap(), expected);
    let reader = Reader::open(fixture(name)).unwrap();
    for (key, tensor) in expected {
        assert_eq!(reader.entry(key), Some(&io::Entry::new(key, tensor.dtype(), tensor.shape())), "{name}");
        assert_eq!(describe(&reader.read(key).unwrap()), describe(tensor), "{name}: {key}");
    }
}

fn samples(names: &str) -> TensorMap {
    names.split(' ').map(|name| (name, sample(name.parse().unwrap()))).collect()
}

const COMMON: &str = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128";

fn replaced(name: &str, from: &[u8], to: &[u8]) -> Vec<u8> {
    let bytes = bytes_of(name);
    let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
    [&bytes[..at], to, &bytes[at + from.len()..]].concat()
}

#[test]
fn every_dtype_loads() {
    for name in ["torch/dtypes.pt", "torch/dtypes_older.pt"] {
        assert_holds(name, &samples(&format!("{COMMON} uint16 uint32 uint64")));
    }
    for protocol in 2..=4 {
        assert_holds(&format!("paddle/dtypes_{protocol}.pdparams"), &samples(COMMON));
    }
    for name in ["torch.pt", "torch_legacy.pt"] {
        assert_holds(name, &[("w", Tensor::new([1f32]))].into());
    }
}

#[test]
fn views_and_parameters_load() {
    let grid = Tensor::<f32>::new([[0.0, 1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0], [8.0, 9.0, 10.0, 11.0]]);
    let mut expected = TensorMap::from([
        ("grid", grid.clone()),
        ("tied", grid.clone()),
        ("transposed", grid.t()),
        ("inner", Tensor::new([[5.0, 7.0], [9.0, 11.0]])),
        ("expanded", Tensor::new([[1.0, 2.0]; 3])),
        ("windows", Tensor::new([[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]])),
        ("scalar", Tensor::new(11.0)),
        ("empty", Tensor::zeros([0, 4])),
        ("parameter", grid.select(0, 1)),
        ("noted", grid.select(0, 2)),
        ("buffer", grid.select(0, 0)),
        ("negated", Tensor::new([2.0, -4.0])),
    ]);
    expected.insert("conjugate", Tensor::new([Complex::new(1f32, -2.0), Complex::new(3.0, 4.0)]));
    for name in ["views", "views_older", "views_big", "views_unchecked"] {
        assert_holds(&format!("torch/{name}.pt"), &expected);
    }
}

#[test]
fn views_of_one_storage_share_memory_until_one_is_written() {
    let mut tensors = io::load(fixture("torch/views.pt")).unwrap();
    let [grid, mut tied, row] = ["grid", "tied", "parameter"].map(|name| tensors.get::<f32>(name).unwrap());
    let start = |tensor: &Tensor<f32>| tensor.as_slice().unwrap().as_ptr();
    assert_eq!((start(&tied), start(&row)), (start(&grid), start(&grid).wrapping_add(4)));
    tensors.retain(|_, _| false);
    tied += 1;
    assert_eq!((grid.sum(..).item(), tied.sum(..).item()), (66.0, 78.0));
}

#[test]
fn a_lone_tensor_takes_the_stem() {
    for (name, stem) in
        [("torch/lone.pt", "lone"), ("torch/lone_older.pt", "lone_older"), ("paddle/lone.pdtensor", "lone")]
    {
        assert_holds(name, &[(stem, Tensor::new([1i64, 2, 3]))].into());
    }
}

#[test]
fn nested_objects_flatten_to_dotted_keys() {
    let mut expected = TensorMap::from([
        ("state_dict.0.weight", Tensor::new([[2f32]])),
        ("optimizer.state.0.step", Tensor::new(3.0)),
        ("twice.0.0", Tensor::new(1.5)),
        ("twice.1.0", Tensor::new(1.5)),
        ("default.1.a.0", Tensor::new(4.0)),
    ]);
    expected.insert("arguments.hidden", Tensor::<i16>::ones([2]));
    expected.insert("skipped.1", Tensor::<i64>::arange(0, 300, 1));
    let metadata = [
        ("optimizer.groups.0.betas.0", "0.9"),
        ("optimizer.groups.0.betas.1", "1e-8"),
        ("epoch", "7"),
        ("arguments.rate", "0.1"),
        ("skipped.0", "0.5"),
        ("integers.0", "-1"),
        ("integers.1", "300"),
        ("integers.2", "-2147483649"),
        ("integers.3", "18446744073709551616"),
        ("integers.4", "-1180591620717411303424"),
        ("done", "false"),
        ("note", &"größe\n".repeat(60)),
    ];
    expected.metadata_mut().extend(metadata.map(|(key, value)| (key.into(), value.into())));
    for form in ["2", "3", "4", "5", "older"] {
        let name = format!("torch/nested_{form}.pt");
        assert_holds(&name, &expected);
        assert!(io::load(fixture(&name)).unwrap().keys().eq(expected.keys()));
    }

    let mut expected = TensorMap::from([("model.none", Tensor::<f32>::zeros([0, 2])), ("list.0", Tensor::new(2.5))]);
    expected.insert("model.b", Tensor::from_vec((0..=255u8).collect(), [256]));
    expected.insert("list.1", Tensor::new([7i32]));
    expected.metadata_mut().insert("epoch".into(), "3".into());
    (2..=4).for_each(|protocol| assert_holds(&format!("paddle/nested_{protocol}.pdopt"), &expected));
}

#[test]
fn shards_load_under_their_index() {
    assert_holds("torch/pytorch_model.bin.index.json", &samples("float32 int64 bool"));
}

#[test]
fn paddles_arrays_load_sliced_and_in_any_order() {
    assert_holds("paddle/sliced.pdparams", &[("w", Tensor::new([[0f32, 1.0, 2.0], [3.0, 4.0, 5.0]]))].into());
    let cube = Tensor::from_vec((0..24i16).collect(), [2, 3, 4]);
    let expected = ["rows", "fortran", "permuted", "big", "again"].map(|name| (name, &cube)).into();
    [4, 5].into_iter().for_each(|protocol| assert_holds(&format!("paddle/orders_{protocol}.pdparams"), &expected));
}

/// As the manual does it.
#[test]
fn a_paddle_model_gives_paddles_results_in_our_layers() {
    let mut model = (nn::Linear::<f32>::new(3, 4), nn::BatchNorm::<f32>::new(4), nn::Linear::<f32>::new(4, 2));
    let mut weights = model.state_dict();
    for (name, tensor) in &io::load(fixture("paddle/model.pdparams")).unwrap() {
        let name = name.replace("._mean", ".running_mean").replace("._variance", ".running_var");
        let is_linear = name == "0.weight" || name == "2.weight";
        weights.insert(name, if is_linear { tensor.cast::<f32>().t() } else { tensor.cast() });
    }
    model.load_state_dict(&weights).unwrap();
    model.eval();
    let results = io::load(fixture("paddle/model_results.npz")).unwrap();
    let y = model.2.forward(&model.1.forward(&model.0.forward(&results.get("x").unwrap())));
    assert!(y.allclose(&results.get("y").unwrap(), 1e-5, 1e-6));
}

#[test]
fn what_is_no_dense_tensor_is_refused_by_name_and_the_rest_can_be_read() {
    for name in ["torch/model.pt", "torch/model_in_dict.pt"] {
        assert_fails(Reader::open(fixture(name)), &[name, "state_dict"]);
    }
    assert_fails(io::load(fixture("torch/odd.pt")), &["\"model\"", "state_dict"]);
    for name in ["torch/odd.pt", "torch/odd_older.pt"] {
        let reader = Reader::open(fixture(name)).unwrap();
        assert_eq!(reader.get::<f32>("dense").unwrap().to_vec(), [1.0]);
        for (key, words) in [
            ("sparse", "sparse_tensor"),
            ("meta", "meta_tensor"),
            ("quantized", "qtensor"),
            ("exponents", "float8_e8m0fnu"),
        ] {
            assert_fails(reader.read(key), &[name, key, words]);
        }
    }
}

#[test]
fn a_call_in_a_pickle_is_only_data() {
    let scratch = Scratch::new();
    let folder = scratch.path("made").into_os_string().into_string().unwrap();
    let text = [&b"X"[..], &(folder.len() as u32).to_le_bytes(), folder.as_bytes()].concat();
    let file = [&b"\x80\x02](cos\nmkdir\n"[..], &text, b"\x85RK\x07e."].concat();
    let loaded = io::load(scratch.write("x.pt", file)).unwrap();
    assert_eq!((loaded.len(), loaded.metadata()), (0, &[("1".into(), "7".into())].into()));
    assert_eq!(scratch.names(), ["x.pt"]);
}

#[test]
fn python_2_wrote_strings_integers_and_ordered_dicts_in_other_ways() {
    let file = b"\x80\x02ccollections\nOrderedDict\nq\x01](](U\x04stepI5000000000\ne](U\x01aT\x01\0\0\0bee\x85R.";
    let loaded = io::load(Scratch::new().write("x", file)).unwrap();
    assert_eq!(loaded.metadata(), &[("step".into(), "5000000000".into()), ("a".into(), "b".into())].into());
}

#[test]
fn bad_pickles() {
    // Its view is an offset, a shape and strides.
    let lone = |view: &[u8]| replaced("torch/lone_older.pt", b"QK\0K\x03\x85q\x06K\x01\x85", &[b"Q", view].concat());
    let nested = |depth| [&b"\x80\x02N"[..], &vec![0x85; depth], b"."].concat();
    assert!(io::load(Scratch::new().write("x", nested(100))).unwrap().is_empty());
    check(vec![
        (lone(b"K\x01K\x03\x85K\x01\x85"), "from offset 1 lies outside its storage of 3 elements"),
        (lone(b"K\0K\x04\x85K\x01\x85"), "outside its storage"),
        (lone(b"K\0K\x02\x85\x8a\x08\0\0\0\0\0\0\0\x40\x85"), "outside its storage"),
        (lone(b"K\x02K\x03\x85J\xff\xff\xff\xff\x85"), "-1 stands where"),
        (lone(b"K\0K\x03\x85)"), "1 sizes and 0 strides"),
        (lone(b"K\0\x8a\x08\0\0\0\0\0\0\0\x40\x85K\0\x85"), "overflows"),
        (lone(&[&b"K\0("[..], &b"K\x01".repeat(65), b"t2"].concat()), "the limit is 64"),
        (replaced("torch/lone_older.pt", b"LongStorage", b"OddsStorage"), "unknown class \"OddsStorage\""),
        (replaced("torch/lone.pt", &[1, 0, 0, 0, 0, 0, 0, 0, 2], &[9; 9]), "checksum"),
        (replaced("torch/lone.pt", b"K\x03\x85", b"K\x02\x85"), "checksum"),
        (replaced("torch/views_unchecked.pt", b"X\x01\0\0\x000", b"X\x01\0\0\x009"), "\"9\" is missing"),
        (replaced("paddle/lone.pdtensor", b"K\x03\x85", b"K\x04\x85"), "takes 32 bytes, and it has 24"),
        (replaced("paddle/nested_2.pdopt", b"\xc3\xbf", b"\xc4\xbf"), "does not spell"),
        (replaced("paddle/sliced.pdparams", b"slices", b"pieces"), "is missing"),
        (replaced("paddle/sliced.pdparams", b"K\x02K\x03\x86", b"K\x02K\x02\x86"), "don't add up"),
        (nested(101), "limit of 100"),
        (b"\x80\x02]2a.".into(), "contain themselves"),
        ([&b"\x80\x05"[..], &vec![0x98; 8_000_000]].concat(), "limit of 8000000"),
        (b"\x80\x02h\x05.".into(), "never made"),
        (b"\x80\x02N(\x85.".into(), "lacks its operands"),
        (b"\x80\x02Nt.".into(), "lacks its mark"),
        (b"\x80\x02NNa.".into(), "can't hold"),
        (b"\x80\x02\xff".into(), "0xff is no opcode"),
        (b"\x80\x05\x97.".into(), "not in the file"),
        (b"\x80\x02cargparse\nNamespace\n)\x81.".into(), "\"argparse.Namespace\", not tensors"),
    ]);
}

#[test]
fn a_pickle_cut_anywhere_is_refused() {
    let scratch = Scratch::new();
    for name in ["torch/lone.pt", "torch/lone_older.pt", "paddle/lone.pdtensor", "paddle/sliced.pdparams"] {
        let whole = bytes_of(name);
        for len in 1..whole.len() {
            let error = Reader::open(scratch.write("cut", &whole[..len])).unwrap_err();
            assert!(error.kind() == ErrorKind::Format && error.to_string().contains("truncated"), "{len}: {error}");
        }
    }
}

#[test]
fn damage_to_a_storage_shows_in_a_read_of_any_part_of_it() {
    let scratch = Scratch::new();
    let path = scratch.write("x", replaced("torch/views.pt", &11f32.to_le_bytes(), &12f32.to_le_bytes()));
    assert_fails(Reader::open(path).unwrap().read("parameter"), &["\"parameter\"", "checksum"]);
}

#[test]
fn named_tuples_load_as_tuples() {
    let file = io::load(fixture("torch/named_tuples.pt")).unwrap();
    for (key, value) in [("pair.0", 1.0), ("pair.1.w", 0.0), ("max.0", 5.0), ("max.1", 1.0)] {
        assert_eq!(file[key].cast::<f32>().to_vec(), [value], "{key}");
    }
    assert_eq!(file.len(), 4);
}

#[test]
fn tensors_from_plain_pickle_are_refused() {
    assert_fails(io::load(fixture("torch/dumped.pkl")), &["pickle.dump", "torch.save"]);
}

#[test]
fn uint16_is_bfloat16_only_in_paddles_files() {
    // `pickle.dumps({"ids": numpy.array([1, 50256], "u2")}, 3)`
    let (scratch, plain) = (
        Scratch::new(),
        b"\x80\x03}X\x03\x00\x00\x00idscnumpy._core.multiarray\x0a_reconstruct\x0acnumpy\x0andarray\x0aK\x00\
        \x85C\x01b\x87R(K\x01K\x02\x85cnumpy\x0adtype\x0aX\x02\x00\x00\x00u2\x89\x88\x87R(K\x03X\x01\x00\
        \x00\x00<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89C\x04\x01\x00P\xc4tbs.",
    );
    let ids = io::load(scratch.write("tokens.pkl", plain)).unwrap().get::<u16>("ids").unwrap();
    assert_eq!(ids.to_vec(), [1, 50256]);
    assert_eq!(io::load(scratch.write("static.pdparams", plain)).unwrap()["ids"].dtype(), DType::BFloat16);
    let renamed = scratch.write("renamed.pkl", std::fs::read(fixture("paddle/dtypes_4.pdparams")).unwrap());
    assert_eq!(io::load(renamed).unwrap()["bfloat16"].dtype(), DType::BFloat16);
}
