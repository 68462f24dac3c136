//! Loads cuDNN, and wraps the descriptors of its graph API.
//!
//! Enums are plain numbers here, as in `cudnn_graph.h`, since a newer cuDNN may answer with ones that we don't know.

use crate::backend::gpu::loader::{self, Loaded, functions};
use crate::error::{Error, ErrorKind, Result, bail};
use std::ffi::{CStr, c_char, c_int, c_void};

pub type Pointer = *mut c_void;

functions! {
    pub struct Api {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetCudartVersion() -> usize;
        fn cudnnGetLastErrorString(message: *mut c_char, room: usize);
        fn cudnnCreate(handle: *mut Pointer) -> c_int;
        fn cudnnSetStream(handle: Pointer, stream: Pointer) -> c_int;
        fn cudnnBackendCreateDescriptor(kind: c_int, descriptor: *mut Pointer) -> c_int;
        fn cudnnBackendDestroyDescriptor(descriptor: Pointer) -> c_int;
        fn cudnnBackendSetAttribute(of: Pointer, name: c_int, kind: c_int, len: i64, values: *const c_void) -> c_int;
        fn cudnnBackendGetAttribute(of: Pointer, name: c_int, kind: c_int, room: i64, len: *mut i64, to: Pointer) -> c_int;
        fn cudnnBackendFinalize(descriptor: Pointer) -> c_int;
        fn cudnnBackendExecute(handle: Pointer, plan: Pointer, variant_pack: Pointer) -> c_int;
    }
}

functions! {
    struct CublasLt {
        fn cublasLtGetVersion() -> usize;
    }
}

/// A call that failed.
pub struct Failure {
    status: c_int,
    reason: String,
}

impl Failure {
    /// Whether cuDNN can't do this work at all, as opposed to not now.
    pub fn is_refusal(&self) -> bool {
        self.kind() != ErrorKind::Memory && self.status < 5000
    }

    /// `CUDNN_STATUS_NOT_SUPPORTED` and its kin.
    pub fn is_unsupported(&self) -> bool {
        self.status / 1000 == 3
    }

    fn kind(&self) -> ErrorKind {
        if matches!(self.status, 4003 | 4004) { ErrorKind::Memory } else { ErrorKind::Device }
    }

    /// Not a `From`, which would keep users' code from inferring an error's type.
    pub fn into_error(self) -> Error {
        Error::new(self.kind(), format!("cuDNN reports error {}: {}", self.status, self.reason))
    }
}

impl Api {
    /// Takes a file that can run where this major version of CUDA is the newest that does.
    pub fn accept(loaded: &Loaded, newest: u32) -> Result<Api> {
        let api = Api::bind(loaded)?;
        // The file only passes calls on to its parts, and ends the process if the first of them is missing.
        let part = if cfg!(windows) { "cudnn_graph64_9.dll" } else { "libcudnn_graph.so.9" };
        if Loaded::new(&loaded.path.with_file_name(part)).or_else(|_| Loaded::new(part.as_ref())).is_err() {
            bail!(Device, "its part {part} does not load");
        }
        // SAFETY: they only give numbers.
        let (version, cuda) = unsafe { (api.cudnnGetVersion(), (api.cudnnGetCudartVersion() / 1000) as u32) };
        if version < 90000 {
            bail!(Device, "its version is {version}, and 9 is needed");
        }
        if cuda > newest {
            bail!(Device, "it is for CUDA {cuda}");
        }
        // cuDNN ends the process if it does not find the cuBLASLt of its own CUDA. It finds one that is loaded.
        let is_its_own = |loaded: &Loaded| {
            // SAFETY: it only gives a number.
            match (unsafe { CublasLt::bind(loaded)?.cublasLtGetVersion() } / 10000) as u32 {
                own if own == cuda => Ok(()),
                own => bail!(Device, "it is for CUDA {own}, and cuDNN for {cuda}"),
            }
        };
        loader::CUBLAS_LT.find_up_to(cuda, is_its_own)?;
        // Without NVRTC it only loses the engines that it compiles, such as the fast depthwise ones.
        _ = loader::NVRTC.find_up_to(cuda, |_| Ok(()));
        Ok(api)
    }

    pub fn checked(&self, status: c_int) -> Result<(), Failure> {
        if status == 0 {
            return Ok(());
        }
        let mut reason = [0u8; 512];
        // SAFETY: it writes within the room that it is told of.
        unsafe { self.cudnnGetLastErrorString(reason.as_mut_ptr().cast(), reason.len() - 1) };
        let reason = CStr::from_bytes_until_nul(&reason).unwrap_or_default().to_string_lossy().into_owned();
        Err(Failure { status, reason })
    }
}

/// The values of an attribute.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    Handle(Pointer),
    DataType(c_int),
    Boolean(bool),
    Integers(&'a [i64]),
    Float(f32),
    Pointers(&'a [Pointer]),
    ConvolutionMode(c_int),
    HeuristicMode(c_int),
    Descriptor(Descriptor),
}

/// The types of attributes that are read, as `cudnnBackendAttributeType_t` numbers them.
const INTEGER: c_int = 3;
const NUMERICAL_NOTE: c_int = 11;
const DESCRIPTOR: c_int = 15;

impl Values<'_> {
    /// Their type, number and address.
    fn raw(&self) -> (c_int, usize, *const c_void) {
        fn one<T>(kind: c_int, value: &T) -> (c_int, usize, *const c_void) {
            (kind, 1, std::ptr::from_ref(value).cast())
        }
        match self {
            Values::Handle(handle) => one(0, handle),
            Values::DataType(dtype) => one(1, dtype),
            Values::Boolean(value) => one(2, value),
            Values::Integers(values) => (INTEGER, values.len(), values.as_ptr().cast()),
            Values::Float(value) => one(4, value),
            Values::Pointers(values) => (6, values.len(), values.as_ptr().cast()),
            Values::ConvolutionMode(mode) => one(7, mode),
            Values::HeuristicMode(mode) => one(8, mode),
            Values::Descriptor(descriptor) => one(DESCRIPTOR, descriptor),
        }
    }
}

/// Valid while the [`Descriptors`] that made it live.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Descriptor(pub Pointer);

/// Owns descriptors that refer to each other.
///
/// The `unsafe` here rests on two promises of the two files that use it: a descriptor or handle that they pass is live,
/// and each attribute has the type that cuDNN documents.
pub struct Descriptors {
    api: &'static Api,
    owned: Vec<Descriptor>,
}

impl Descriptors {
    pub fn new(api: &'static Api) -> Descriptors {
        Descriptors { api, owned: Vec::new() }
    }

    fn create(&mut self, kind: c_int) -> Result<Descriptor, Failure> {
        let mut descriptor = Descriptor(std::ptr::null_mut());
        // SAFETY: it writes the one pointer.
        self.api.checked(unsafe { self.api.cudnnBackendCreateDescriptor(kind, &mut descriptor.0) })?;
        self.owned.push(descriptor);
        Ok(descriptor)
    }

    /// A finalized descriptor with these attributes.
    pub fn describe(&mut self, kind: c_int, attributes: &[(c_int, Values)]) -> Result<Descriptor, Failure> {
        let (descriptor, api) = (self.create(kind)?, self.api);
        for (name, values) in attributes {
            let (kind, len, start) = values.raw();
            // SAFETY: see the struct. cuDNN copies the values.
            api.checked(unsafe { api.cudnnBackendSetAttribute(descriptor.0, *name, kind, len as i64, start) })?;
        }
        // SAFETY: it is live.
        api.checked(unsafe { api.cudnnBackendFinalize(descriptor.0) }).map(|()| descriptor)
    }

    /// Fills the front of `to` with values of type `kind`, and cuts off the rest.
    fn read<T>(&self, of: Descriptor, name: c_int, kind: c_int, mut to: Vec<T>) -> Result<Vec<T>, Failure> {
        let (mut len, room, start) = (0, to.len() as i64, to.as_mut_ptr().cast());
        // SAFETY: see the struct. It writes at most `room` values.
        self.api.checked(unsafe { self.api.cudnnBackendGetAttribute(of.0, name, kind, room, &mut len, start) })?;
        to.truncate(len as usize);
        Ok(to)
    }

    pub fn integer(&self, of: Descriptor, name: c_int) -> Result<i64, Failure> {
        Ok(self.read(of, name, INTEGER, vec![0i64])?.pop().unwrap_or(0))
    }

    pub fn notes(&self, of: Descriptor, name: c_int) -> Result<Vec<c_int>, Failure> {
        self.read(of, name, NUMERICAL_NOTE, vec![0; 32])
    }

    /// At most `room` descriptors of this kind. cuDNN only fills them, so they are made first.
    pub fn list(&mut self, of: Descriptor, name: c_int, kind: c_int, room: usize) -> Result<Vec<Descriptor>, Failure> {
        let empty = (0..room).map(|_| self.create(kind)).collect::<Result<_, _>>()?;
        self.read(of, name, DESCRIPTOR, empty)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each is live, and goes before those that it refers to.
        self.owned
            .iter()
            .rev()
            .for_each(|descriptor| _ = unsafe { self.api.cudnnBackendDestroyDescriptor(descriptor.0) });
    }
}
