//! Launches that overlap, and kernels that compile side by side.

use super::{IN_TURN, is_dry_run};
use crate::support::{assert_says, gpu, is_apart, message};
use tensor_core::prelude::*;

/// Here the stand-in refuses each launch that has the attribute, which shows the ones that do.
#[test]
#[ignore = "needs the stand-in driver"]
fn a_kernel_overlaps_only_with_one_of_ours() {
    let hasty = ("STAND_IN_HASTY_KERNELS", "1");
    let upload = || Tensor::<f32>::ones([64, 64]).to(gpu());
    if is_dry_run(&[hasty, IN_TURN]) {
        let x = upload();
        _ = x.exp();
        _ = upload().exp().to_vec();
        _ = x.exp();
        _ = x.matmul(&x).exp();
        assert_says(message(|| x.exp()), &["CUDA reports error 800"]);
    }
    if is_dry_run(&[hasty, IN_TURN, ("STAND_IN_ARCHITECTURE", "89")]) {
        _ = upload().exp().exp();
        gpu().synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn kernels_compile_side_by_side_and_run_in_order() {
    assert!(std::env::var_os("STAND_IN").is_some(), "it needs the stand-in driver");
    let three =
        [("STAND_IN_SIDE_BY_SIDE", "3"), ("TENSOR_CORE_COMPILE_THREADS", "3"), ("TENSOR_CORE_KERNEL_CACHE", "")];
    if !is_apart(&three) {
        return;
    }
    // Uploads of both kinds and a library's product come between the kernels, and blocks are freed and used again.
    let run = |device: Device| {
        let numbers = |rows: usize, shift: i64| {
            let whole = (Tensor::<i64>::arange(0, rows * 32, 1) + shift) % 7 - 3;
            whole.cast::<f32>().reshape([rows, 32]).to(device)
        };
        let first = -numbers(1024, 0);
        let second = first.matmul(numbers(32, 1)).abs();
        drop(first);
        (numbers(1024, 2) * second).cpu()
    };
    assert!(run(gpu()).equal(&run(Device::Cpu)));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_kernel_that_does_not_compile_gives_no_result() {
    let bad = ("STAND_IN_BAD_KERNEL", "exp");
    if is_dry_run(&[bad]) {
        let x = Tensor::<f32>::ones([4]).to(gpu());
        let words = ["kernel_exp", "NVRTC can't compile", "TENSOR_CORE_COMPILE_THREADS=0"];
        assert_says(message(|| x.exp().sin().to_vec()), &words);
        // Another thread might hold the result.
        assert_says(std::thread::spawn(|| gpu().synchronize().unwrap_err()).join().unwrap(), &words);
    }
    if is_dry_run(&[bad, IN_TURN]) {
        let x = Tensor::<f32>::ones([4]).to(gpu());
        assert_says(message(|| x.exp()), &["exp", "NVRTC can't compile"]);
        assert_eq!(x.sin().to_vec().len(), 4);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_thread_ends_after_the_compilations_that_it_started() {
    assert!(std::env::var_os("STAND_IN").is_some(), "it needs the stand-in driver");
    let own = format!("{}/{}-started", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let folder = std::env::var("TEST_APART").and(std::env::var("TENSOR_CORE_KERNEL_CACHE")).unwrap_or(own);
    if is_apart(&[("TENSOR_CORE_KERNEL_CACHE", &folder)]) {
        _ = Tensor::<f32>::ones([4]).to(gpu()).exp();
    } else {
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
        std::fs::remove_dir_all(&folder).unwrap();
    }
}
