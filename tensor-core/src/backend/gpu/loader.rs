//! Finds NVIDIA's libraries by version, and looks up their functions.
//!
//! cudarc gives only the types. Its own functions try names without a version first, never look among pip's packages,
//! and panic on a missing symbol.

use crate::error::{Error, ErrorKind, Result, bail};
use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// The major versions of CUDA that serve, the newest first.
const CUDA_VERSIONS: [u32; 2] = [13, 12];

/// The place in [`CUDA_VERSIONS`] of the newest that is no newer than `cuda`.
fn build_for(cuda: u32) -> usize {
    usize::from(cuda < CUDA_VERSIONS[0])
}

/// One of NVIDIA's libraries. The arrays have an entry for each of [`CUDA_VERSIONS`].
pub struct Library {
    pub title: &'static str,
    /// Its file is `lib{stem}.so.{version}`, or `{stem}64_{version}.dll`.
    stem: &'static str,
    versions: [u32; 2],
    packages: [&'static str; 2],
    /// Where those packages put it, within `nvidia`.
    folders: [&'static str; 2],
}

macro_rules! libraries {
    ($($name:ident: $title:literal, $stem:literal, $versions:expr, $packages:expr, $folders:expr;)*) => {$(
        #[allow(dead_code, reason = "some serve optional features")]
        pub const $name: Library =
            Library { title: $title, stem: $stem, versions: $versions, packages: $packages, folders: $folders };
    )*};
}

libraries! {
    NVRTC: "NVRTC", "nvrtc", [13, 12], ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"], ["cu13", "cuda_nvrtc"];
    CUBLAS_LT: "cuBLASLt", "cublasLt", [13, 12], ["nvidia-cublas", "nvidia-cublas-cu12"], ["cu13", "cublas"];
    CUDNN: "cuDNN", "cudnn", [9, 9], ["nvidia-cudnn-cu13", "nvidia-cudnn-cu12"], ["cudnn", "cudnn"];
    CUFFT: "cuFFT", "cufft", [12, 11], ["nvidia-cufft", "nvidia-cufft-cu12"], ["cu13", "cufft"];
    CUSOLVER: "cuSOLVER", "cusolver", [12, 11], ["nvidia-cusolver", "nvidia-cusolver-cu12"], ["cu13", "cusolver"];
    NCCL: "NCCL", "nccl", [2, 2], ["nvidia-nccl-cu13", "nvidia-nccl-cu12"], ["cu13", "nccl"];
}

/// A file that is loaded. It stays so until the process ends, since these libraries start threads of their own.
pub struct Loaded {
    library: &'static libloading::Library,
    /// Only a name, if the system's own search found it.
    pub path: PathBuf,
}

impl Loaded {
    pub fn new(path: &Path) -> Result<Loaded> {
        // With this flag, Windows looks for what the file needs in the file's own folder.
        #[cfg(windows)]
        let library = {
            use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
            let flags = if path.is_absolute() { LOAD_WITH_ALTERED_SEARCH_PATH } else { 0 };
            // SAFETY: NVIDIA's libraries ask nothing of whoever loads them.
            unsafe { Library::load_with_flags(path, flags) }.map(libloading::Library::from)
        };
        // SAFETY: as above.
        #[cfg(not(windows))]
        let library = unsafe { libloading::Library::new(path) };
        match library {
            Ok(library) => Ok(Loaded { library: Box::leak(Box::new(library)), path: path.into() }),
            Err(error) => bail!(Device, "{}", std::error::Error::source(&error).unwrap_or(&error)),
        }
    }

    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's, and the library is never unloaded.
        match unsafe { self.library.get::<F>(name) } {
            Ok(function) => Ok(*function),
            Err(_) => bail!(Device, "it has no function {name}"),
        }
    }
}

/// Declares a struct of pointers to a library's functions, each with a method of its name. `bind` looks them all up.
macro_rules! functions {
    ($(#[$doc:meta])* $visible:vis struct $table:ident {
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    }) => {
        $(#[$doc])*
        #[allow(non_snake_case, reason = "the names are the library's")]
        $visible struct $table {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        #[allow(dead_code, non_snake_case, clippy::too_many_arguments, reason = "the signatures are the library's")]
        impl $table {
            pub fn bind(loaded: &$crate::backend::gpu::loader::Loaded) -> $crate::error::Result<$table> {
                // SAFETY: the declarations follow the library's header.
                Ok($table { $($name: unsafe { loaded.function(stringify!($name)) }?,)* })
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps the function's contract.
                unsafe { (self.$name)($($argument),*) }
            })*
        }
    };
}
pub(crate) use functions;

impl Library {
    /// What `accept` makes of the first file that it takes, among the builds for this major version of CUDA and older
    /// ones. The error says why each file was passed over, and what to install. Searching takes milliseconds, so keep the
    /// outcome.
    pub fn find_up_to<T>(&self, cuda: u32, accept: impl FnMut(&Loaded) -> Result<T>) -> Result<T> {
        const INSTALL: &str = "run `pip install -U";
        let newest = build_for(cuda);
        let names: Vec<String> = (newest..CUDA_VERSIONS.len()).map(|build| self.file(build, cfg!(windows))).collect();
        let plain = if cfg!(windows) { format!("{}.dll", self.stem) } else { format!("lib{}.so", self.stem) };
        // What the user has put on the library path comes first. Python is only asked if none of that serves.
        let chosen = within(library_path(), [&names[..], std::slice::from_ref(&plain)].concat());
        let installed = names.iter().zip(newest..).flat_map(|(name, build)| {
            let folders = self.pip_folders(build).chain(toolkit_folders());
            within(folders, vec![name.clone()]).chain([PathBuf::from(name)])
        });
        let files = chosen.chain(installed).chain([PathBuf::from(&plain)]).inspect(|path| self.load_parts(path));
        first_accepted(files, accept).map_err(|refusals| {
            let (title, package) = (self.title, self.package(cuda));
            let problem = if refusals.is_empty() { "was not found" } else { "was found, but can't be used" };
            let mut names = names.clone();
            names.dedup();
            let mut text = format!("{title} ({}) {problem}{refusals}", names.join(" or "));
            // A file that lacks another library has said what to install.
            if !refusals.contains(INSTALL) {
                text += &format!("; {INSTALL} {package}`");
            }
            Error::new(ErrorKind::Device, text)
        })
    }

    /// The version that a file's `getter` tells, as in `cufftGetProperty`. It refuses a build for a newer CUDA.
    #[allow(dead_code, reason = "it serves optional features")]
    pub fn version(&self, loaded: &Loaded, getter: &str, cuda: u32) -> Result<[u32; 2]> {
        let mut version = [0; 2];
        // SAFETY: each such function takes a `libraryPropertyType`, of which 0 and 1 are the version, and writes one number.
        unsafe {
            let get: unsafe extern "C" fn(u32, *mut u32) -> u32 = loaded.function(getter)?;
            version.iter_mut().zip(0..).for_each(|(number, property)| _ = get(property, number));
        }
        if !(self.versions[1]..=self.versions[build_for(cuda)]).contains(&version[0]) {
            bail!(Device, "its version is {}.{}, which is for another CUDA", version[0], version[1]);
        }
        Ok(version)
    }

    /// What `pip install` takes for this major version of CUDA.
    pub fn package(&self, cuda: u32) -> &'static str {
        self.packages[build_for(cuda)]
    }

    fn file(&self, build: usize, on_windows: bool) -> String {
        match (self.stem, self.versions[build]) {
            (stem, version) if !on_windows => format!("lib{stem}.so.{version}"),
            ("nvrtc", version) => format!("nvrtc64_{version}0_0.dll"),
            (stem, version) => format!("{stem}64_{version}.dll"),
        }
    }

    fn pip_folders(&self, build: usize) -> impl Iterator<Item = PathBuf> {
        // NCCL and cuDNN keep the folders of CUDA 12 in some releases for 13.
        let is_shared = self.versions[0] == self.versions[1];
        let folders = self.folders.into_iter().skip(build).take(1 + usize::from(is_shared));
        folders.flat_map(|folder| PIP_ROOTS.iter().flat_map(move |root| binary_folders(root.join(folder))))
    }

    /// Loads the files that the library will ask for by name, which the system would not look for beside it.
    fn load_parts(&self, path: &Path) {
        let prefix = match (self.stem, cfg!(windows)) {
            ("nvrtc", false) => "libnvrtc-builtins.so.",
            ("nvrtc", true) => "nvrtc-builtins64_",
            ("cudnn", true) => "cudnn_",
            _ => return,
        };
        let files = path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        for file in files.filter(|file| file.file_name().to_string_lossy().starts_with(prefix)) {
            _ = Loaded::new(&file.path());
        }
    }
}

/// The driver's own library, which comes with no package. `accept` is as for [`Library::find_up_to`].
pub fn find_driver<T>(accept: impl FnMut(&Loaded) -> Result<T>) -> Result<T> {
    let names: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
    let chosen = within(library_path(), names.iter().map(|&name| name.into()).collect());
    first_accepted(chosen.chain(names.iter().map(PathBuf::from)), accept).map_err(|refusals| {
        let problem = if refusals.is_empty() { "was not found" } else { "can't be used" };
        let text = format!("the CUDA driver ({}) {problem}{refusals}; install NVIDIA's driver, 525 or newer", names[0]);
        Error::new(ErrorKind::Device, text)
    })
}

/// The error lists the files that exist and were refused, each after a semicolon.
fn first_accepted<T>(
    files: impl Iterator<Item = PathBuf>,
    mut accept: impl FnMut(&Loaded) -> Result<T>,
) -> Result<T, String> {
    let (mut refusals, mut tried) = (String::new(), Vec::new());
    for path in files {
        if tried.contains(&path) {
            continue;
        }
        match Loaded::new(&path).map(|loaded| accept(&loaded)) {
            Ok(Ok(found)) => return Ok(found),
            // A bare name that does not load is one that the system does not have.
            Err(_) if !path.is_absolute() => {}
            // The system's search has found a file that was refused already.
            Ok(Err(error)) if !path.is_absolute() && refusals.contains(&format!("{}: {error}", path.display())) => {}
            Ok(Err(error)) | Err(error) => refusals += &format!("; {}: {error}", path.display()),
        }
        tried.push(path);
    }
    Err(refusals)
}

/// The files of these names that exist, folder by folder.
fn within(folders: impl Iterator<Item = PathBuf>, names: Vec<String>) -> impl Iterator<Item = PathBuf> {
    let paths = folders.flat_map(move |folder| names.iter().map(|name| folder.join(name)).collect::<Vec<_>>());
    paths.filter(|path| path.is_file()).filter_map(|path| std::path::absolute(path).ok())
}

fn library_path() -> impl Iterator<Item = PathBuf> {
    let list = var_os(if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" }).unwrap_or_default();
    split_paths(&list).filter(|folder| !folder.as_os_str().is_empty()).collect::<Vec<_>>().into_iter()
}

fn binary_folders(root: PathBuf) -> impl Iterator<Item = PathBuf> {
    let names: &[&str] = if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib", "lib64"] };
    names.iter().map(move |name| root.join(name).components().collect())
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(var_os);
    let roots = named.filter(|root| !root.is_empty()).chain(cfg!(unix).then(|| "/usr/local/cuda".into()));
    roots.flat_map(|root| binary_folders(root.into()))
}

/// The folders `nvidia` of the Python on the path, or of the one that `TENSOR_CORE_PYTHON` names.
static PIP_ROOTS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let pythons = var_os("TENSOR_CORE_PYTHON").map_or(vec!["python3".into(), "python".into()], |python| vec![python]);
    // It imports nothing, so that no file of the working folder is run.
    let script = r"import sys; print(*sys.path, sep='\n')";
    let listing = pythons.into_iter().find_map(|python| {
        let output = Command::new(python).args(["-X", "utf8", "-c", script]).stdin(Stdio::null()).output().ok()?;
        output.status.success().then_some(output.stdout)
    });
    let listing = String::from_utf8_lossy(&listing.unwrap_or_default()).into_owned();
    let roots = listing.lines().map(|folder| Path::new(folder).join("nvidia"));
    roots.filter(|root| root.is_absolute() && root.is_dir()).collect()
});

#[cfg(test)]
mod tests {
    use super::*;

    /// As pip's packages name them.
    #[test]
    fn windows_has_names_of_its_own() {
        let names = [NVRTC, CUBLAS_LT, CUDNN].map(|library| [0, 1].map(|build| library.file(build, true)));
        assert_eq!(names[0], ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]);
        assert_eq!(names[1..], [["cublasLt64_13.dll", "cublasLt64_12.dll"], ["cudnn64_9.dll"; 2]]);
    }
}
