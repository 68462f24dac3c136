//! What is missing, what runs out, and what is huge.

use crate::support::{assert_close_on_both, assert_says, assert_unusable, gpu, is_apart, message};
use std::path::{Path, PathBuf};
use tensor_core::{ErrorKind, nn, optim, prelude::*};

fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

#[test]
fn what_is_missing_is_named() {
    assert_says("tpu:0".parse::<Device>().unwrap_err(), &["tpu:0", "cuda"]);
    assert!(["cuda:", "cuda:-1", "cpu:1", ""].iter().all(|name| name.parse::<Device>().is_err()));
    if is_apart(&[("OCL_ICD_VENDORS", "/nowhere"), ("OCL_ICD_FILENAMES", "")]) {
        assert_unusable(Device::OpenCl(0), &["opencl:0", if cfg!(feature = "opencl") { "install" } else { "feature" }]);
    }
}

#[test]
fn without_f64_the_other_dtypes_work() {
    if !is_apart(&[("TENSOR_CORE_DEVICE_F64", "0")]) {
        return;
    }
    let mut wide = Tensor::<f64>::ones([2]).to(gpu()).with_grad();
    assert_says(message(|| &wide + 1), &[&gpu().to_string(), "float64", "cast"]);
    assert_says(message(|| no_grad(|| wide += 1)), &["float64"]);
    wide.set_grad(Some(&wide.detach()));
    assert_eq!(optim::Sgd::new(0.1).try_step(&mut wide).unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(wide.to_vec(), [1.0, 1.0]);
    assert_close_on_both(1e-5, || {
        let (norm, x) = (nn::BatchNorm::<f32>::new(2), Tensor::<f32>::randn([3, 2, 4, 4]));
        let pooled = nn::avg_pool2d(&norm.forward(&x), 2);
        pooled.square().mean(..).backward();
        let length = optim::clip_grad_norm(&norm, 1.0) as f32;
        let z = x.complex(&x + 1);
        let halves = Tensor::<i64>::new([16_842_753, -i64::MAX]).bfloat16().float();
        vec![pooled, x.cumsum(0), (z.asin() / z.sqrt()).exp().abs(), halves, Tensor::new(length)]
    });
}

#[test]
fn memory_is_freed_before_it_is_refused() {
    if !is_apart(&[("TENSOR_CORE_DEVICE_MEMORY", "8000000")]) {
        return;
    }
    let ones = |bytes: usize| gpu().scope(|| Tensor::<u8>::try_ones([bytes]));
    // Each leaves a block behind that the next can't use.
    (3..8).for_each(|millions| drop(ones(millions * 1_000_000).unwrap()));
    let (held, mut layer) = (ones(7_000_000).unwrap(), nn::Linear::<f32>::new(600, 600));
    for error in
        [ones(2_000_000).unwrap_err(), ones(usize::MAX / 4).unwrap_err(), layer.try_move_to(gpu()).unwrap_err()]
    {
        assert_eq!(error.kind(), ErrorKind::Memory);
        assert_says(error, &[&gpu().to_string(), "7000000"]);
    }
    assert_eq!(
        (layer.weight.device(), held.sum(..).item(), gpu().stats().peak_memory / 1_000_000),
        (Device::Cpu, 7_000_000, 7)
    );
    drop(held);
    assert_eq!(gpu().stats().memory, 0);
    layer.move_to(gpu());
}

#[test]
fn kernels_are_kept_on_disk_and_a_damaged_one_is_made_again() {
    let inherited = std::env::var_os("TEST_APART").and(std::env::var_os("TENSOR_CORE_KERNEL_CACHE"));
    let folder = inherited.map_or_else(|| scratch("kernels"), PathBuf::from);
    let run = || is_apart(&[("TENSOR_CORE_KERNEL_CACHE", folder.to_str().unwrap())]);
    if run() {
        return assert_eq!(Tensor::<f32>::new([9.0]).to(gpu()).sqrt().item(), 3.0);
    }
    let file = folder.read_dir().unwrap().next().expect("a kernel was stored").unwrap().path();
    let (bytes, written) = (std::fs::read(&file).unwrap(), file.metadata().unwrap().modified().unwrap());
    run();
    assert_eq!(file.metadata().unwrap().modified().unwrap(), written);
    std::fs::write(&file, &bytes[..bytes.len() - 9]).unwrap();
    run();
    assert!(std::fs::read(&file).unwrap().len() > bytes.len() - 9);
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
#[ignore = "takes 4 GiB of the device's memory"]
fn indices_go_past_2_to_the_32() {
    const FAR: usize = (1 << 32) + 5;
    let mut x = gpu().scope(|| Tensor::<u8>::zeros([FAR + 3]));
    x.slice_assign(FAR, 6);
    x += 1;
    assert_eq!(x.slice(FAR - 1..).to_vec(), [1, 7, 1, 1]);
    assert_eq!(x.index_select(0, &Tensor::<u64>::new([FAR as u64, 5]).to(gpu())).to_vec(), [7, 1]);
    assert_eq!((x.argmax(0).item(), x.sum(..).item()), (FAR as i64, FAR as i64 + 9));
}
