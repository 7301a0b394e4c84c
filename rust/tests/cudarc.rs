//! Our guards in cudarc's calls.

mod common;

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use gpupool::{Pool, Stream};

use common::{KERNELS, Stall};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// A pool with a stream of its own, and one of cudarc's in both forms.
fn start() -> Outcome<(Pool, Stream, Stream, Arc<CudaStream>)> {
    let (pool, own, _) = common::start()?;
    let theirs = CudaContext::new(pool.info()?.ordinal)?.new_stream()?;
    let wrapped = pool.wrap_cudarc(&theirs)?;
    Ok((pool, own, wrapped, theirs))
}

#[test]
#[ignore = "needs CUDA"]
fn guards_are_kernel_arguments() -> Outcome {
    let (pool, own, wrapped, theirs) = start()?;
    let module = theirs.context().load_module(Ptx::from_src(KERNELS))?;
    let scale = module.load_function("scale")?;
    let mut x = pool.alloc_from(&[0u32; 4], &own)?;
    let mut y = pool.alloc::<u32>(4, &wrapped)?;
    let mut triple = |x: &gpupool::Buffer<u32>| -> Outcome {
        let (x, mut y) = (x.read(&wrapped)?, y.write(&wrapped)?);
        let mut launch = theirs.launch_builder(&scale);
        launch.arg(&x).arg(&mut y).arg(&3f32).arg(&4u32);
        // SAFETY: the kernel reads four elements and writes four.
        unsafe { launch.launch(LaunchConfig::for_num_elems(4)) }?;
        Ok(())
    };
    triple(&x)?; // loading the code might wait for a stalled stream
    theirs.synchronize()?;

    let stall = Stall::new(&own)?;
    x.upload(&[1, 2, 3, 4], &own)?;
    triple(&x)?;
    assert!(!wrapped.fence()?.done()?);
    assert!(stall.resume());
    assert_eq!(y.to_vec()?, [3, 6, 9, 12]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA and cuBLAS"]
fn guards_are_cublas_arguments() -> Outcome {
    let (pool, own, wrapped, theirs) = start()?;
    let blas = CudaBlas::new(theirs)?;
    let a = pool.alloc_from(&[1f32, 2.0, 3.0, 4.0], &own)?;
    let b = pool.alloc_from(&[5f32, 6.0, 7.0, 8.0], &own)?;
    let mut c = pool.alloc::<f32>(4, &wrapped)?;
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: 2,
        n: 2,
        k: 2,
        alpha: 1.0,
        lda: 2,
        ldb: 2,
        beta: 0.0,
        ldc: 2,
    };
    // SAFETY: each matrix is two by two.
    unsafe {
        blas.gemm(
            config,
            &a.read(&wrapped)?,
            &b.read(&wrapped)?,
            &mut c.write(&wrapped)?,
        )
    }?;
    assert_eq!(c.to_vec()?, [23.0, 34.0, 31.0, 46.0]); // by columns
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn copies_take_only_guards_of_their_stream() -> Outcome {
    let (pool, own, wrapped, theirs) = start()?;
    let x = pool.alloc_from(&[1u32, 2], &own)?;
    let copied = theirs.clone_dtoh(&x.read(&wrapped)?)?;
    theirs.synchronize()?;
    assert_eq!(copied, [1, 2]);

    let other = theirs.context().new_stream()?;
    for guard in [x.read(&own)?, x.read(&wrapped)?] {
        assert!(catch_unwind(AssertUnwindSafe(|| other.clone_dtoh(&guard))).is_err());
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn their_stream_lives_while_the_pool_may_touch_it() -> Outcome {
    let (pool, _, wrapped, theirs) = start()?;
    let fence = wrapped.fence()?;
    drop(wrapped);
    assert_eq!(Arc::strong_count(&theirs), 2);
    drop(fence);
    assert_eq!(Arc::strong_count(&theirs), 1);

    let (wrapped, x) = (pool.wrap_cudarc(&theirs)?, pool.alloc::<u8>(1, None)?);
    std::mem::forget(x.read(&wrapped)?);
    drop(wrapped);
    assert_eq!(Arc::strong_count(&theirs), 2);
    Ok(())
}
