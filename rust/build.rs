//! Decides where the crate expects `libgpupool.so`, and builds it if only its source is at hand.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-env-changed=GPUPOOL_LIBRARY");
    let here = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("Cargo names the package"));
    let library = env::var_os("GPUPOOL_LIBRARY")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(here.join("lib/libgpupool.so")).filter(|packaged| packaged.exists()))
        .or_else(|| build_from_source(here.parent()?));
    if let Some(path) = library {
        println!("cargo::rustc-env=GPUPOOL_BUILT_WITH={}", path.display());
    }
}

/// Failing is no error, since the library may yet be there at run time.
fn build_from_source(checkout: &Path) -> Option<PathBuf> {
    if !checkout.join("capi").exists() {
        return None;
    }
    for source in ["capi", "core", "go.mod"] {
        println!(
            "cargo::rerun-if-changed={}",
            checkout.join(source).display()
        );
    }
    let library = Path::new(&env::var_os("OUT_DIR")?).join("libgpupool.so");
    let made = Command::new("make")
        .current_dir(checkout)
        .arg(format!("LIBRARY={}", library.display()))
        .arg(&library)
        .output();
    let cause = match made {
        Ok(output) if output.status.success() => return Some(library),
        Ok(output) => String::from_utf8_lossy(&output.stderr).replace('\n', " "),
        Err(error) => error.to_string(),
    };
    println!("cargo::warning=libgpupool.so was not built; that takes make, Go and cc: {cause}");
    // A missing file makes Cargo try again in the next build.
    println!("cargo::rerun-if-changed={}", library.display());
    None
}
