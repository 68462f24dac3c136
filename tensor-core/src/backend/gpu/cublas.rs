//! Float matrix products by cuBLAS.

use super::driver::{Gemm, Matrices};
use super::lock;
use crate::dtype::{DType, Kind, Scalar};
use crate::error::{Error, ErrorKind, Result};
use cudarc::cublas::sys::{self, cublasComputeType_t, cublasOperation_t, cublasStatus_t, cudaDataType};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

/// A handle, which one thread at a time may use.
pub struct Cublas(Mutex<usize>);

const TYPES: [(DType, cudaDataType); 4] = [
    (DType::Float16, cudaDataType::CUDA_R_16F),
    (DType::BFloat16, cudaDataType::CUDA_R_16BF),
    (DType::Float32, cudaDataType::CUDA_R_32F),
    (DType::Float64, cudaDataType::CUDA_R_64F),
];

impl Cublas {
    /// For the current device. `None` if the library is missing or can't start: our own kernels then serve.
    pub fn new(stream: usize) -> Option<Cublas> {
        // SAFETY: the library is asked for first, and the handle is the one that it made.
        unsafe {
            let handle = sys::is_culib_present().then(cudarc::cublas::result::create_handle)?.ok()?;
            // Half types are summed in f32 all the way, as on the CPU.
            let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            sys::cublasSetMathMode(handle, mode).result().ok()?;
            sys::cublasSetStream_v2(handle, with_exposed_provenance_mut(stream)).result().ok()?;
            Some(Cublas(Mutex::new(handle.expose_provenance())))
        }
    }

    pub fn takes(dtype: DType) -> bool {
        TYPES.iter().any(|known| known.0 == dtype)
    }

    /// cuBLAS counts by columns, so it is asked for `bᵀ · aᵀ`.
    ///
    /// # Safety
    /// As for `Driver::gemm`, with the handle's device current.
    pub unsafe fn gemm(&self, gemm: &Gemm, has_tf32: bool) -> Result<()> {
        let Gemm { dtype, batch, sizes, factors: [ref a, ref b], result, adds, of_halves } = *gemm;
        let (data, [m, k, n]) =
            (TYPES.iter().find(|known| known.0 == dtype).expect("it is taken").1, sizes.map(|n| n as i32));
        let [alpha, beta] =
            [1, adds.into()].map(|factor| (Kind::of(dtype.compute()).encode)(Scalar::Integer(factor)).0);
        let compute = match dtype {
            DType::Float64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
            DType::Float32 if of_halves && has_tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let turn =
            |x: &Matrices| if x.by_columns { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N };
        let start = |x: &Matrices| {
            with_exposed_provenance_mut::<std::ffi::c_void>(x.memory + x.offset * dtype.size()).cast_const()
        };
        let handle = lock(&self.0);
        // SAFETY: the caller's.
        #[rustfmt::skip]
        let status = unsafe {
            sys::cublasGemmStridedBatchedEx(
                with_exposed_provenance_mut(*handle), turn(b), turn(a), n, m, k,
                alpha.as_ptr().cast(),
                start(b), data, b.leading as i32, b.apart as i64,
                start(a), data, a.leading as i32, a.apart as i64,
                beta.as_ptr().cast(),
                with_exposed_provenance_mut(result), data, n, i64::from(m) * i64::from(n),
                batch as i32, compute, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        let kind =
            if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED { ErrorKind::Memory } else { ErrorKind::Device };
        status.result().map_err(|_| Error::new(kind, format!("cuBLAS reports {status:?}")))
    }
}
