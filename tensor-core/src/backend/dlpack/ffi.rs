//! The C types of `dlpack.h`, under their own names.

use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Result, bail};
use std::ffi::c_void;
use std::sync::LazyLock;

/// The version that is exported. Any with the same major number is imported.
pub const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 1 };
/// The flag of a tensor that its consumer must not write.
pub const READ_ONLY: u64 = 1;
/// The flag of a tensor that was copied for its consumer.
pub const IS_COPIED: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

/// The name of each type code. That of a family is followed by the width.
const CODES: [&str; 18] = [
    "int",
    "uint",
    "float",
    "handle",
    "bfloat",
    "complex",
    "bool",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
];
const FAMILIES: usize = 6;

/// A version of the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLPackVersion {
    /// Changes with the layout of these types.
    pub major: u32,
    /// Changes with new codes and flags.
    pub minor: u32,
}

/// Where a tensor is. Python's `__dlpack_device__` returns its two fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLDevice {
    /// 1 for the CPU, 2 for CUDA.
    pub device_type: i32,
    /// The device's number.
    pub device_id: i32,
}

/// The type of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLDataType {
    /// The family: 0 for signed integers, 1 for unsigned ones, 2 for IEEE floats, and so on.
    pub code: u8,
    /// The width of one lane.
    pub bits: u8,
    /// 1, unless an element is a vector.
    pub lanes: u16,
}

/// A view of some memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DLTensor {
    /// With `byte_offset`, the address of the first element. It may be null if there is none.
    pub data: *mut c_void,
    /// Where `data` points.
    pub device: DLDevice,
    /// The number of axes.
    pub ndim: i32,
    /// The type of each element.
    pub dtype: DLDataType,
    /// The size of each axis.
    pub shape: *mut i64,
    /// The stride of each axis in elements, or null for row-major order.
    pub strides: *mut i64,
    /// The bytes from `data` to the first element.
    pub byte_offset: u64,
}

/// A view with its owner, from before version 1. A Python capsule that holds one is named `dltensor`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor {
    /// The view.
    pub dl_tensor: DLTensor,
    /// The producer's own.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, when it is done.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

/// A view with its owner. A Python capsule that holds one is named `dltensor_versioned`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned {
    /// With another major number, only the deleter may be used.
    pub version: DLPackVersion,
    /// The producer's own.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, when it is done.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    /// [`READ_ONLY`] and [`IS_COPIED`].
    pub flags: u64,
    /// The view.
    pub dl_tensor: DLTensor,
}

impl DLDevice {
    /// DLPack's name for a device. OpenCL's memory belongs to a context that no other library has, so it is an error.
    pub fn of(device: Device) -> Result<DLDevice> {
        match device {
            Device::Cpu => Ok(DLDevice { device_type: CPU, device_id: 0 }),
            Device::Cuda(index) => Ok(DLDevice { device_type: CUDA, device_id: index.try_into().unwrap_or(i32::MAX) }),
            _ => bail!(Device, "DLPack shares tensors on the CPU and on CUDA, not on {device}; call `cpu()` first"),
        }
    }

    /// The device that an import is on. Pinned memory counts as the CPU's, and managed memory as its card's.
    pub fn device(self) -> Result<Device> {
        match (self.device_type, usize::try_from(self.device_id)) {
            (CPU | CUDA_HOST | ROCM_HOST, _) => Ok(Device::Cpu),
            (CUDA | CUDA_MANAGED, Ok(index)) => Ok(Device::Cuda(index)),
            _ => bail!(
                Device,
                "the tensor is on device {} of DLPack's type {}; move it to the CPU or to CUDA first",
                self.device_id,
                self.device_type
            ),
        }
    }
}

impl DLDataType {
    pub(super) fn of(dtype: DType) -> DLDataType {
        // DLPack's names are PyTorch's, and so ours. Each op through Python comes here, so they are compared only once.
        static TYPES: LazyLock<Vec<DLDataType>> = LazyLock::new(|| {
            let named = |dtype: &DType| {
                let with_code = |code| DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 };
                (0..CODES.len() as u8).map(with_code).find(|known| known.name() == dtype.to_string())
            };
            DType::ALL.iter().map(|dtype| named(dtype).expect("DLPack has every dtype")).collect()
        });
        TYPES[dtype as usize]
    }

    /// The dtype of one lane.
    pub(super) fn dtype(self) -> Result<DType> {
        match DType::ALL.iter().find(|&&dtype| DLDataType::of(dtype) == DLDataType { lanes: 1, ..self }) {
            Some(&dtype) => Ok(dtype),
            None => bail!(DType, "this library has no {}-bit dtype {}; cast the tensor first", self.bits, self.name()),
        }
    }

    fn name(self) -> String {
        match CODES.get(usize::from(self.code)) {
            Some(family) if usize::from(self.code) < FAMILIES => format!("{family}{}", self.bits),
            Some(&name) => name.into(),
            None => format!("with code {}", self.code),
        }
    }
}
