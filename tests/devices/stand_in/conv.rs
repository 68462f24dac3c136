//! What goes to cuDNN, and what happens without it. Only the stand-in is sure to have one, and can be told to refuse.

use crate::conv::{Case, DEPTHWISE_TRANSPOSED, KINDS, PLAIN, check_every_kind, numbers};
use crate::support::{assert_says, channels_last, gpu, is_apart, is_channels_last};
use tensor_core::{nn, prelude::*};

/// The table of a profile.
fn profiled(work: impl FnOnce()) -> String {
    tensor_core::profile(work).1.to_string()
}

/// `scripts/test_devices.sh cudnn` has the real cuDNN plan these.
#[test]
#[ignore = "needs the stand-in driver"]
fn every_kind_goes_to_cudnn() {
    let table = profiled(check_every_kind);
    assert!(table.contains("cuDNN") && !table.contains("im2col"), "{table}");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn our_own_kernels_take_what_no_engine_does() {
    let refusals = [
        ("STAND_IN_NO_ENGINE", "forward"),
        ("STAND_IN_NO_ENGINE", "input,weight"),
        ("STAND_IN_NO_LAUNCH", "forward,weight"),
    ];
    if refusals.into_iter().any(|refusal| is_apart(&[refusal])) {
        let table = profiled(|| KINDS.iter().for_each(Case::check::<bf16>));
        assert_says(table, &["im2col"]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
#[cfg(unix)]
fn a_profile_says_which_library_to_install() {
    let stand_in = std::env::var("STAND_IN").expect("it needs the stand-in driver");
    for (missing, package) in
        [("libcudnn.", "nvidia-cudnn"), ("libcudnn_graph", "nvidia-cudnn"), ("libcublasLt", "nvidia-cublas")]
    {
        let folder = std::path::Path::new(&stand_in).join(format!("without-{missing}"));
        std::fs::create_dir_all(&folder).unwrap();
        for name in std::fs::read_dir(&stand_in).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()) {
            if name.starts_with("lib") && !name.starts_with(missing) {
                _ = std::os::unix::fs::symlink("../libcuda.so", folder.join(name));
            }
        }
        if is_apart(&[("LD_LIBRARY_PATH", folder.to_str().unwrap())]) {
            let table = profiled(|| [PLAIN, DEPTHWISE_TRANSPOSED].iter().for_each(Case::check::<bf16>));
            assert_says(&table, &["im2col", "pip install", package]);
            // Each line ends in one command, and names no file twice.
            assert!(table.lines().all(|line| line.matches("pip install").count() < 2), "{table}");
            assert!(!table.contains("libcudnn.so.9 or"), "{table}");
            assert!(gpu().libraries().unwrap().iter().any(|library| library.name == "cuDNN" && library.found.is_err()));
        }
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn plans_are_kept_within_a_bound() {
    // The stand-in ends the process if it has more than 2048, or two of one graph.
    let [x, weight] = [[1, 1, 2200], [2, 1, 1]].map(|shape| numbers::<bf16>(&shape));
    let (x_there, weight_there, options) = (x.to(gpu()), weight.to(gpu()), nn::ConvOptions::new());
    for len in (1..2200).chain([2199, 1]) {
        let found = nn::conv1d(&x_there.narrow(2, 0, len), &weight_there, None, &options);
        assert!(len % 500 != 1 || found.cpu().equal(&(x.narrow(2, 0, len) * weight.reshape([2, 1]))));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_model_converts_its_input_once_and_each_weight_once_a_step() {
    let shapes = [[2, 8, 6, 6], [8, 8, 3, 3], [8, 8, 1, 1]];
    let [x, first, second] = shapes.map(|shape| numbers::<bf16>(&shape).to(gpu()).with_grad());
    let seed = channels_last(&numbers::<bf16>(&[2, 8, 2, 2]).to(gpu()));
    let (options, before) = (nn::ConvOptions::new(), gpu().stats().launches);
    let y = nn::conv2d(&nn::max_pool2d(&nn::conv2d(&x, &first, None, &options).relu(), 2), &second, None, &options);
    assert!(is_channels_last(&y));
    // The input and the 3 by 3 weight are converted. A 1 by 1 weight has both layouts.
    assert_eq!(gpu().stats().launches - before, 2 + 4);
    y.backward_with(&seed);
    assert_eq!(gpu().stats().launches - before, 2 + 4 + 6);
}
