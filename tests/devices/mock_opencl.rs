//! OpenCL devices of other kinds, as `tests/opencl/mock.cpp` makes PoCL's seem.

use crate::support::{assert_says, gpu, is_apart, message};
use std::process::Command;
use std::sync::Once;
use tensor_core::prelude::*;

fn is_on_mock(setting: (&str, &str)) -> bool {
    static BUILT: Once = Once::new();
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/mock-opencl.so");
    if std::env::var_os("TEST_APART").is_none() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/opencl/mock.cpp");
        // The functions that it leaves alone are found in the library that it links to.
        let flags = ["-shared", "-fPIC", "-Wall", "-Wl,-Bsymbolic,--no-as-needed", "-l:libOpenCL.so.1"];
        BUILT.call_once(|| {
            assert!(Command::new("g++").args([source, "-o", library]).args(flags).status().unwrap().success())
        });
    }
    is_apart(&[("OPENCL_DYLIB_PATH", library), ("CUDA_VISIBLE_DEVICES", ""), setting])
}

#[test]
#[ignore = "needs PoCL and g++"]
fn only_a_gpu_is_the_best_device() {
    if is_on_mock(("MOCK_TYPE", "4")) {
        assert_eq!(Device::best(), gpu());
    } else if is_on_mock(("MOCK_TYPE", "8")) {
        assert!(Device::best() == Device::Cpu && Device::available().contains(&gpu()));
    } else if is_on_mock(("MOCK_FLUSHES", "1")) {
        assert_says(gpu().libraries().unwrap().remove(0).found.unwrap(), &["subnormal"]);
    }
}

#[test]
#[ignore = "needs PoCL and g++"]
fn a_kernel_with_a_lower_limit_states_its_group_size() {
    let doubled = || (Tensor::<f32>::new([1.0, 2.0]).to(gpu()) * 2).to_vec();
    if is_on_mock(("MOCK_SMALL_GROUPS", "some")) {
        assert_eq!(doubled(), [2.0, 4.0]);
    } else if is_on_mock(("MOCK_SMALL_GROUPS", "all")) {
        assert_says(message(doubled), &["opencl:0", "256 threads"]);
    }
}
