//! The inputs of the cases, and how one is timed, counted or checked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{cell::Cell, env, error::Error, hint::black_box, sync::LazyLock, time::Instant};
use tensor_core::prelude::*;

pub type Work = Box<dyn FnMut() -> Vec<AnyTensor>>;

pub const VOCABULARY: usize = 50257;
const PERIOD: usize = 1_000_003;

/// Uniform over [-2, 2), with the same bits as in wide_inputs.py.
static POOL: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mix = |x: u32| (x ^ (x >> 16)).wrapping_mul(0x45d9f3b);
    (1..=PERIOD as u32).map(|i| (mix(mix(mix(i))) >> 8) as f32 / 4194304.0 - 2.0).collect()
});

thread_local! {
    static OFFSET: Cell<usize> = const { Cell::new(0) };
    pub static BACKWARD: Cell<bool> = const { Cell::new(false) };
}

/// The case's next input: both sides must draw theirs in the same order.
pub fn data<T: Float>(shape: &[usize]) -> Tensor<T> {
    let count: usize = shape.iter().product();
    let mut start = OFFSET.replace((OFFSET.get() + 104_729) % PERIOD);
    let mut values = Vec::with_capacity(count);
    while values.len() < count {
        values.extend_from_slice(&POOL[start..PERIOD.min(start + count - values.len())]);
        start = 0;
    }
    // The product moves the values into memory that the library allocated.
    (&Tensor::from_vec(values, shape) * 1.0).cast()
}

pub fn floats(shape: &[usize]) -> Tensor<f32> {
    data(shape)
}

pub fn channels_last<T: Float>(&[samples, channels, height, width]: &[usize; 4]) -> Tensor<T> {
    data(&[samples, height, width, channels]).permute([0, 3, 1, 2])
}

pub fn ids(limit: usize, shape: &[usize]) -> Tensor<i64> {
    ((data::<f64>(shape) + 2.0) * (limit as f64 / 4.0)).long()
}

pub fn plain<U: Element>(mut run: impl FnMut() -> Tensor<U> + 'static) -> Work {
    Box::new(move || vec![run().into()])
}

/// Runs forward; in a `_fwdbwd` case, also backward from a dense gradient to all the inputs.
pub fn op<T: Float, const N: usize>(
    inputs: [Tensor<T>; N],
    run: impl Fn(&[Tensor<T>; N]) -> Tensor<T> + 'static,
) -> Work {
    if !BACKWARD.get() {
        return plain(move || run(&inputs));
    }
    let (inputs, mut gradient) = (inputs.map(|x| x.with_grad()), None);
    Box::new(move || {
        inputs.iter().for_each(|x| x.zero_grad());
        let y = run(&inputs);
        y.backward_with(gradient.get_or_insert_with(|| data(y.shape())));
        [y.detach()].into_iter().chain(inputs.iter().map(|x| x.grad().unwrap())).map(Into::into).collect()
    })
}

/// The best batch after a warm-up, of two or more.
fn microseconds(seconds: f64, work: &mut Work) -> f64 {
    let wait = || Device::current().synchronize().expect("the work succeeds");
    black_box(work());
    wait();
    let (begin, mut best, mut batches, mut calls) = (Instant::now(), f64::MAX, 0, 1);
    while batches < 2 || begin.elapsed().as_secs_f64() + best * (calls as f64) < seconds {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(work());
        }
        wait();
        best = best.min(start.elapsed().as_secs_f64() / calls as f64);
        calls = ((0.002 / best) as usize).max(1);
        batches += 1;
    }
    best * 1e6
}

/// Dtype, shape, contiguity, norm and a projection that depends on the order.
fn digest(x: &AnyTensor) -> String {
    let parts = x.cast::<Complex<f64>>();
    let values = (parts.real() + parts.imag()).to_vec();
    let norm = values.iter().map(|v| v * v).sum::<f64>().sqrt();
    let projection: f64 = values.iter().zip(POOL.iter().rev().cycle()).map(|(v, w)| v * *w as f64).sum();
    let contiguous = match x.dtype() {
        DType::Float16 => x.cast::<f16>().is_contiguous(),
        DType::BFloat16 => x.cast::<bf16>().is_contiguous(),
        DType::Float64 => x.cast::<f64>().is_contiguous(),
        DType::Int64 => x.cast::<i64>().is_contiguous(),
        DType::Complex64 => x.cast::<Complex<f32>>().is_contiguous(),
        DType::Float8E5M2 => x.cast::<tensor_core::f8e5m2>().is_contiguous(),
        DType::Bool => x.cast::<bool>().is_contiguous(),
        _ => x.cast::<f32>().is_contiguous(),
    };
    let [norm, projection] = [norm, projection].map(|x| if x.is_finite() { format!("{x:?}") } else { "null".into() });
    format!("[\"{}\",{:?},{contiguous},{norm},{projection}]", x.dtype(), x.shape())
}

/// The cells of a call's launches, its waits, its KiB, the least KiB, and their ratio. The least reads what the case
/// holds and writes its results. With a backward pass, it reads the inputs again, and the result's gradient.
fn counts(make: &mut dyn FnMut() -> Work) -> String {
    let device = Device::current();
    let (empty, mut work) = (device.stats().memory, make());
    let inputs = device.stats().memory.saturating_sub(empty);
    // The first call makes an optimizer's state, and the second is the first to use it.
    black_box([work(), work()]);
    device.synchronize().expect("the work succeeds");
    let (before, results, after) = (device.stats(), work(), device.stats());
    let size = |x: &AnyTensor| x.shape().iter().product::<usize>() * x.dtype().size();
    let backward = if BACKWARD.get() { inputs + size(&results[0]) } else { 0 };
    let (least, bytes) = (inputs + results.iter().map(size).sum::<usize>() + backward, after.bytes - before.bytes);
    let (launches, waits) = (after.launches - before.launches, after.downloads - before.downloads);
    format!("{launches} | {waits} | {} | {} | {:.2}", bytes >> 10, least >> 10, bytes as f64 / least as f64)
}

pub struct Bench {
    prefixes: String,
    seconds: f64,
    check: bool,
    counts: bool,
    device: Device,
}

impl Bench {
    pub fn from_arguments() -> Result<Bench, Box<dyn Error>> {
        let mut bench = Bench {
            prefixes: String::new(),
            seconds: env::var("WIDE_SECONDS").map_or(0.22, |text| text.parse().expect("WIDE_SECONDS is a number")),
            check: env::var("WIDE_CHECK").is_ok_and(|text| text == "1"),
            counts: false,
            device: Device::Cpu,
        };
        let mut arguments = env::args().skip(1);
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--device" => bench.device = arguments.next().ok_or("--device needs a name, such as cuda")?.parse()?,
                "--counts" => bench.counts = true,
                other if other.starts_with('-') => {
                    return Err(format!("{other} is neither --device nor --counts").into());
                }
                _ => bench.prefixes = argument,
            }
        }
        if bench.counts && bench.device == Device::Cpu {
            return Err("--counts needs a GPU; add --device cuda".into());
        }
        bench.device.synchronize()?;
        Ok(bench)
    }

    pub fn print_heading(&self) {
        if self.counts {
            println!("| Case | Launches | Waits | KiB moved | Least | Ratio |\n|---|{}", "--:|".repeat(5));
        }
    }

    pub fn case(&self, name: &str, make: impl FnOnce() -> Work) {
        if self.prefixes.split(',').any(|prefix| name.starts_with(prefix)) {
            let mut make = Some(make);
            self.run(name, &mut || make.take().unwrap()());
        }
    }

    fn run(&self, name: &str, make: &mut dyn FnMut() -> Work) {
        OFFSET.set(0);
        BACKWARD.set(name.ends_with("_fwdbwd"));
        let mut measure = || {
            if self.counts {
                return counts(make);
            }
            let mut work = make();
            if self.check {
                // The second call shows that no state leaks from the first.
                work();
                return format!("[{}]", work().iter().map(digest).collect::<Vec<_>>().join(","));
            }
            format!("{:.3}", microseconds(self.seconds, &mut work))
        };
        let tracked = BACKWARD.get() || name.starts_with("optim/");
        let run = || self.device.scope(|| if tracked { measure() } else { no_grad(measure) });
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| "fail".into());
        if self.counts { println!("| {name} | {result} |") } else { println!("{name}\t{result}") }
    }
}
