//! The kernels of layers. Where a device has none, the layer is composed of other ops.

use super::cpu::layers as cpu;
use super::device::common;
use super::{Array, gpu};
use crate::dtype::Table;
use crate::error::Result;

pub use cpu::attention::Attention;
pub use cpu::batch_norm::LEAST_RUN;
pub use cpu::conv::Geometry as ConvGeometry;
pub use cpu::narrow_keys::attend as attend_to_narrow;
pub use cpu::pool::{Geometry as PoolGeometry, NOWHERE};
pub use cpu::recurrent::{Pass, Record};
pub use gpu::attention::Blocks;

/// The CPU's kernels for the dtype of the first array, unless the arrays are on a GPU.
fn on_cpu<'a, K>(
    table: &'static Table<K>,
    arrays: impl IntoIterator<Item = &'a Array, IntoIter: Clone>,
) -> Result<Option<&'static K>> {
    let mut arrays = arrays.into_iter();
    Ok(common(arrays.clone())?.is_none().then(|| table.at(arrays.next().expect("there is an input").dtype())))
}

macro_rules! layers {
    ($($name:ident: $kernels:ty = $table:expr;)*) => {$(
        pub fn $name<'a>(arrays: impl IntoIterator<Item = &'a Array, IntoIter: Clone>) -> Result<Option<&'static $kernels>> {
            on_cpu(&$table, arrays)
        }
    )*};
}
layers! {
    attention: cpu::attention::Kernels = cpu::attention::KERNELS;
    batch_norm: cpu::batch_norm::Kernels = cpu::batch_norm::KERNELS;
    manhattan: cpu::distances::Manhattan = cpu::distances::KERNELS;
    group_norm: cpu::group_norm::Kernels = cpu::group_norm::KERNELS;
    resample: cpu::resample::Resample = cpu::resample::KERNELS;
    recurrent: cpu::recurrent::Kernels = cpu::recurrent::KERNELS;
}

pub fn conv<'a>(arrays: impl IntoIterator<Item = &'a Array, IntoIter: Clone>) -> Result<&'static cpu::conv::Kernels> {
    Ok(on_cpu(&cpu::conv::KERNELS, arrays)?.unwrap_or(&gpu::conv::KERNELS))
}

pub fn pool(x: &Array) -> Result<&'static cpu::pool::Kernels> {
    Ok(on_cpu(&cpu::pool::KERNELS, [x])?.unwrap_or(&gpu::pool::KERNELS))
}
