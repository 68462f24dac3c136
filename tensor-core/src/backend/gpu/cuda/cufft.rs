//! cuFFT's plans, for contiguous rows. Their workspace comes from the caller.

use super::api::{Opaque, Status, Stream};
use super::optional;
use crate::backend::fft::Form;
use crate::backend::gpu::loader::{CUFFT, functions};
use crate::backend::gpu::{Gpu, lock};
use crate::error::{Error, ErrorKind, Result};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

/// Each plan holds tables on the device, outside our pool.
const MOST_PLANS: usize = 64;

const ALLOC_FAILED: Status = 2;
const INVALID_SIZE: Status = 8;
const NOT_SUPPORTED: Status = 16;

functions! {
    struct Functions {
        fn cufftCreate(plan: *mut c_int) -> Status;
        fn cufftDestroy(plan: c_int) -> Status;
        fn cufftSetAutoAllocation(plan: c_int, allocates: c_int) -> Status;
        fn cufftMakePlanMany64(
            plan: c_int, rank: c_int, sizes: *mut i64, in_sizes: *mut i64, in_stride: i64, in_apart: i64,
            out_sizes: *mut i64, out_stride: i64, out_apart: i64, kind: c_int, batch: i64, workspace: *mut usize,
        ) -> Status;
        fn cufftSetStream(plan: c_int, stream: Opaque) -> Status;
        fn cufftSetWorkArea(plan: c_int, workspace: Opaque) -> Status;
        fn cufftExecC2C(plan: c_int, from: Opaque, to: Opaque, direction: c_int) -> Status;
        fn cufftExecZ2Z(plan: c_int, from: Opaque, to: Opaque, direction: c_int) -> Status;
        fn cufftExecR2C(plan: c_int, from: Opaque, to: Opaque) -> Status;
        fn cufftExecD2Z(plan: c_int, from: Opaque, to: Opaque) -> Status;
        fn cufftExecC2R(plan: c_int, from: Opaque, to: Opaque) -> Status;
        fn cufftExecZ2D(plan: c_int, from: Opaque, to: Opaque) -> Status;
    }
}

fn checked(status: Status) -> Result<()> {
    let kind = if status == ALLOC_FAILED { ErrorKind::Memory } else { ErrorKind::Device };
    if status == 0 { Ok(()) } else { Err(Error::new(kind, format!("cuFFT reports status {status}"))) }
}

/// All that decides a plan.
#[derive(Clone, Copy, PartialEq)]
pub struct Problem {
    pub form: Form,
    pub is_double: bool,
    pub len: usize,
    pub rows: usize,
}

impl Problem {
    /// Its `cufftType`.
    fn kind(self) -> c_int {
        let kinds = match self.form {
            Form::Forward | Form::Inverse => [0x29, 0x69],
            Form::FromReal => [0x2a, 0x6a],
            Form::ToReal => [0x2c, 0x6c],
        };
        kinds[usize::from(self.is_double)]
    }
}

pub struct Cufft {
    functions: Functions,
    /// The last that was used comes first.
    plans: Mutex<VecDeque<Arc<Plan>>>,
    pub path: PathBuf,
    pub version: [u32; 2],
}

pub struct Plan {
    functions: &'static Functions,
    stream: Stream,
    problem: Problem,
    /// Held from the choice of a workspace until the transform is queued.
    id: Mutex<c_int>,
    /// In bytes.
    pub workspace: usize,
}

impl Cufft {
    /// Finds a build for this major version of CUDA or an older one, and takes nothing from the device yet.
    pub fn find(cuda: u32) -> Result<Cufft> {
        CUFFT.find_up_to(cuda, |loaded| {
            let (functions, version) = (Functions::bind(loaded)?, CUFFT.version(loaded, "cufftGetProperty", cuda)?);
            Ok(Cufft { functions, plans: Mutex::default(), path: loaded.path.clone(), version })
        })
    }
}

impl Gpu {
    fn cufft(&self) -> Option<(&Cufft, Stream)> {
        let cuda = self.cuda()?;
        Some((optional(&cuda.cufft, || Cufft::find(cuda.version))?, cuda.stream))
    }

    pub fn has_cufft(&self) -> bool {
        self.cufft().is_some()
    }

    /// `None` if there is no cuFFT, or if it takes no such size.
    pub(in crate::backend::gpu) fn plan_transform(&'static self, problem: Problem) -> Result<Option<Arc<Plan>>> {
        let Some((cufft, stream)) = self.cufft() else { return Ok(None) };
        let mut plans = lock(&cufft.plans);
        let plan = match plans.iter().position(|plan| plan.problem == problem) {
            Some(place) => plans.remove(place),
            None => self.retrying(|| Plan::new(&cufft.functions, stream, problem))?.map(Arc::new),
        };
        if let Some(plan) = &plan {
            plans.push_front(plan.clone());
            plans.truncate(MOST_PLANS);
        }
        Ok(plan)
    }
}

impl Plan {
    fn new(functions: &'static Functions, stream: Stream, problem: Problem) -> Result<Option<Plan>> {
        stream.enter()?;
        let (mut id, mut len, rows) = (0, problem.len as i64, problem.rows as i64);
        // SAFETY: each call writes one number at most. Null sizes stand for contiguous rows.
        unsafe {
            checked(functions.cufftCreate(&mut id))?;
            let mut plan = Plan { functions, stream, problem, id: Mutex::new(id), workspace: 0 };
            checked(functions.cufftSetAutoAllocation(id, 0))?;
            let (none, kind) = (null_mut(), problem.kind());
            match functions.cufftMakePlanMany64(
                id,
                1,
                &mut len,
                none,
                1,
                1,
                none,
                1,
                1,
                kind,
                rows,
                &mut plan.workspace,
            ) {
                INVALID_SIZE | NOT_SUPPORTED => return Ok(None),
                status => checked(status)?,
            }
            checked(functions.cufftSetStream(id, stream.id)).map(|()| Some(plan))
        }
    }

    /// # Safety
    /// The three lie apart within live blocks, and are aligned for complex numbers. The way to a real signal spoils `from`.
    pub unsafe fn run(&self, from: Opaque, to: Opaque, workspace: Opaque) -> Result<()> {
        self.stream.enter()?;
        let (cufft, id) = (self.functions, lock(&self.id));
        let direction = if self.problem.form == Form::Forward { -1 } else { 1 };
        // SAFETY: the caller's.
        unsafe {
            if self.workspace > 0 {
                checked(cufft.cufftSetWorkArea(*id, workspace))?;
            }
            checked(match (self.problem.form, self.problem.is_double) {
                (Form::FromReal, false) => cufft.cufftExecR2C(*id, from, to),
                (Form::FromReal, true) => cufft.cufftExecD2Z(*id, from, to),
                (Form::ToReal, false) => cufft.cufftExecC2R(*id, from, to),
                (Form::ToReal, true) => cufft.cufftExecZ2D(*id, from, to),
                (_, false) => cufft.cufftExecC2C(*id, from, to, direction),
                (_, true) => cufft.cufftExecZ2Z(*id, from, to, direction),
            })
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // Queued work may still read its tables. A device that has failed says so at its next use.
        _ = self.stream.synchronize();
        // SAFETY: it is live, and is not named again.
        unsafe { self.functions.cufftDestroy(*lock(&self.id)) };
    }
}
