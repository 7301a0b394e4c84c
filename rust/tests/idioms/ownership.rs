use std::panic::{RefUnwindSafe, UnwindSafe};
use std::{mem, thread};

use gpupool::ErrorKind::{Conflict, InvalidHandle};
use gpupool::*;

use crate::common::{assert_fails, device, start};

#[test]
fn every_type_crosses_threads() {
    fn crosses<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    crosses::<(
        Pool,
        Stream,
        Fence,
        Passing,
        Arena,
        Module,
        Kernel,
        Subscription,
        Error,
    )>();
    crosses::<(
        Buffer<f32>,
        Partitioned<f32>,
        Temporary<f32>,
        Scope,
        Transaction,
    )>();
    crosses::<(
        ReadGuard<f32>,
        WriteGuard<f32>,
        MultiGuard<2>,
        Export,
        &Staged<f32>,
    )>();
}

#[test]
fn what_comes_from_a_pool_keeps_it_open() -> Result<()> {
    let (pool, a, _) = start()?;
    let pool_raw = pool.as_raw();
    let whole = pool.arena(1024)?.alloc::<u32>(2, Access::ReadWrite)?;
    let mut parts = whole.partition([0..1, 1..2])?;
    drop(pool);
    parts[1].fill(5, &a)?;
    drop(a);
    assert_eq!(parts[1].to_vec()?, [5]);

    drop(parts);
    // SAFETY: a pool lends no memory.
    assert_fails(
        unsafe { Pool::from_raw(pool_raw) }.stats(),
        InvalidHandle,
        "closed",
    );
    Ok(())
}

#[test]
fn closing_a_pool_spares_only_guards() -> Result<()> {
    let (pool, a, _) = start()?;
    let mut x = pool.alloc_pinned::<u32>(2, &a)?;
    x.fill(3, &a)?;
    let guard = x.read_blocking()?;
    let slice = guard.as_slice()?;
    pool.clone().close()?;
    assert_eq!(slice, [3, 3]);
    assert_fails(x.to_vec(), InvalidHandle, "closed");
    assert_fails(pool.stats(), InvalidHandle, "closed");
    Ok(())
}

#[test]
fn dropping_the_default_pool_leaves_it_open() -> Result<()> {
    let key = default_pool(&device())?.key();
    assert_eq!(
        default_pool(&device())?.alloc::<u8>(1, None)?.info()?.pool,
        key
    );
    Ok(())
}

#[test]
fn an_early_return_frees_everything() -> Result<()> {
    let (pool, a, _) = start()?;
    let failing = || {
        let scope = pool.scope(&a)?;
        let (x, mut y) = (scope.alloc::<u32>(100)?, scope.alloc::<u32>(100)?);
        mem::forget(scope.alloc::<u32>(100)?);
        let _guard = a.guard((&x, &mut y))?;
        assert_eq!(pool.stats()?.live_bytes, 1200);
        pool.alloc::<u32>(1, &a)?.upload(&[1, 2], &a)
    };
    assert_fails(failing(), ErrorKind::InvalidArgument, "");
    assert_eq!(pool.stats()?.live_bytes, 0);
    Ok(())
}

#[test]
fn an_owning_read_frees_on_release() -> Result<()> {
    let (pool, a, b) = start()?;
    let on_stream = pool.alloc_from(&[1u32], &a)?.into_read(&b)?;
    let blocking = pool.alloc_from(&[2u64], &a)?.into_read_blocking()?;
    assert_eq!(pool.stats()?.live_bytes, 12);
    drop((on_stream, blocking));
    assert_eq!(pool.stats()?.live_bytes, 0);
    Ok(())
}

#[test]
fn an_export_holds_its_buffer_past_the_borrow() -> Result<()> {
    let (pool, a, _) = start()?;
    let mut x = pool.alloc_pinned::<u32>(1, &a)?;
    // SAFETY: there is no consumer.
    let on_device = unsafe { x.read(&a)?.export(0) }?;
    let on_host = x.read_blocking()?.export_to_host()?;
    on_device.close()?;
    assert_fails(x.fill(1, &a), Conflict, "");
    drop(on_host);
    x.fill(1, &a)
}

#[test]
fn forgetting_a_guard_is_safe() -> Result<()> {
    let (pool, a, b) = start()?;
    let mut x = pool.alloc::<u32>(64, &a)?;
    let guard = x.write(&a)?;
    let held = guard.ptr();
    mem::forget(guard);

    assert_fails(x.read(&b), Conflict, "live write guard");
    assert_fails(x.fill(1, &a), Conflict, "live write guard");
    drop(x);
    assert_ne!(pool.alloc::<u32>(64, &a)?.read(&a)?.ptr(), held);
    pool.close()
}

#[test]
fn threads_share_a_pool_and_a_buffer() -> Result<()> {
    let (pool, a, _) = start()?;
    let shared = pool.alloc_from(&[7u32; 64], &a)?;
    let work = |id: u32| -> Result<()> {
        let stream = pool.new_stream()?;
        for _ in 0..200 {
            let mut own = pool.alloc::<u32>(64, &stream)?;
            own.copy_from(&shared, &stream)?;
            own.fill_range(0..1, id, &stream)?;
            assert_eq!(own.to_vec()?[..2], [id, 7]);
            let refusal = pool.alloc_raw_aligned(1, 1001 + 2 * id as usize, &stream);
            assert_fails(
                refusal,
                ErrorKind::InvalidArgument,
                &(1001 + 2 * id).to_string(),
            );
        }
        Ok(())
    };
    thread::scope(|threads| {
        let workers: Vec<_> = (0..8).map(|id| threads.spawn(move || work(id))).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap())
    })?;

    let guard = shared.into_read_blocking()?;
    thread::spawn(move || guard.release()).join().unwrap()?;
    assert_eq!(pool.stats()?.live_bytes, 0);
    Ok(())
}

#[test]
fn a_pool_closes_while_other_threads_drop_its_buffers() -> Result<()> {
    for _ in 0..20 {
        let (pool, a, _) = start()?;
        let buffers = (0..100).map(|_| pool.alloc::<u8>(300, &a));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let dropping = thread::spawn(|| buffers.into_iter().try_for_each(Buffer::close));
        pool.close()?;
        dropping.join().unwrap()?;
    }
    Ok(())
}
