//! Convolution of half types by cuDNN's graph API.

mod api;
mod plan;

pub use plan::{ALIGNMENT, Graph};

use crate::backend::gpu::loader::CUDNN;
use crate::backend::gpu::{Gpu, lock};
use crate::backend::{Array, profile};
use crate::dtype::kind;
use crate::error::{ErrorKind, Result};
use api::{Api, Failure, Pointer};
use plan::Plan;
use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

/// A plan takes from 2 ms to over a second to make, and holds memory. A model of one input size has a few hundred.
const MOST_PLANS: usize = 2048;

/// The cuDNN of one device.
pub struct Cudnn {
    pub version: [u32; 2],
    pub path: PathBuf,
    /// A handle serves one thread at a time.
    session: Mutex<Session>,
}

struct Session {
    api: &'static Api,
    stream: usize,
    /// Null until the first convolution.
    handle: Pointer,
    /// Each with the time of its last use. `None` if no engine takes the graph.
    plans: HashMap<Graph, (Option<Plan>, u64)>,
    clock: u64,
}

// SAFETY: cuDNN's objects belong to no thread, and the lock keeps two from using them at once.
unsafe impl Send for Session {}

impl Cudnn {
    /// Finds a build for this major version of CUDA or an older one, and takes nothing from the device yet. Its work
    /// will go into `stream`. The error says what to install.
    pub fn find(cuda: u32, stream: usize) -> Result<Cudnn> {
        CUDNN.find_up_to(cuda, |loaded| {
            let api = Box::leak(Box::new(Api::accept(loaded, cuda)?));
            // SAFETY: it only gives a number.
            let number = unsafe { api.cudnnGetVersion() } as u32;
            let session = Mutex::new(Session { api, stream, handle: null_mut(), plans: HashMap::new(), clock: 0 });
            Ok(Cudnn { version: [number / 10000, number / 100 % 100], path: loaded.path.clone(), session })
        })
    }

    /// Computes one of the `operands` from the other two, or gives false if no engine takes the graph. They are as it
    /// describes them, and aligned. The device is current.
    pub fn convolve(&self, gpu: &'static Gpu, graph: &Graph, operands: [&Array; 3]) -> Result<bool> {
        let addresses = operands.map(|array| gpu.address(array));
        assert!(addresses.iter().all(|address| address.is_multiple_of(ALIGNMENT)));
        assert!((0..3).all(|i| operands[i].shape() == &graph.shapes[i][..] && operands[i].dtype() == graph.dtype));
        let mut session = lock(&self.session);
        match gpu.retrying(|| session.start()) {
            Err(error) if error.kind() != ErrorKind::Memory => {
                profile::advise(&error);
                return Ok(false);
            }
            outcome => outcome?,
        }
        let (api, handle) = (session.api, session.handle);
        let entry = session.plan(gpu, graph)?;
        let Some(plan) = &*entry else { return Ok(false) };

        let workspace = Array::on_gpu(gpu, kind::<u8>(), &[plan.workspace])?;
        let room = with_exposed_provenance_mut(gpu.memory_of(&workspace).handle);
        let result = graph.pass as usize;
        let read = Vec::from_iter((0..3).filter(|&i| i != result || graph.adds).map(|i| operands[i]));
        let mut is_unsupported = false;
        let outcome = gpu.library_call("cuDNN", &read, &[operands[result]], || {
            // SAFETY: as checked above. The pool gives the workspace only to work that is queued after this.
            let outcome = unsafe { plan.execute(api, handle, addresses.map(with_exposed_provenance_mut), room) };
            outcome.inspect_err(|failure| is_unsupported = failure.is_unsupported()).map_err(Failure::into_error)
        });
        if is_unsupported {
            // An engine may only find at its launch that the work is too large for it.
            *entry = None;
            return Ok(false);
        }
        outcome.map(|()| true)
    }
}

impl Session {
    fn start(&mut self) -> Result<()> {
        let (api, mut handle) = (self.api, null_mut());
        if self.handle.is_null() {
            // SAFETY: the first call writes the handle, and the stream lives as long as the process.
            unsafe {
                api.checked(api.cudnnCreate(&mut handle)).map_err(Failure::into_error)?;
                api.checked(api.cudnnSetStream(handle, with_exposed_provenance_mut(self.stream)))
                    .map_err(Failure::into_error)?;
            }
            self.handle = handle;
        }
        Ok(())
    }

    fn plan(&mut self, gpu: &Gpu, graph: &Graph) -> Result<&mut Option<Plan>> {
        if !self.plans.contains_key(graph) {
            if self.plans.len() >= MOST_PLANS {
                self.drop_older_half(gpu)?;
            }
            let plan = gpu.retrying(|| Plan::new(self.api, self.handle, graph).map_err(Failure::into_error))?;
            self.plans.insert(graph.clone(), (plan, 0));
        }
        self.clock += 1;
        let (plan, used) = self.plans.get_mut(graph).expect("it is there by now");
        *used = self.clock;
        Ok(plan)
    }

    fn drop_older_half(&mut self, gpu: &Gpu) -> Result<()> {
        // Queued work may still need a plan's kernels.
        gpu.driver.synchronize()?;
        let mut times = Vec::from_iter(self.plans.values().map(|&(_, used)| used));
        let median = *times.select_nth_unstable(MOST_PLANS / 2).1;
        self.plans.retain(|_, (_, used)| *used >= median);
        Ok(())
    }
}
