//! The C interface as it is. `gpupool.h` states each call's ownership rules.
//!
//! The library is loaded on first use and not at start-up, so a process may fork until then.

#[rustfmt::skip]
#[allow(non_camel_case_types)]
mod generated;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use generated::*;

use crate::{Error, ErrorKind, Result};

const FILE: &str = "libgpupool.so";
const REMEDY: &str = "Run `make lib` in gpupool's source tree. Then copy build/libgpupool.so \
                      beside this program, or set GPUPOOL_LIBRARY to its path.";

/// Returns the library's functions, loading it on the first call.
///
/// The library is the file that `GPUPOOL_LIBRARY` names. Without that, it is the first that exists
/// of `libgpupool.so` beside the program and the one that the crate was built with; failing those,
/// the system's.
#[inline]
pub fn library() -> Result<&'static Library> {
    static LOADED: OnceLock<Result<Library>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}

fn load() -> Result<Library> {
    let path = locate();
    open(&path).map_err(|cause| {
        let message = format!("cannot use {}: {cause}. {REMEDY}", path.display());
        Error::new(ErrorKind::Library, message)
    })
}

fn locate() -> PathBuf {
    if let Some(path) = env::var_os("GPUPOOL_LIBRARY").filter(|path| !path.is_empty()) {
        return path.into();
    }
    let beside = env::current_exe().ok().map(|exe| exe.with_file_name(FILE));
    let built_with = option_env!("GPUPOOL_BUILT_WITH").map(PathBuf::from);
    let mut known = beside.into_iter().chain(built_with);
    known.find(|path| path.exists()).unwrap_or(FILE.into())
}

fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the library's initializers ask nothing of the process.
    let file = unsafe { libloading::Library::new(path) }.map_err(explain)?;
    // A Go library cannot be unloaded.
    let file = &*Box::leak(Box::new(file));
    // SAFETY: this one function has the same signature in every version.
    let version = unsafe { symbol::<extern "C" fn() -> u32>(file, "gpupool_abi_version") }?();
    if version != GPUPOOL_ABI_VERSION {
        return Err(format!(
            "it has ABI version {version}, and this crate needs version {GPUPOOL_ABI_VERSION}"
        ));
    }
    // SAFETY: the version vouches for the other signatures.
    unsafe { Library::resolve(file) }
}

/// # Safety
///
/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(file: &'static libloading::Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller's promise. The file is never closed, so the pointer stays good.
    let found = unsafe { file.get::<F>(name) };
    found.map(|function| *function).map_err(explain)
}

fn explain(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

macro_rules! resolve {
    ($($name:ident)*) => {
        impl Library {
            pub(super) unsafe fn resolve(file: &'static libloading::Library) -> Result<Self, String> {
                // SAFETY: the caller has checked that the fields' types are the library's.
                Ok(unsafe { Self { $($name: super::symbol(file, stringify!($name))?,)* } })
            }
        }
    };
}
use resolve;
