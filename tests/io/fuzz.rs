//! Seeded mutation of good files. `IO_FUZZ_ROUNDS` makes the run longer, and `IO_FUZZ_SEED` makes it another.

use std::path::Path;
use std::{env, fs, panic};

use tensor_core::io::{self, Reader};
use tensor_core::{ErrorKind, TensorMap};

use crate::support::*;

/// SplitMix64, so that a seed means the same files whatever happens to the library's generator.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound.max(1) as u64) as usize
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}

const EDGES: [u64; 12] = [0, 1, 2, 64, 0xffff, 1 << 31, 0xffff_ffff, 1 << 32, 1 << 61, u64::MAX / 2, 1 << 63, u64::MAX];
const TOKENS: &str = r#"{ } [ ] ( ) , : " ' \ - . null True é \u0000 \u001b 0, 1e9 __metadata__ BOOL F64 |b1 >c16 |O"#;

fn mutate(file: &mut Vec<u8>, other: &[u8], random: &mut Random) {
    let at = random.below(file.len());
    let end = |len: usize| (at + len).min(file.len());
    let (range, replacement) = match random.below(9) {
        0 => (at..end(1), vec![file.get(at).unwrap_or(&0) ^ 1 << random.below(8)]),
        1 => (at..end(1), vec![random.below(256) as u8]),
        2 => (at..file.len(), vec![]),
        3 => (at..end(random.below(16)), vec![]),
        4 => {
            let width = 2 << random.below(3);
            (at..end(width), random.pick(&EDGES).to_le_bytes()[..width].to_vec())
        }
        5 => (at..end(random.below(4)), random.pick(&TOKENS.split(' ').collect::<Vec<_>>()).as_bytes().to_vec()),
        6 => (at..at, other.iter().skip(random.below(other.len())).take(random.below(80)).copied().collect()),
        _ => {
            let start = (at..file.len()).find(|&at| file[at].is_ascii_digit()).unwrap_or(at);
            let digits = file[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            (start..start + digits, random.pick(&EDGES).to_string().into_bytes())
        }
    };
    // Mostly the header's length is mended, or few mutants would get past that first check.
    let (field, header) = if file.starts_with(b"\x93NUMPY\x01") { (8, 10) } else { (0, 8) };
    if file.len() > header && range.start >= header && file[header] == b'{' && random.below(8) > 0 {
        let length = usize::from(u16::from_le_bytes([file[field], file[field + 1]]));
        if range.end <= header + length {
            let mended = (length + replacement.len() - range.len()) as u16;
            file[field..field + 2].copy_from_slice(&mended.to_le_bytes());
        }
    }
    file.splice(range, replacement);
}

/// Whether the file loaded. What does load must match its listing and, if `resave` is given, survive a save.
fn exercise(path: &Path, resave: Option<&Path>) -> bool {
    let check = |error: tensor_core::Error| {
        let message = error.to_string();
        assert!(message.contains(path.to_str().unwrap()) && !message.contains(char::is_control), "{message:?}");
        assert_ne!(error.kind(), ErrorKind::Memory, "{message}");
    };
    let Ok(reader) = Reader::open(path).map_err(check) else { return false };
    let mut tensors = TensorMap::new();
    for entry in reader.entries() {
        if let Ok(tensor) = reader.read(entry.name()).map_err(check) {
            assert_eq!((Some(tensor.dtype()), tensor.shape()), (entry.dtype(), entry.shape()));
            if let Ok(packed) = reader.read_quantized(entry.name()).map_err(check) {
                assert_eq!(describe(&packed.dequantize::<f32>().into()), describe(&tensor));
            }
            tensors.insert(entry.name(), tensor);
        }
    }
    // A whole load shares storages, which single reads don't.
    let whole = io::load(path).map_err(check).ok();
    assert_eq!(whole.is_some(), tensors.len() == reader.entries().len());
    // A view with a stride of 0 can have any size.
    let small = tensors.values().all(|tensor| tensor.numel() < 100_000);
    if let Some(copy) = resave.filter(|copy| small && io::save(copy, whole.as_ref().unwrap_or(&tensors)).is_ok()) {
        *tensors.metadata_mut() = whole.as_ref().map(|whole| whole.metadata().clone()).unwrap_or_default();
        assert_same(&io::load(copy).unwrap(), &tensors);
    }
    whole.is_some()
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn mutated_files_load_or_fail_cleanly() {
    let (rounds, seed) = (setting("IO_FUZZ_ROUNDS", 5000), setting("IO_FUZZ_SEED", 1));

    let scratch = Scratch::new();
    let mut paths = Vec::new();
    for folder in ["", "sharded", "written", "torch", "paddle", "gguf"] {
        paths.extend(fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path()));
    }
    // zeros.npz unpacks to 4 MB, which would take most of the time.
    paths.retain(|path| path.is_file() && !path.ends_with("zeros.npz"));
    paths.sort();
    // The copies are there for mutated indexes to find their shards.
    let copy =
        |path: &Path| fs::read(scratch.write(path.file_name().unwrap().to_str().unwrap(), fs::read(path).unwrap()));
    let corpus: Vec<_> = paths.iter().map(|path| copy(path).unwrap()).collect();

    let mut random = Random(seed);
    let mut loaded = 0;
    for round in 0..rounds {
        let mut file = random.pick(&corpus).clone();
        for _ in 0..=random.below(3) {
            mutate(&mut file, random.pick(&corpus).as_slice(), &mut random);
        }
        // Overwriting would make some file systems flush each time.
        let _ = fs::remove_file(scratch.path("mutant"));
        let path = scratch.write("mutant", &file);
        let resave = (round % 50 == 0).then(|| scratch.path(["copy.safetensors", "copy.npz"][random.below(2)]));
        match panic::catch_unwind(|| exercise(&path, resave.as_deref())) {
            Ok(whole) => loaded += u64::from(whole),
            Err(_) => panic!("round {round} of seed {seed} failed on b\"{}\"", file.escape_ascii()),
        }
    }
    println!("{loaded} of {rounds} mutants loaded");
    assert!(loaded > rounds / 50 && loaded < rounds / 2, "the mutations are too harsh or too mild: {loaded} loaded");
}

/// Half of the changes keep every length, since a protocol buffer rarely survives any other.
#[test]
#[cfg(feature = "onnx")]
fn mutated_onnx_files_run_or_fail_cleanly() {
    use crate::imported::{models, recorded};
    use tensor_core::{Device, jit::Program};

    let (rounds, seed) = (setting("IO_FUZZ_ROUNDS", 5000) / 5, setting("IO_FUZZ_SEED", 1));
    let read = |path: &std::path::PathBuf| (fs::read(path).unwrap(), recorded(path, "0/in/", Device::Cpu));
    let corpus = Vec::from_iter(models().iter().map(read).filter(|(file, _)| file.len() < 8000));
    // The library turns an operator's panic into an error, so only a hook sees it.
    thread_local!(static PANICS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        PANICS.set(PANICS.get() + 1);
        report(info);
    }));
    let (mut random, mut loaded) = (Random(seed), 0);
    for round in 0..rounds {
        let (mut file, inputs) = random.pick(&corpus).clone();
        if round % 2 == 0 {
            mutate(&mut file, &random.pick(&corpus).0, &mut random);
        } else {
            // The small bytes are the lengths, sizes, attributes and dtypes.
            let places = Vec::from_iter((0..file.len()).filter(|&at| file[at] < 8 || file[at].is_ascii_digit()));
            let at = *random.pick(&places);
            file[at] = if file[at] < 8 { random.below(10) as u8 } else { b'0' + random.below(10) as u8 };
        }
        let outcome = Program::from_bytes(&file).and_then(|program| {
            loaded += 1;
            Program::from_bytes(&program.to_bytes()?).expect("what was saved loads");
            (0..3).try_for_each(|_| program.run_named(&inputs).map(drop))
        });
        let message = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        assert!(PANICS.get() == 0 && !message.contains(char::is_control), "round {round} of seed {seed}: {message:?}");
    }
    assert!(loaded > rounds / 50, "the mutations are too harsh: {loaded} loaded");
}
