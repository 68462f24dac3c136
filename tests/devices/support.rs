use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use tensor_core::prelude::*;

pub fn gpu() -> Device {
    std::env::var("TEST_DEVICE").as_deref().unwrap_or("opencl").parse().unwrap()
}

pub fn message<R>(work: impl FnOnce() -> R) -> String {
    *catch_unwind(AssertUnwindSafe(work)).err().expect("it should fail").downcast().unwrap()
}

#[track_caller]
pub fn assert_says(message: impl ToString, words: &[&str]) {
    let message = message.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// Runs `work` with one seed on the CPU and on the device, and gives both lists of results on the CPU.
#[track_caller]
fn both<T: Element>(work: impl Fn() -> Vec<Tensor<T>>) -> impl Iterator<Item = (Tensor<T>, Tensor<T>)> {
    let [there, here] = [gpu(), Device::Cpu].map(|device| {
        manual_seed(5);
        let results = device.scope(&work);
        assert!(results.iter().all(|result| result.device() == device));
        results.iter().map(|result| result.detach().cpu()).collect::<Vec<_>>()
    });
    assert!(there.len() == here.len() && !here.is_empty());
    there.into_iter().zip(here)
}

#[track_caller]
pub fn assert_equal_on_both<T: Element>(work: impl Fn() -> Vec<Tensor<T>>) {
    for (i, (there, here)) in both(work).enumerate() {
        assert!(there.equal(&here), "result {i} is {there}\nand on the CPU {here}");
    }
}

#[track_caller]
pub fn assert_close_on_both<T: Element>(tolerance: f64, work: impl Fn() -> Vec<Tensor<T>>) {
    for (there, here) in both(work) {
        assert_close!(there, here, rtol = tolerance, atol = tolerance);
    }
}

/// The most bytes that `work` adds on the device.
pub fn peak(work: impl FnOnce()) -> usize {
    gpu().reset_peak_memory();
    let before = gpu().stats().memory;
    work();
    gpu().stats().peak_memory - before
}

/// The same values, with the second axis innermost in memory. A tensor of fewer than three axes stays as it is.
pub fn channels_last<T: Element>(x: &Tensor<T>) -> Tensor<T> {
    if x.rank() > 2 { x.movedim(1, -1).contiguous().movedim(-1, 1) } else { x.clone() }
}

/// Likewise, and starting four elements into its memory: a multiple of 8 bytes for a half type, but not of 16.
pub fn misaligned<T: Element>(x: &Tensor<T>) -> Tensor<T> {
    let axis = if x.rank() > 2 { 1 } else { -1 };
    let rows = x.movedim(axis, -1);
    Tensor::cat(&[x.zeros_like().flatten(0, -1).narrow(0, 0, 1).expand([4]), rows.flatten(0, -1)], 0)
        .slice(4..)
        .reshape(rows.shape())
        .movedim(-1, axis)
}

pub fn is_channels_last<T: Element>(x: &Tensor<T>) -> bool {
    x.movedim(1, -1).is_contiguous()
}

/// Small whole numbers, whose sums and products are exact in any order.
pub fn whole<T: Element>(shape: &[usize]) -> Tensor<T> {
    Tensor::<i64>::randint(-3, 4, shape).cast()
}

/// A result, and its gradients for a random gradient of its own.
pub fn with_gradients<T: Float>(result: Tensor<T>, leaves: &[&Tensor<T>]) -> Vec<Tensor<T>> {
    result.backward_with(&whole(result.shape()));
    [result].into_iter().chain(leaves.iter().map(|leaf| leaf.grad().unwrap())).collect()
}

/// True in a process of its own that has these variables. Elsewhere it runs the calling test in one, and gives false.
pub fn is_apart(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "TEST_APART";
    let own = format!("{variables:?}");
    if let Ok(mark) = std::env::var(MARK) {
        return mark == own;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--include-ignored", "--exact", std::thread::current().name().unwrap()])
        .env(MARK, own)
        .envs(variables.iter().copied());
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains("1 passed"), "with {variables:?}: {printed}");
    false
}

#[track_caller]
pub fn assert_unusable(device: Device, words: &[&str]) {
    let error = Tensor::<f32>::ones([1]).try_to(device).unwrap_err();
    assert_eq!(error.kind(), tensor_core::ErrorKind::Device);
    assert_says(error, words);
    assert_says(device.scope(|| Tensor::<f32>::try_zeros([1])).unwrap_err(), words);
    assert!(!Device::available().contains(&device) && Device::best() != device);
}

/// What `work` adds to the device's count of launches.
pub fn launches<R>(work: impl FnOnce() -> R) -> usize {
    let before = gpu().stats().launches;
    work();
    gpu().stats().launches - before
}
