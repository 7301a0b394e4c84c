use gpupool::ErrorKind::{InvalidArgument, OutOfMemory};
use gpupool::{Access, BufferOptions, Pool, PoolOptions, Result};

use crate::common::{assert_fails, device, start};

#[track_caller]
fn refused<T>(outcome: Result<T, impl Into<gpupool::Error>>) {
    assert_fails(outcome, InvalidArgument, "");
}

#[test]
fn no_size_wraps() -> Result<()> {
    let (pool, a, _) = start()?;
    let (arena, scope, staging) = (pool.arena(256)?, pool.scope(&a)?, pool.stage(&a)?);
    let (mut x, y) = (pool.alloc::<u64>(4, &a)?, pool.alloc::<u64>(4, &a)?);
    let options = BufferOptions::new();
    let before = pool.stats()?;

    for count in [usize::MAX - 3, 1 << 63, (1 << 61) + 1] {
        refused(pool.alloc::<u64>(count, &a));
        refused(pool.alloc_pinned::<u64>(count, &a));
        refused(pool.alloc_partitioned::<u64>(count, [], &a, &options));
        refused(pool.alloc_partitioned::<u64>(4, [0..1, 1..count], &a, &options));
        // SAFETY: it fails.
        refused(unsafe { pool.wrap::<u64>(256, count, &a, &options, ()) });
        refused(arena.alloc::<u64>(count, Access::ReadWrite));
        refused(scope.alloc::<u64>(count));
        refused(staging.alloc::<u64>(count));
        refused(x.upload_at(count, &[1], &a));
        refused(x.download_at(count, &mut [1]));
        refused(x.fill_range(0..count, 1, &a));
        refused(x.copy_range(count, &y, 0..1, &a));
        refused(x.copy_range(0, &y, count..count + 1, &a));
        refused(
            pool.alloc::<u64>(4, &a)?
                .partition([0..1, count..count + 1]),
        );
    }
    for bytes in [usize::MAX - 3, 1 << 63] {
        assert_fails(
            pool.alloc_raw(bytes, &a),
            InvalidArgument,
            &bytes.to_string(),
        );
        refused(pool.alloc_raw_aligned(1, bytes, &a));
        refused(pool.alloc_raw_batch(&[1, bytes], &a, &mut [0; 2]));
        refused(pool.arena(bytes));
        refused(arena.resize(bytes, &a));
        refused(pool.set_limit(bytes));
        refused(Pool::open_with(&device(), &PoolOptions::new().limit(bytes)));
        refused(Pool::open_with(
            &device(),
            &PoolOptions::new().staging_limit(bytes),
        ));
    }
    assert_eq!(pool.stats()?.live_bytes, before.live_bytes);
    Ok(())
}

#[test]
fn bad_input_names_its_cause() -> Result<()> {
    let (pool, a, _) = start()?;
    assert_fails(Pool::open("ho\0st"), InvalidArgument, "device holds a NUL");
    let label = BufferOptions::new().label("a\0b");
    assert_fails(
        pool.alloc_with::<u8>(1, &a, &label),
        InvalidArgument,
        "label holds a NUL",
    );
    let mut x = pool.alloc::<u8>(4, &a)?;
    assert_fails(
        x.fill_range(x.len()..1, 0, &a),
        InvalidArgument,
        "4..1 runs backwards",
    );
    refused(pool.alloc::<()>(1, &a));
    refused(pool.alloc_raw_batch(&[1, 1], &a, &mut [0]));

    pool.set_limit(64 << 20)?;
    assert_fails(pool.alloc::<u8>(128 << 20, &a), OutOfMemory, "limit");
    Ok(())
}
