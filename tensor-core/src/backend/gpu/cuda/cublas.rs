//! Float matrix products by cuBLASLt. It counts by columns, so it is asked for `bᵀ · aᵀ`: its A is our `b`.

use super::api::{Opaque, Status};
use crate::backend::gpu::driver::{Epilogue, Gemm, GemmAddresses, Matrices};
use crate::backend::gpu::loader::{CUBLAS_LT, Loaded, functions};
use crate::backend::gpu::lock;
use crate::backend::hash::FastMap;
use crate::dtype::{DType, Kind, Scalar};
use crate::error::{Error, ErrorKind, Result, bail};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtEpilogue_t, cublasLtMatmulAlgo_t, cublasLtMatmulDescAttributes_t,
    cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreferenceAttributes_t, cublasLtMatrixLayoutAttribute_t,
    cublasLtReductionScheme_t, cublasStatus_t, cudaDataType,
};
use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr::from_ref;
use std::sync::Mutex;

/// The most bytes of workspace that an algorithm may ask for, which is what NVIDIA advises for Hopper.
const WORKSPACE: u64 = 32 << 20;
/// A heuristic takes 0.2 ms. So when shapes keep changing, forgetting this many plans at once costs little.
const MOST_PLANS: usize = 4096;

functions! {
    struct Functions {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtCreate(handle: *mut Opaque) -> Status;
        fn cublasLtMatmulDescCreate(how: *mut Opaque, compute: cublasComputeType_t, scale: cudaDataType) -> Status;
        fn cublasLtMatmulDescSetAttribute(
            how: Opaque, name: cublasLtMatmulDescAttributes_t, value: *const c_void, size: usize,
        ) -> Status;
        fn cublasLtMatmulDescDestroy(how: Opaque) -> Status;
        fn cublasLtMatrixLayoutCreate(
            layout: *mut Opaque, dtype: cudaDataType, rows: u64, columns: u64, leading: i64,
        ) -> Status;
        fn cublasLtMatrixLayoutSetAttribute(
            layout: Opaque, name: cublasLtMatrixLayoutAttribute_t, value: *const c_void, size: usize,
        ) -> Status;
        fn cublasLtMatrixLayoutDestroy(layout: Opaque) -> Status;
        fn cublasLtMatmulPreferenceCreate(preference: *mut Opaque) -> Status;
        fn cublasLtMatmulPreferenceSetAttribute(
            preference: Opaque, name: cublasLtMatmulPreferenceAttributes_t, value: *const c_void, size: usize,
        ) -> Status;
        fn cublasLtMatmulPreferenceDestroy(preference: Opaque) -> Status;
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: Opaque, how: Opaque, a: Opaque, b: Opaque, c: Opaque, d: Opaque, preference: Opaque,
            wanted: c_int, results: *mut cublasLtMatmulHeuristicResult_t, found: *mut c_int,
        ) -> Status;
        fn cublasLtMatmul(
            handle: Opaque, how: Opaque, alpha: *const c_void, a: Opaque, a_layout: Opaque, b: Opaque, b_layout: Opaque,
            beta: *const c_void, c: Opaque, c_layout: Opaque, d: Opaque, d_layout: Opaque,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: Opaque, workspace_bytes: usize, stream: Opaque,
        ) -> Status;
    }
}

fn checked(status: Status) -> Result<()> {
    const NOT_INITIALIZED: Status = cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED as Status;
    const ALLOC_FAILED: Status = cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as Status;
    let kind = match status {
        0 => return Ok(()),
        // A start that finds no memory reports either.
        NOT_INITIALIZED | ALLOC_FAILED => ErrorKind::Memory,
        _ => ErrorKind::Device,
    };
    Err(Error::new(kind, format!("cuBLASLt reports status {status}")))
}

fn data_type(dtype: DType) -> Option<cudaDataType> {
    match dtype {
        DType::Float8E4M3 => Some(cudaDataType::CUDA_R_8F_E4M3),
        DType::Float8E5M2 => Some(cudaDataType::CUDA_R_8F_E5M2),
        DType::Float16 => Some(cudaDataType::CUDA_R_16F),
        DType::BFloat16 => Some(cudaDataType::CUDA_R_16BF),
        DType::Float32 => Some(cudaDataType::CUDA_R_32F),
        DType::Float64 => Some(cudaDataType::CUDA_R_64F),
        _ => None,
    }
}

/// One of the library's descriptors, which is destroyed when it is dropped.
struct Descriptor<Name> {
    id: Opaque,
    set: unsafe extern "C" fn(Opaque, Name, *const c_void, usize) -> Status,
    destroy: unsafe extern "C" fn(Opaque) -> Status,
}

impl<Name> Descriptor<Name> {
    fn new(
        create: impl FnOnce(&mut Opaque) -> Status,
        set: unsafe extern "C" fn(Opaque, Name, *const c_void, usize) -> Status,
        destroy: unsafe extern "C" fn(Opaque) -> Status,
    ) -> Result<Self> {
        let mut id = 0;
        checked(create(&mut id)).map(|()| Descriptor { id, set, destroy })
    }

    fn set<T>(&self, name: Name, value: T) -> Result<()> {
        // SAFETY: the descriptor is live, and the library checks the size of the value that it copies.
        checked(unsafe { (self.set)(self.id, name, from_ref(&value).cast(), size_of::<T>()) })
    }
}

impl<Name> Drop for Descriptor<Name> {
    fn drop(&mut self) {
        // SAFETY: it is live, and queued work has its own copy of what it says.
        unsafe { (self.destroy)(self.id) };
    }
}

/// Sets the addresses that are part of a product's description.
fn point(how: &Descriptor<cublasLtMatmulDescAttributes_t>, gemm: &Gemm, at: &GemmAddresses) -> Result<()> {
    if matches!(gemm.epilogue, Epilogue::Bias | Epilogue::RowSums) {
        how.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, at.vector)?;
    }
    if gemm.is_scaled {
        how.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, at.scales[1])?;
        how.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, at.scales[0])?;
    }
    Ok(())
}

struct Plan {
    how: Descriptor<cublasLtMatmulDescAttributes_t>,
    /// Of our `a`, `b` and result.
    layouts: [Descriptor<cublasLtMatrixLayoutAttribute_t>; 3],
    best: cublasLtMatmulHeuristicResult_t,
}

#[derive(Default)]
struct State {
    /// 0 until the library has started. A start that fails is tried again by the next product.
    handle: Opaque,
    /// `None` for a product that no algorithm serves.
    plans: FastMap<Gemm, Option<Plan>>,
}

/// The library, for one device. That device must be current in every call.
pub struct Cublas {
    functions: Functions,
    architecture: usize,
    state: Mutex<State>,
    pub path: PathBuf,
    pub version: [u32; 2],
}

impl Cublas {
    /// Finds a build for this major version of CUDA or an older one, and takes nothing from the device yet.
    pub fn find(cuda: u32, architecture: usize) -> Result<Cublas> {
        CUBLAS_LT.find_up_to(cuda, |loaded: &Loaded| {
            let functions = Functions::bind(loaded)?;
            // SAFETY: it only gives a number.
            let number = unsafe { functions.cublasLtGetVersion() } as u32;
            let version = [number / 10000, number / 100 % 100];
            if !(12..=cuda).contains(&version[0]) {
                bail!(Device, "it is for CUDA {}", version[0]);
            }
            Ok(Cublas { functions, architecture, state: Mutex::default(), path: loaded.path.clone(), version })
        })
    }

    pub fn takes(dtype: DType, architecture: usize) -> bool {
        let first = match dtype {
            DType::Float8E4M3 | DType::Float8E5M2 => 89,
            DType::BFloat16 => 80,
            _ => 0,
        };
        data_type(dtype).is_some() && architecture >= first
    }

    fn layout(&self, gemm: &Gemm, which: usize) -> Result<Descriptor<cublasLtMatrixLayoutAttribute_t>> {
        let (lt, [m, k, n], Matrices { by_columns, leading, apart }) =
            (&self.functions, gemm.sizes, gemm.matrices[which]);
        let [rows, columns] = [[m, k], [k, n], [m, n]][which].map(|size| size as u64);
        let [dense, other] = if by_columns { [rows, columns] } else { [columns, rows] };
        let dtype = data_type(gemm.dtypes[which]).expect("the dtype is taken");
        let layout = Descriptor::new(
            // SAFETY: it writes the one pointer.
            |id| unsafe { lt.cublasLtMatrixLayoutCreate(id, dtype, dense, other, leading as i64) },
            lt.cublasLtMatrixLayoutSetAttribute,
            lt.cublasLtMatrixLayoutDestroy,
        )?;
        if gemm.batch > 1 {
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batch as i32)?;
            layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, apart as i64)?;
        }
        Ok(layout)
    }

    fn operation(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<Descriptor<cublasLtMatmulDescAttributes_t>> {
        let (lt, [dtype, _, result]) = (&self.functions, gemm.dtypes);
        let compute = match dtype {
            DType::Float64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
            DType::Float32 if gemm.of_halves && self.architecture >= 80 => {
                cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
            }
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let scale = data_type(dtype.compute()).expect("the dtype is taken");
        let how = Descriptor::new(
            // SAFETY: it writes the one pointer.
            |id| unsafe { lt.cublasLtMatmulDescCreate(id, compute, scale) },
            lt.cublasLtMatmulDescSetAttribute,
            lt.cublasLtMatmulDescDestroy,
        )?;
        // `CUBLAS_OP_T` is 1.
        how.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(gemm.matrices[1].by_columns))?;
        how.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(gemm.matrices[0].by_columns))?;
        point(&how, gemm, at)?;
        let epilogue = match gemm.epilogue {
            Epilogue::None | Epilogue::Accumulate => return Ok(how),
            Epilogue::Bias => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            Epilogue::RowSums => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BGRADB,
        };
        how.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        how.set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(result).expect("the dtype is taken"))?;
        Ok(how)
    }

    fn new_plan(&self, handle: Opaque, gemm: &Gemm, at: &GemmAddresses) -> Result<Option<Plan>> {
        let (lt, how) = (&self.functions, self.operation(gemm, at)?);
        let layouts = [self.layout(gemm, 0)?, self.layout(gemm, 1)?, self.layout(gemm, 2)?];
        let preference = Descriptor::new(
            // SAFETY: it writes the one pointer.
            |id| unsafe { lt.cublasLtMatmulPreferenceCreate(id) },
            lt.cublasLtMatmulPreferenceSetAttribute,
            lt.cublasLtMatmulPreferenceDestroy,
        )?;
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE)?;
        // A split sum is then finished in f32, and in a fixed order.
        let scheme = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
        // No address has a say in the algorithm, so none changes the bits.
        for name in [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            preference.set(name, Gemm::ALIGNMENT as u32)?;
        }
        let ([a, b, d], mut found) = (layouts.each_ref().map(|layout| layout.id), 0);
        // SAFETY: zeros are valid for each field.
        let mut best = unsafe { std::mem::zeroed() };
        // SAFETY: the handle and the descriptors are live, and there is room for one result.
        let status = unsafe {
            lt.cublasLtMatmulAlgoGetHeuristic(handle, how.id, b, a, d, d, preference.id, 1, &mut best, &mut found)
        };
        // Which of these an epilogue that is not there gives depends on the version.
        let refusals = [cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED, cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE];
        if refusals.map(|refusal| refusal as Status).contains(&status) {
            return Ok(None);
        }
        checked(status).map(|()| (found > 0).then_some(Plan { how, layouts, best }))
    }

    /// Gives `work` the handle and the plan, if an algorithm serves.
    fn with_plan<R>(
        &self,
        gemm: &Gemm,
        at: &GemmAddresses,
        work: impl FnOnce(Opaque, &Plan) -> R,
    ) -> Result<Option<R>> {
        let State { handle, plans } = &mut *lock(&self.state);
        if let Some(plan) = plans.get(gemm) {
            return Ok(plan.as_ref().map(|plan| work(*handle, plan)));
        }
        if *handle == 0 {
            let mut started = 0;
            // SAFETY: it writes the one pointer.
            checked(unsafe { self.functions.cublasLtCreate(&mut started) })?;
            *handle = started;
        }
        if plans.len() == MOST_PLANS {
            plans.clear();
        }
        let plan = self.new_plan(*handle, gemm, at)?;
        Ok(plans.entry(*gemm).or_insert(plan).as_ref().map(|plan| work(*handle, plan)))
    }

    /// As `Driver::plan_gemm`.
    pub fn plan(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<Option<usize>> {
        self.with_plan(gemm, at, |_, plan| plan.best.workspaceSize)
    }

    /// # Safety
    /// As for `Driver::gemm`, and the stream is the device's.
    pub unsafe fn run(&self, gemm: &Gemm, at: &GemmAddresses, stream: Opaque) -> Result<()> {
        let encode = Kind::of(gemm.dtypes[0].compute()).encode;
        let [alpha, beta] =
            [true, gemm.epilogue == Epilogue::Accumulate].map(|one| encode(Scalar::Integer(one.into())).0);
        let run = |handle, Plan { how, layouts: [a, b, d], best }: &Plan| {
            point(how, gemm, at)?;
            let ([left, right, result], (workspace, bytes)) = (at.matrices, at.workspace);
            // SAFETY: the caller's.
            #[rustfmt::skip]
            let status = unsafe {
                self.functions.cublasLtMatmul(
                    handle, how.id, alpha.as_ptr().cast(), right, b.id, left, a.id,
                    beta.as_ptr().cast(), result, d.id, result, d.id, &best.algo, workspace, bytes, stream,
                )
            };
            checked(status)
        };
        self.with_plan(gemm, at, run)?.expect("the product was planned")
    }
}
