//! The GPU back end: one generator of kernels, and two thin drivers that run them.
#![cfg_attr(not(all(feature = "cuda", feature = "opencl")), allow(dead_code, reason = "only drivers use some of it"))]
#![cfg_attr(
    not(any(feature = "cuda", feature = "opencl")),
    allow(unreachable_code, unused, reason = "see `needs_driver`")
)]

/// Starts a large function. With no driver there is no [`Gpu`], so the rest is checked but not compiled.
macro_rules! needs_driver {
    () => {
        #[cfg(not(any(feature = "cuda", feature = "opencl")))]
        unreachable!("there is no GPU");
    };
}

mod attention;
mod batch;
mod call;
mod conv;
#[cfg(feature = "cuda")]
mod cuda;
pub mod deferred;
mod disk;
mod driver;
pub mod faults;
#[cfg(all(feature = "cuda", feature = "fft"))]
mod fft;
mod find;
mod flash;
mod foreach;
#[cfg(feature = "dlpack")]
mod foreign;
mod formula;
mod gemm;
mod index;
pub mod layers;
#[cfg(all(feature = "cuda", feature = "linalg"))]
mod linalg;
#[cfg(feature = "cuda")]
mod loader;
mod map;
mod matmul;
mod matvec;
mod memory;
mod multinomial;
mod norm;
#[cfg(feature = "opencl")]
mod opencl;
mod points;
mod pool;
mod quantized;
mod recurrent;
mod reduce;
mod routine;
mod rows;
mod scan;
mod search;
mod sort;
mod spill;
mod splice;
mod split_keys;
mod terms;
mod text;
mod transpose;
mod windows;

pub use find::{describe, detected, libraries};
pub use formula::Source;
pub use map::Feed;
pub use memory::Memory;
pub use routine::Split;

use super::{Device, Stats};
use crate::dtype::DType;
use crate::error::{Result, bail};
use driver::{Driver, Traits};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// An open device. It stays open until the process ends.
pub struct Gpu {
    pub device: Device,
    driver: Box<dyn Driver>,
    traits: Traits,
    /// Whether every kernel has indices of 64 bits.
    always_64_bit: bool,
    /// Whether flash attention computes rows with a NaN again. Tests turn it off, since it would cover up a stray one.
    mends: bool,
    verdicts: flash::Verdicts,
    pool: Mutex<memory::Pool>,
    kernels: call::Cache,
    deferred: deferred::Deferred,
    launches: AtomicUsize,
    bytes: AtomicUsize,
    downloads: AtomicUsize,
}

// No panic leaves a device half changed, so tensors on it may cross `catch_unwind`.
impl RefUnwindSafe for Gpu {}
impl UnwindSafe for Gpu {}

static OPENED: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number in the environment.
fn setting(name: &str) -> Result<Option<usize>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    match text.to_string_lossy().parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => bail!(Value, "{name} must be a whole number, but it is {text:?}"),
    }
}

impl Gpu {
    pub fn opened(device: Device) -> Option<&'static Gpu> {
        lock(&OPENED).iter().copied().find(|gpu| gpu.device == device)
    }

    pub fn open(device: Device) -> Result<&'static Gpu> {
        let mut opened = lock(&OPENED);
        if let Some(gpu) = opened.iter().find(|gpu| gpu.device == device) {
            return Ok(gpu);
        }
        let gpu = Gpu::new(device).map_err(|error| find::unusable(device, error))?;
        opened.push(Box::leak(Box::new(gpu)));
        Ok(opened[opened.len() - 1])
    }

    fn new(device: Device) -> Result<Gpu> {
        let open = find::family(device)?.open;
        needs_driver!();
        let (driver, mut traits) = open(device.parts().1)?;
        traits.memory = traits.memory.min(setting("TENSOR_CORE_DEVICE_MEMORY")?.unwrap_or(usize::MAX));
        traits.has_f64 &= setting("TENSOR_CORE_DEVICE_F64")? != Some(0);
        let pool = Mutex::new(memory::Pool::new(setting("TENSOR_CORE_DEVICE_CACHE")? != Some(0)));
        let always_64_bit = setting("TENSOR_CORE_DEVICE_INDEX")? == Some(64);
        Ok(Gpu {
            device,
            driver,
            traits,
            always_64_bit,
            mends: setting("TENSOR_CORE_DEVICE_MEND")? != Some(0),
            verdicts: Default::default(),
            pool,
            kernels: Default::default(),
            deferred: Default::default(),
            launches: 0.into(),
            bytes: 0.into(),
            downloads: 0.into(),
        })
    }

    pub fn name(&self) -> &str {
        &self.traits.name
    }

    /// The dtype of the same family that has the most digits here.
    pub fn widest(&self, dtype: DType) -> DType {
        text::widest(dtype, self.traits.has_f64)
    }

    pub fn stats(&self) -> Stats {
        let (pool, [launches, bytes, downloads]) =
            (lock(&self.pool), [&self.launches, &self.bytes, &self.downloads].map(|n| n.load(Relaxed)));
        Stats { memory: pool.used, peak_memory: pool.peak, launches, bytes, downloads }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.driver.synchronize().map_err(|error| error.within(self.device))?;
        faults::settle_on(Some(self))
    }
}
