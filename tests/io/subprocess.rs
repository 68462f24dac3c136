//! Kills, full disks and memory limits. Each test runs itself again in a child process, which takes the blow.
//!
//! Under an emulator or a memory checker, leave these out with `--skip subprocess`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tensor_core::ErrorKind;
use tensor_core::io::{self, Reader, SaveOptions};
use tensor_core::prelude::*;

use crate::races;
use crate::support::*;

const FORMATS: [&str; 4] = ["x.safetensors", "x.npz", "x.npy", "x.safetensors.index.json"];

/// In the child, the path that it is to work on.
fn child_path() -> Option<PathBuf> {
    env::var_os("IO_TEST_CHILD").map(PathBuf::from)
}

/// The calling test as a child process, after the shell commands in `limits`.
fn child(limits: &str, path: &Path) -> Command {
    child_of(&std::thread::current(), limits, path)
}

fn child_of(test: &std::thread::Thread, limits: &str, path: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{limits}\nexec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", test.name().unwrap()]).env("IO_TEST_CHILD", path);
    command
}

#[track_caller]
fn assert_passes(mut child: Command) {
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
}

fn filled(value: u8, len: usize) -> TensorMap {
    TensorMap::from([("x", Tensor::from_vec(vec![value; len], [len]))])
}

#[test]
fn a_kill_while_rewriting_a_file_leaves_it_whole() {
    if let Some(path) = child_path() {
        let reader = Reader::open(&path).unwrap();
        let mut writer = SaveOptions::new().create(&path, reader.entries().cloned(), reader.metadata()).unwrap();
        let half_then_hang = (0..2).map(|part| {
            if part == 1 {
                println!("\nhalf written");
                std::io::stdin().read_line(&mut String::new()).unwrap();
            }
            Tensor::<u8>::zeros([50_000])
        });
        writer.write_parts("x", half_then_hang).unwrap();
        return writer.finish().unwrap();
    }
    for name in FORMATS {
        let scratch = Scratch::new();
        let path = scratch.path(name);
        io::save(&path, &filled(1, 100_000)).unwrap();
        let mut child = child("", &path).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let reached =
            BufReader::new(child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "half written");
        child.kill().unwrap();
        assert!(reached && !child.wait().unwrap().success());
        assert_same(&io::load(&path).unwrap(), &filled(1, 100_000));

        io::save(&path, &filled(2, 3)).unwrap();
        assert_same(&io::load(&path).unwrap(), &filled(2, 3));
    }
}

/// A limit on file size fails a write part of the way, as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_leaves_the_old_file_whole_and_nothing_else() {
    if let Some(path) = child_path() {
        let error = io::save(&path, &io::load(&path).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        return assert!(error.to_string().contains(path.to_str().unwrap()));
    }
    for name in FORMATS {
        let scratch = Scratch::new();
        io::save(scratch.path(name), &filled(1, 100_000)).unwrap();
        let names = scratch.names();
        assert_passes(child("trap '' XFSZ; ulimit -f 20", &scratch.path(name)));
        assert_same(&io::load(scratch.path(name)).unwrap(), &filled(1, 100_000));
        assert_eq!(scratch.names(), names);
    }
}

#[test]
fn processes_see_and_leave_one_whole_checkpoint() {
    if let Some(path) = child_path() {
        return races::save_and_load(&path, env::var("IO_TEST_SAVER").unwrap().parse().unwrap());
    }
    let test = std::thread::current();
    for name in races::RACED {
        races::race(name, |path, saver| {
            assert_passes(child_of(&test, &format!("export IO_TEST_SAVER={saver}"), path));
        });
    }
}

#[test]
fn a_checkpoint_may_have_more_shards_than_a_process_may_open() {
    if let Some(path) = child_path() {
        let count = env::var("IO_TEST_SHARDS").unwrap().parse().unwrap();
        races::save_marked(&path, count, 7);
        let tensors = io::load(&path).unwrap();
        assert_eq!(tensors.len(), count);
        return tensors.values().for_each(|tensor| assert_eq!(tensor.cast::<u8>().to_vec(), [7; 4]));
    }
    for (shards, files) in [(1100, 1024), (100, 32)] {
        let limits = format!("ulimit -n {files}; export IO_TEST_SHARDS={shards}");
        assert_passes(child(&limits, &Scratch::new().path(races::INDEX)));
    }
}

/// A file that starts with `start` and goes on with `zeros` bytes that take no room on the disk.
fn sparse(path: &Path, start: &[u8], zeros: u64) {
    fs::write(path, start).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len(start.len() as u64 + zeros).unwrap();
}

#[test]
fn claims_cost_no_memory_and_real_excess_is_an_error() {
    let Some(folder) = child_path() else {
        return assert_passes(child("ulimit -d 65536", &Scratch::new().0));
    };
    let path = folder.join("x");
    let gigabyte = safetensors_of(&[record("x", "U8", "1000000000", [0, 1_000_000_000])], &[]);
    let header_of = |length: u64| [&length.to_le_bytes()[..], b"{"].concat();
    for (start, zeros, kind, cause) in [
        (gigabyte.clone(), 0, ErrorKind::Format, "truncated"),
        (npy("|u1", "1000000000,", &[]), 0, ErrorKind::Format, "truncated"),
        (npz_short_of(1_000_000_000, 1_000_000), 0, ErrorKind::Format, "holds only"),
        (header_of(100_000_000), 100_000_000, ErrorKind::Format, "not valid"),
        (header_of(100_000_001), 100_000_001, ErrorKind::Format, "the limit is 100000000"),
        (br#"{"weight_map":"#.to_vec(), 100_000_000, ErrorKind::Format, "the limit is 100000000"),
        (b"\x93NUMPY\x02\0\0\0\0\x40".to_vec(), 1 << 30, ErrorKind::Format, "the limit is 1048576"),
        (gigabyte, 1_000_000_000, ErrorKind::Memory, "tensor \"x\""),
    ] {
        sparse(&path, &start, zeros);
        let error = io::load(&path).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
    assert_eq!(Reader::open(&path).unwrap().entry("x").unwrap().shape(), [1_000_000_000]);
}

#[test]
#[cfg(feature = "onnx")]
fn an_onnx_file_costs_no_memory_for_what_it_claims() {
    use crate::onnx_files::{doubling_functions, varint, with_claimed_size};

    let Some(folder) = child_path() else {
        return assert_passes(child("ulimit -d 262144", &Scratch::new().0));
    };
    let (path, huge_field) = (folder.join("x"), |key: u8| [vec![key], varint(3 << 30)].concat());
    for (start, zeros, cause) in [
        (with_claimed_size(1 << 30), 0, "it has 8 bytes"),
        (doubling_functions(30), 0, "128 MiB"),
        (huge_field(0x3a), 0, "truncated"),
        (huge_field(0x3a), 3 << 30, "the number 0"),
        (huge_field(0x32), 3 << 30, "1 GiB"),
    ] {
        sparse(&path, &start, zeros);
        let error = tensor_core::jit::Program::load(&path).unwrap_err();
        assert!(error.kind() == ErrorKind::Format && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_small_pickle_costs_no_memory_whatever_it_unfolds_to() {
    let Some(folder) = child_path() else {
        return assert_passes(child("ulimit -d 65536", &Scratch::new().0));
    };
    // Each list holds the one before it twice.
    let doubling = |leaf: &[u8]| [b"\x80\x02", leaf, &b"2\x86".repeat(60), b"."].concat();
    let long = [&b"X\0\0\x10\0"[..], &vec![b'x'; 1 << 20]].concat();
    for (start, zeros, kind, cause) in [
        (doubling(b"N"), 0, ErrorKind::Format, "limit of 8000000"),
        (doubling(&long), 0, ErrorKind::Format, "limit of 100000000"),
        (b"\x80\x04\x8d\0\0\0\x40\0\0\0\0".to_vec(), 0, ErrorKind::Format, "truncated"),
        (b"\x80\x04\x8d\0\0\0\x40\0\0\0\0".to_vec(), 1 << 30, ErrorKind::Format, "limit of 100000000"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.".to_vec(), 0, ErrorKind::Format, "memo key"),
        ([&b"\x80\x02"[..], &vec![b'N'; 7_000_000]].concat(), 0, ErrorKind::Memory, "not enough memory"),
    ] {
        sparse(&folder.join("x"), &start, zeros);
        let error = io::load(folder.join("x")).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
}

fn peak_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
}

#[test]
fn a_load_peaks_within_a_tenth_of_its_data() {
    const BYTES: usize = 64_000_000;
    if let Some(path) = child_path() {
        // The program's own pages count too, and the system may map megabytes of them when its code first runs.
        ["edges.safetensors", "fortran.npy"].iter().for_each(|name| _ = io::load(fixture(name)).unwrap());
        let before = peak_memory();
        assert_eq!(io::load(path).unwrap()["x"].numel(), BYTES / 4);
        return assert!(peak_memory() - before < BYTES + BYTES / 10, "{before} to {}", peak_memory());
    }
    let scratch = Scratch::new();
    for header in [
        safetensors_of(&[record("x", "F32", "4000,4000", [0, BYTES as u64])], &[]),
        npy_with("{'descr': '<f4', 'fortran_order': True, 'shape': (4000, 4000)}", &[]),
    ] {
        sparse(&scratch.path("x"), &header, BYTES as u64);
        assert_passes(child("", &scratch.path("x")));
    }
}
