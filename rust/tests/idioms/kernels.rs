use gpupool::ErrorKind::InvalidArgument;
use gpupool::Result;

use crate::common::{KERNELS, Stall, assert_fails, start};

#[test]
#[ignore = "needs CUDA"]
fn a_launch_follows_an_upload_on_another_stream() -> Result<()> {
    let (pool, copy, compute) = start()?;
    let scale = pool.load_module(KERNELS.as_bytes())?.kernel("scale")?;
    let n = 1000;
    let scope = pool.scope(&compute)?;
    let (mut x, mut y) = (
        pool.alloc_from(&vec![0u32; n], &copy)?,
        scope.alloc::<u32>(n)?,
    );
    let values: Vec<u32> = (0..).take(n).collect();
    // SAFETY: here and below, the kernel reads n elements of its first argument and writes n of its
    // second. The first launch loads the code, which might wait for a stalled stream.
    unsafe { scale.launch(&compute, n.div_ceil(256), 256, (&x, &mut y, 1.0, n)) }?;
    compute.synchronize()?;

    let stall = Stall::new(&copy)?;
    x.upload(&values, &copy)?;
    // SAFETY: as above.
    unsafe { scale.launch_with(&compute, (4, 1), (256, 1, 1), 64, (&x, &mut y, 3f32, n)) }?;
    assert!(!compute.fence()?.done()?);
    assert!(stall.resume());
    assert!(y.to_vec()?.into_iter().eq(values.iter().map(|v| 3 * v)));

    // SAFETY: it fails.
    let too_few = unsafe { scale.launch(&compute, 1, 1, ()) };
    assert_fails(too_few, InvalidArgument, "takes 4 arguments, not 0");
    Ok(())
}
