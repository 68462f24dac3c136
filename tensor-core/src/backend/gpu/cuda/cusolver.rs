//! cuSOLVER's dense routines. Their matrices lie by columns, with no gaps.

use super::api::{Opaque, Status};
use super::optional;
use crate::backend::gpu::loader::{CUSOLVER, Loaded, functions};
use crate::backend::gpu::{Gpu, Memory, lock};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Mutex;

/// `CUBLAS_FILL_MODE_LOWER` and `CUSOLVER_EIG_MODE_VECTOR`.
const LOWER: c_int = 0;
const VECTORS: c_int = 1;
/// As many singular vectors as there are values.
const THIN: i8 = b'S' as i8;

functions! {
    struct Functions {
        fn cusolverDnCreate(handle: *mut Opaque) -> Status;
        fn cusolverDnSetStream(handle: Opaque, stream: Opaque) -> Status;
    }
}

/// Declares the routines of one dtype, each with its name for real and for complex numbers. All take the handle first.
macro_rules! routines {
    ($($field:ident: $names:expr, ($($type:ty),*);)*) => {
        struct Routines {
            $($field: unsafe extern "C" fn(Opaque, $($type),*) -> Status,)*
        }

        impl Routines {
            fn bind(loaded: &Loaded, letter: char) -> Result<Routines> {
                let name = |names: [&str; 2]| format!("cusolverDn{letter}{}", names[usize::from("CZ".contains(letter))]);
                // SAFETY: the declarations follow the library's header.
                Ok(Routines { $($field: unsafe { loaded.function(&name($names)) }?,)* })
            }
        }
    };
}

routines! {
    potrf_size: ["potrf_bufferSize"; 2], (c_int, c_int, Opaque, c_int, *mut c_int);
    potrf: ["potrf"; 2], (c_int, c_int, Opaque, c_int, Opaque, c_int, Opaque);
    potrf_batched: ["potrfBatched"; 2], (c_int, c_int, Opaque, c_int, Opaque, c_int);
    getrf_size: ["getrf_bufferSize"; 2], (c_int, c_int, Opaque, c_int, *mut c_int);
    getrf: ["getrf"; 2], (c_int, c_int, Opaque, c_int, Opaque, Opaque, Opaque);
    getrs: ["getrs"; 2], (c_int, c_int, c_int, Opaque, c_int, Opaque, Opaque, c_int, Opaque);
    geqrf_size: ["geqrf_bufferSize"; 2], (c_int, c_int, Opaque, c_int, *mut c_int);
    geqrf: ["geqrf"; 2], (c_int, c_int, Opaque, c_int, Opaque, Opaque, c_int, Opaque);
    orgqr_size: ["orgqr_bufferSize", "ungqr_bufferSize"], (c_int, c_int, c_int, Opaque, c_int, Opaque, *mut c_int);
    orgqr: ["orgqr", "ungqr"], (c_int, c_int, c_int, Opaque, c_int, Opaque, Opaque, c_int, Opaque);
    gesvd_size: ["gesvd_bufferSize"; 2], (c_int, c_int, *mut c_int);
    gesvd: ["gesvd"; 2], (i8, i8, c_int, c_int, Opaque, c_int, Opaque, Opaque, c_int, Opaque, c_int, Opaque, c_int, Opaque, Opaque);
    syevd_size: ["syevd_bufferSize", "heevd_bufferSize"], (c_int, c_int, c_int, Opaque, c_int, Opaque, *mut c_int);
    syevd: ["syevd", "heevd"], (c_int, c_int, c_int, Opaque, c_int, Opaque, Opaque, c_int, Opaque);
}

fn checked(status: Status) -> Result<()> {
    let kind = match status {
        0 => return Ok(()),
        // `NOT_INITIALIZED` and `ALLOC_FAILED`: a start that finds no memory reports either.
        1 | 2 => ErrorKind::Memory,
        _ => ErrorKind::Device,
    };
    Err(Error::new(kind, format!("cuSOLVER reports status {status}")))
}

/// A routine by LAPACK's name, on a matrix `a`. The fields that are not sizes are addresses.
#[derive(Clone, Copy)]
pub enum Lapack {
    /// Cholesky's, of the lower triangle.
    Potrf,
    /// The same, where `a` is a list of this many addresses. It spoils the upper triangles.
    PotrfBatched { count: usize },
    /// LU, with an i32 for each row: the one, from 1, that it was swapped with.
    Getrf { swaps: Opaque },
    /// Solves with such factors, or with their transpose. With `swaps` at 0, there are none.
    Getrs { swaps: Opaque, transposed: bool, b: Opaque, columns: usize },
    /// `r`, with the reflections of `q` below it and their factors in `tau`.
    Geqrf { tau: Opaque },
    /// `q` from those.
    Orgqr { tau: Opaque },
    /// The eigenvectors of the lower triangle, and the real eigenvalues.
    Syevd { values: Opaque },
    /// The thin SVD of a matrix that is not wide, which it spoils. `rest` is real workspace.
    Gesvd { values: Opaque, u: Opaque, vh: Opaque, rest: Opaque },
}

pub struct Cusolver {
    functions: Functions,
    /// Of f32, f64, and their complex numbers.
    routines: [Routines; 4],
    /// 0 until the library has started. A start that fails is tried again by the next call.
    handle: Mutex<Opaque>,
    pub path: PathBuf,
    pub version: [u32; 2],
}

impl Cusolver {
    /// Finds a build for this major version of CUDA or an older one, and takes nothing from the device yet.
    pub fn find(cuda: u32) -> Result<Cusolver> {
        CUSOLVER.find_up_to(cuda, |loaded| {
            let (functions, version) =
                (Functions::bind(loaded)?, CUSOLVER.version(loaded, "cusolverGetProperty", cuda)?);
            let [s, d, c, z] = ['S', 'D', 'C', 'Z'].map(|letter| Routines::bind(loaded, letter));
            let (routines, path) = ([s?, d?, c?, z?], loaded.path.clone());
            Ok(Cusolver { functions, routines, handle: Mutex::default(), path, version })
        })
    }
}

impl Gpu {
    pub(in crate::backend::gpu) fn cusolver(&self) -> Option<&Cusolver> {
        let cuda = self.cuda()?;
        optional(&cuda.cusolver, || Cusolver::find(cuda.version))
    }

    /// Queues a routine, with workspace from the pool. It writes an i32 for each matrix to `info`, which is 0 if all went well.
    ///
    /// # Safety
    /// The device has the library, and the routine's operands lie within live blocks. Each has fewer than 2^31 elements.
    pub(in crate::backend::gpu) unsafe fn lapack(
        &'static self,
        routine: Lapack,
        dtype: DType,
        (a, sizes): (Opaque, [usize; 2]),
        info: Opaque,
    ) -> Result<()> {
        let (stream, solver) = (self.cuda().expect("it has the library").stream, self.cusolver().expect("it has it"));
        let f = &solver.routines[2 * usize::from(dtype.is_complex()) + usize::from(dtype.part() == DType::Float64)];
        let (mut handle, [m, n]) = (lock(&solver.handle), sizes.map(|size| size as c_int));
        stream.enter()?;
        if *handle == 0 {
            let mut started = 0;
            // SAFETY: it writes the one pointer.
            checked(unsafe { solver.functions.cusolverDnCreate(&mut started) })?;
            // SAFETY: both are live.
            checked(unsafe { solver.functions.cusolverDnSetStream(started, stream.id) })?;
            *handle = started;
        }
        let (handle, mut len) = (*handle, 0);
        // SAFETY: the caller's, and each writes the one number.
        checked(unsafe {
            match routine {
                Lapack::Potrf => (f.potrf_size)(handle, LOWER, n, a, m, &mut len),
                Lapack::Getrf { .. } => (f.getrf_size)(handle, m, n, a, m, &mut len),
                Lapack::Geqrf { .. } => (f.geqrf_size)(handle, m, n, a, m, &mut len),
                Lapack::Orgqr { tau } => (f.orgqr_size)(handle, m, n, n, a, m, tau, &mut len),
                Lapack::Syevd { values } => (f.syevd_size)(handle, VECTORS, LOWER, n, a, m, values, &mut len),
                Lapack::Gesvd { .. } => (f.gesvd_size)(handle, m, n, &mut len),
                Lapack::PotrfBatched { .. } | Lapack::Getrs { .. } => 0,
            }
        })?;
        let workspace: Memory = self.allocate(len.max(1) as usize * dtype.size())?;
        let room = workspace.handle;
        // SAFETY: the caller's, and the workspace has the size that was asked for.
        checked(unsafe {
            match routine {
                Lapack::Potrf => (f.potrf)(handle, LOWER, n, a, m, room, len, info),
                Lapack::PotrfBatched { count } => (f.potrf_batched)(handle, LOWER, n, a, m, info, count as c_int),
                Lapack::Getrf { swaps } => (f.getrf)(handle, m, n, a, m, room, swaps, info),
                Lapack::Getrs { swaps, transposed, b, columns } => {
                    (f.getrs)(handle, transposed.into(), n, columns as c_int, a, m, swaps, b, m, info)
                }
                Lapack::Geqrf { tau } => (f.geqrf)(handle, m, n, a, m, tau, room, len, info),
                Lapack::Orgqr { tau } => (f.orgqr)(handle, m, n, n, a, m, tau, room, len, info),
                Lapack::Syevd { values } => (f.syevd)(handle, VECTORS, LOWER, n, a, m, values, room, len, info),
                Lapack::Gesvd { values, u, vh, rest } => {
                    (f.gesvd)(handle, THIN, THIN, m, n, a, m, values, u, m, vh, n, room, len, rest, info)
                }
            }
        })
    }
}
