//! Chooses NVRTC and cuBLAS among those that a machine has, and loads the functions that are called in them.
//!
//! cudarc's own loader is not used for these two. It takes an unversioned `libnvrtc.so` first, which is often a
//! system's old toolkit, even where pip has installed a newer library.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cublasStatus_t, cudaDataType,
};
use cudarc::driver::sys::CUstream;
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;

use super::driver::{self, OLDEST_CUDA};
use crate::{Error, Result};

/// The newest major version of CUDA that is looked for, unless the driver is newer still.
const NEWEST_CUDA: i32 = 13;

macro_rules! functions {
    ($table:ident -> $status:ty { $($field:ident = $symbol:ident($($argument:ty),*);)+ }) => {
        pub(super) struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $status,)+
            _library: Library,
        }

        impl $table {
            fn of(library: Library) -> Option<Self> {
                // SAFETY: these are the signatures in NVIDIA's headers, and the table keeps the library loaded.
                unsafe { Some(Self { $($field: *library.get(stringify!($symbol)).ok()?,)+ _library: library }) }
            }
        }
    };
}

functions!(Nvrtc -> nvrtcResult {
    version = nvrtcVersion(*mut c_int, *mut c_int);
    create = nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const c_void, *const c_void);
    compile = nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    log_size = nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    log = nvrtcGetProgramLog(nvrtcProgram, *mut u8);
    image_size = nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    image = nvrtcGetCUBIN(nvrtcProgram, *mut u8);
    destroy = nvrtcDestroyProgram(*mut nvrtcProgram);
});

functions!(Cublas -> cublasStatus_t {
    create = cublasCreate_v2(*mut cublasHandle_t);
    set_stream = cublasSetStream_v2(cublasHandle_t, CUstream);
    set_workspace = cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
    gemm = cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
        *const c_void, *const c_void, cudaDataType, c_int, *const c_void, cudaDataType, c_int,
        *const c_void, *mut c_void, cudaDataType, c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
});

impl Nvrtc {
    /// Loads the newest that the driver can run, or else any other, so that the error can name its version.
    pub fn get() -> Result<&'static Self> {
        static CHOSEN: OnceLock<Nvrtc> = OnceLock::new();
        choose(&CHOSEN, "NVRTC (libnvrtc)", || {
            let usable = OLDEST_CUDA..=driver_major();
            let found = || candidates("nvrtc").filter_map(Self::of);
            found().find(|nvrtc| usable.contains(&nvrtc.major_and_minor()[0])).or_else(|| found().next())
        })
    }

    pub fn major_and_minor(&self) -> [i32; 2] {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: both pointers are to live integers. A failure leaves them 0, which no check accepts.
        unsafe { (self.version)(&mut major, &mut minor) };
        [major, minor]
    }
}

impl Cublas {
    pub fn get() -> Result<&'static Self> {
        static CHOSEN: OnceLock<Cublas> = OnceLock::new();
        choose(&CHOSEN, "cuBLAS (libcublas)", || candidates("cublas").find_map(Self::of))
    }
}

/// A failure is not remembered, since the library may yet be installed.
fn choose<T>(chosen: &'static OnceLock<T>, name: &str, find: impl FnOnce() -> Option<T>) -> Result<&'static T> {
    if let Some(library) = chosen.get() {
        return Ok(library);
    }
    let found = find().ok_or_else(|| missing(name))?;
    Ok(chosen.get_or_init(|| found))
}

pub(super) fn missing(library: &str) -> Error {
    Error::Device(format!(
        "{library} was not found; install PyTorch for CUDA, or the cuda extra: pip install '.[cuda]' in dspark's folder"
    ))
}

/// With no driver, kernels can still be compiled.
fn driver_major() -> i32 {
    driver::version().map_or(NEWEST_CUDA, |[major, _]| major)
}

/// Lists the libraries of that name, best first: one that the process has already loaded under the unversioned name,
/// the versions that the driver can run from the newest down, and then the rest. A versioned name finds a library that
/// is already loaded, as pip's are, before it searches the system's.
fn candidates(name: &str) -> impl Iterator<Item = Library> {
    let unversioned = libloading::library_filename(name);
    let versioned = move |major| match name {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll").into(),
        _ if cfg!(windows) => format!("{name}64_{major}.dll").into(),
        _ => format!("lib{name}.so.{major}").into(),
    };
    let driver = driver_major();
    let (usable, too_new) = ((OLDEST_CUDA..=driver).rev().map(versioned), (driver + 1..=NEWEST_CUDA).map(versioned));
    let files = usable.chain([unversioned.clone()]).chain(too_new);
    // SAFETY: this only loads NVIDIA's libraries.
    already_loaded(&unversioned).into_iter().chain(files.filter_map(|file| unsafe { Library::new(file) }.ok()))
}

#[cfg(target_os = "linux")]
fn already_loaded(file: &std::ffi::OsStr) -> Option<Library> {
    use libloading::os::unix;
    const RTLD_NOLOAD: c_int = 4;
    // SAFETY: this loads nothing.
    unsafe { unix::Library::open(Some(file), unix::RTLD_LAZY | RTLD_NOLOAD) }.ok().map(Library::from)
}

#[cfg(not(target_os = "linux"))]
fn already_loaded(_: &std::ffi::OsStr) -> Option<Library> {
    None
}
