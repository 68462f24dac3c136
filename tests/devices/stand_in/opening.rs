//! Drivers, cards and libraries that are missing or don't go together.

use super::is_dry_run;
use crate::support::{assert_says, assert_unusable, gpu, is_apart};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use tensor_core::{ErrorKind, prelude::*};

const NVRTC_11: &str = "lib/libnvrtc.so -> libnvrtc.so.11.8";
const NVRTC_12: &str = "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 -> libnvrtc.so.12.4";
const NVRTC_13: &str = "site/nvidia/cu13/lib/libnvrtc.so.13 -> libnvrtc.so.13.0";

/// A machine whose library path is `lib`, with the driver there, and whose Python has its packages in `site`. Each file is
/// a link to a copy of the stand-in, which takes its version from its name.
fn is_on_machine(files: &[&str], settings: &[(&str, &str)]) -> bool {
    let name: String = files.concat().chars().filter(char::is_ascii_alphanumeric).collect();
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("machine-{name}"));
    let (lib, python) = (root.join("lib"), root.join("python"));
    if std::env::var_os("TEST_APART").is_none() {
        _ = std::fs::remove_dir_all(&root);
        let stand_in = PathBuf::from(std::env::var_os("STAND_IN").unwrap()).join("libcuda.so");
        for file in files.iter().chain(&["lib/libcuda.so.1 -> libcuda.so.580"]) {
            let (link, target) = file.split_once(" -> ").map(|(link, target)| (root.join(link), target)).unwrap();
            std::fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::fs::copy(&stand_in, link.with_file_name(target)).unwrap();
            symlink(target, link).unwrap();
        }
        std::fs::write(&python, "#!/bin/sh\necho \"${0%/*}/site\"\n").unwrap();
        std::fs::set_permissions(&python, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let paths = [("LD_LIBRARY_PATH", lib.to_str().unwrap()), ("TENSOR_CORE_PYTHON", python.to_str().unwrap())];
    is_dry_run(&[&paths, settings].concat())
}

fn library(name: &str) -> tensor_core::Result<String> {
    gpu().libraries()?.into_iter().find(|library| library.name == name).unwrap().found
}

#[track_caller]
fn assert_opens_with(words: &[&str]) {
    assert_eq!(Device::best(), gpu());
    assert_says(library("NVRTC").unwrap(), words);
    assert_eq!((Tensor::<f32>::ones([3]).to(gpu()) + 1).to_vec().len(), 3);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn what_is_missing_is_named() {
    assert_unusable(Device::Cuda(2), &["cuda:2"]);
    if is_dry_run(&[("LD_LIBRARY_PATH", "")]) {
        assert_unusable(gpu(), &["libcuda", "install"]);
    } else if is_dry_run(&[("STAND_IN_EMPTY", "1")]) {
        assert_unusable(gpu(), &["no device"]);
    } else if is_dry_run(&[("STAND_IN_DRIVER", "11080")]) {
        assert_unusable(gpu(), &["CUDA 11.8", "525"]);
    } else if is_on_machine(&[], &[]) {
        assert_unusable(gpu(), &["libnvrtc", "pip install -U nvidia-cuda-nvrtc`"]);
        assert!(Device::detected().contains(&gpu()) && library("CUDA driver").is_ok());
    } else if is_dry_run(&[("STAND_IN_NO_IMAGES", "1")]) {
        assert_says(gpu().synchronize().unwrap_err(), &["cuda:0", "first kernel", "pip install"]);
        assert_ne!(Device::best(), gpu());
    } else if std::env::var_os("TEST_APART").is_none() {
        // Within what the driver claims to have, and past what it gives.
        let error = gpu().scope(|| Tensor::<u8>::try_zeros([7usize << 30])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory, "{error}");
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_file_that_lacks_a_function_is_passed_over() {
    let (folder, path) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("empty-libraries"), "LD_LIBRARY_PATH");
    if std::env::var_os("TEST_APART").is_none() {
        std::fs::create_dir_all(&folder).unwrap();
        let mut compiler = std::process::Command::new("g++");
        compiler.args(["-shared", "-xc++", "/dev/null", "-o"]).arg(folder.join("libcuda.so.1"));
        assert!(compiler.status().unwrap().success());
        std::fs::write(folder.join("libnvrtc.so.13"), "no library").unwrap();
    }
    let folder = folder.to_str().unwrap();
    if is_dry_run(&[(path, folder)]) {
        assert_unusable(gpu(), &[folder, "no function cuInit", "install"]);
    } else if is_dry_run(&[(path, &format!("{folder}:{}", std::env::var("STAND_IN").unwrap()))]) {
        assert_opens_with(&["13.0"]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn the_newest_nvrtc_that_suits_is_taken() {
    let (old_driver, volta) = (("STAND_IN_DRIVER", "12040"), ("STAND_IN_ARCHITECTURE", "70"));
    if is_on_machine(&[NVRTC_11, NVRTC_12, NVRTC_13], &[]) {
        assert_opens_with(&["13.0", "nvidia/cu13", "sm_90"]);
    }
    for setting in [old_driver, volta] {
        if is_on_machine(&[NVRTC_12, NVRTC_13], &[setting]) {
            assert_opens_with(&["12.4", "nvidia/cuda_nvrtc"]);
        } else if is_on_machine(&[NVRTC_11, NVRTC_13], &[setting]) {
            assert_unusable(gpu(), &["version is 11.8", "pip install -U nvidia-cuda-nvrtc-cu12"]);
        }
    }
    if is_on_machine(&[NVRTC_12, NVRTC_13], &[("STAND_IN_ARCHITECTURE", "35")]) {
        assert_unusable(gpu(), &["sm_35", "sm_50"]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_card_that_nvrtc_does_not_know_gets_ptx() {
    let blackwell = ("STAND_IN_ARCHITECTURE", "120");
    if is_on_machine(&[NVRTC_12], &[blackwell]) {
        assert_opens_with(&["12.4", "compute_90"]);
    } else if is_on_machine(&["lib/libnvrtc.so.12 -> libnvrtc.so.12.4", NVRTC_13], &[blackwell]) {
        assert_opens_with(&["13.0", "sm_120"]);
    } else if is_on_machine(&[NVRTC_12], &[blackwell, ("STAND_IN_DRIVER", "12020")]) {
        assert_unusable(gpu(), &["sm_120", "newer driver"]);
    } else if is_apart(&[("STAND_IN_ARCHITECTURE", "990"), ("STAND_IN_DRIVER", "13990")]) {
        // By the real NVRTC.
        assert_opens_with(&["compute_"]);
        assert_eq!((Tensor::<f32>::ones([2]).to(gpu()) + 1).to_vec(), [2.0; 2]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn listing_opens_no_card() {
    if is_dry_run(&[("STAND_IN_BUSY", "3")]) {
        assert!(Device::available().starts_with(&[Device::Cpu, Device::Cuda(0), Device::Cuda(1)]));
        assert!(Device::Cuda(1).name().unwrap() == "stand-in" && library("cuBLASLt").is_ok());
    } else if is_dry_run(&[("STAND_IN_BUSY", "2")]) {
        assert_opens_with(&[]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn without_cublas_a_profile_says_what_to_install() {
    if is_on_machine(&[NVRTC_13], &[]) {
        let x = Tensor::<f32>::ones([8, 8]).to(gpu());
        assert_says(tensor_core::profile(|| x.matmul(&x)).1, &["cuBLASLt", "pip install -U nvidia-cublas`"]);
        assert_says(library("cuBLASLt").unwrap_err(), &["nvidia-cublas"]);
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-cublas");
    std::fs::create_dir_all(&folder).unwrap();
    let stand_in = std::env::var("STAND_IN").unwrap();
    for name in ["libcuda.so", "libcuda.so.1", "libnvrtc.so.13"] {
        _ = std::fs::remove_file(folder.join(name));
        symlink(Path::new(&stand_in).join("libcuda.so"), folder.join(name)).unwrap();
    }
    if is_apart(&[("LD_LIBRARY_PATH", folder.to_str().unwrap())]) {
        let x = Tensor::<f32>::new([[1.0, 2.0]]).to(gpu());
        assert!(library("cuBLASLt").is_err() && x.matmul(x.t()).item() == 5.0);
    }
}
