use gpupool::ErrorKind::{Conflict, InvalidArgument, Timeout};
use gpupool::{Access, Buffer, BufferOptions, Handle, Memory, Result, StageOptions, untyped};
use std::time::Duration;

use crate::common::{Stall, assert_fails, start};

#[test]
fn transfers_count_in_elements() -> Result<()> {
    let (pool, a, b) = start()?;
    let mut x = pool.alloc_from(&[[0u16; 3]; 6], &a)?;
    x.fill([1, 2, 3], &b)?;
    x.fill_range(1..3, [4; 3], &a)?;
    x.upload_at(5, &[[5; 3]], &b)?;
    x.copy_within(5..6, 2, &a)?;
    let mut y = pool.alloc(x.len(), None)?;
    y.copy_from(&x, &b)?;
    y.copy_range(3, &x, 1..2, &a)?;
    assert_eq!(
        y.to_vec()?,
        [[1, 2, 3], [4; 3], [5; 3], [4; 3], [1, 2, 3], [5; 3]]
    );

    let mut last = [[0; 3]];
    y.download_at(5, &mut last)?;
    assert_eq!(last, [[5; 3]]);
    assert_eq!(format!("{y:?}"), "Buffer<[[u16; 3]; 6]>");
    assert_eq!(y.info()?.pool, pool.key());
    Ok(())
}

#[test]
fn a_guard_orders_a_writer_and_not_a_reader() -> Result<()> {
    let (pool, a, b) = start()?;
    let mut x = pool.alloc_from(&[1u32], &b)?;
    x.synchronize()?;
    let reading = x.read(&a)?;
    let stall = Stall::new(&a)?;
    drop(reading);

    x.read(&b)?.release()?;
    b.synchronize()?;
    x.write(&b)?.release()?;
    let written = b.fence()?;
    assert_fails(written.wait(Duration::from_millis(20)), Timeout, "");
    assert!(stall.resume());
    written.wait(None)
}

#[test]
fn a_blocking_guard_lends_pinned_memory() -> Result<()> {
    let (pool, a, _) = start()?;
    let mut pinned = pool.alloc_pinned::<u64>(3, &a)?;
    pinned
        .write_blocking()?
        .as_mut_slice()?
        .copy_from_slice(&[1, 2, 3]);
    pinned.fill_range(0..1, 7, &a)?;
    assert_eq!(pinned.read_blocking()?.as_slice()?, [7, 2, 3]);

    assert_fails(pinned.read(&a)?.as_slice(), InvalidArgument, "blocking");
    let device = pool.alloc::<u64>(3, &a)?;
    assert_fails(
        device.read_blocking()?.as_slice(),
        InvalidArgument,
        "pinned",
    );
    assert_eq!(
        pool.alloc_pinned::<u64>(0, &a)?
            .read_blocking()?
            .as_slice()?,
        []
    );
    Ok(())
}

#[test]
fn a_slice_is_never_misaligned() -> Result<()> {
    let (pool, a, _) = start()?;
    let mut bytes = pool.alloc_pinned::<u8>(16, &a)?;
    let owner = bytes.write_blocking()?;
    let options = BufferOptions::new().memory(Memory::Pinned);
    // SAFETY: `owner` outlives the buffer, and is not used meanwhile.
    let odd = unsafe { pool.wrap::<u32>(owner.ptr() + 1, 2, None, &options, ()) }?;
    assert_fails(
        odd.read_blocking()?.as_slice(),
        InvalidArgument,
        "not aligned for u32",
    );
    Ok(())
}

#[test]
fn one_guard_takes_tuples_and_arrays() -> Result<()> {
    let (pool, a, _) = start()?;
    let (x, mut y) = (pool.alloc::<u8>(1, &a)?, pool.alloc::<f64>(1, &a)?);
    let ptrs = [x.read(&a)?.ptr(), y.read(&a)?.ptr()];
    let y_key = y.key();

    let guard = a.guard((&x, &mut y))?;
    assert_eq!(guard.ptrs(), ptrs);
    assert_eq!(a.guard([&x, &x])?.ptrs(), [ptrs[0]; 2]);
    let read_y = untyped::Use {
        buffer: y_key,
        write: false,
    };
    assert_fails(
        a.guard_untyped(&[read_y], &mut [Default::default()]),
        Conflict,
        "write guard",
    );
    guard.release()
}

#[test]
fn guards_share_a_fence() -> Result<()> {
    let (pool, a, b) = start()?;
    let mut x = pool.alloc::<u32>(1, &a)?;
    let guard = x.write_blocking()?;
    let stall = Stall::new(&a)?;
    // SAFETY: the guard has waited, and has no work.
    unsafe { guard.release_at(&a.fence()?) }?;
    x.read(&b)?.release()?;
    assert_fails(b.fence()?.wait(Duration::from_millis(20)), Timeout, "");
    assert!(stall.resume());
    // SAFETY: as above.
    Ok(unsafe { x.write_blocking()?.release_synchronized() }?)
}

#[test]
fn parts_are_borrowed_apart() -> Result<()> {
    let (pool, a, b) = start()?;
    let options = BufferOptions::new().memory(Memory::Pinned);
    let mut rows = pool.alloc_partitioned::<u32>(4, [0..2, 2..4], &a, &options)?;
    rows.write_blocking()?.as_mut_slice()?.fill(1);
    let [first, second] = &mut *rows else {
        panic!("{rows:?}")
    };
    first.fill_range(0..1, 2, &a)?;
    second.copy_from(first, &b)?;
    assert_eq!(rows.read_blocking()?.as_slice()?, [2, 1, 2, 1]);
    assert_eq!(rows.read(&a)?.len(), 4);
    let start = rows[0].read(&a)?.ptr();
    assert_eq!(rows.write(&a)?.ptr(), start);
    rows.close()?;
    assert_eq!(pool.stats()?.pinned_live_bytes, 0);
    Ok(())
}

#[test]
fn a_refused_partition_gives_the_buffer_back() -> Result<()> {
    let (pool, a, _) = start()?;
    let whole = pool.alloc_from(&[1u32, 2, 3], &a)?;
    let refused = whole.partition([0..2, 1..3]).unwrap_err();
    assert_eq!(refused.error.kind(), InvalidArgument);
    let parts = refused.value.partition([0..1, 1..3])?;
    assert_eq!(parts[1].to_vec()?, [2, 3]);
    assert!(parts[0].shares_allocation(&parts[1])?);
    Ok(())
}

#[test]
fn an_arena_keeps_buffers_by_id() -> Result<()> {
    let (pool, a, _) = start()?;
    let arena = pool.arena(1024)?;
    let mut x = arena.alloc::<u32>(2, Access::ReadWrite)?;
    x.fill(9, &a)?;
    let id = x.into_id()?;
    assert_fails(
        arena.get::<u64>(id),
        InvalidArgument,
        "have 4 bytes, and u64 has 8",
    );
    assert_eq!(arena.get::<u32>(id)?.to_vec()?, [9, 9]);
    assert_eq!(arena.info()?.buffers, 1);
    arena.free(id)?;
    assert_eq!(arena.info()?.buffers, 0);
    assert_fails(
        pool.alloc::<u8>(1, &a)?.into_id(),
        InvalidArgument,
        "no arena",
    );
    Ok(())
}

#[test]
fn staged_slices_reach_the_device() -> Result<()> {
    let (pool, a, _) = start()?;
    for mapped in [false, true] {
        let mut staging = pool.stage_with(&a, &StageOptions::new().mapped(mapped))?;
        let (mut small, mut wide) = (staging.alloc::<u8>(1)?, staging.alloc::<u64>(2)?);
        small[0] = 1;
        wide.copy_from_slice(&[2, 3]);
        assert!(staging.alloc::<u64>(0)?.is_empty());
        let ptrs = [wide.ptr(), staging.put(&[2u64, 3])?];
        staging.flush()?;
        for ptr in ptrs {
            // SAFETY: the transaction outlives the buffer, and the stream has the flush.
            let staged: Buffer<u64> = unsafe { pool.wrap(ptr, 2, &a, &BufferOptions::new(), ()) }?;
            assert_eq!(staged.to_vec()?, [2, 3]);
        }
    }
    Ok(())
}

#[test]
fn typed_forms_give_way_to_plainer_ones() -> Result<()> {
    let (pool, a, b) = start()?;
    let scope = pool.scope(&a)?;
    let mut x = scope.alloc::<u32>(4)?.into_buffer();
    x.fill(3, &a)?;
    let guard = b.guard((&x,))?.into_untyped();
    assert_eq!(guard.bytes()?, 16);
    guard.release()?;
    assert_eq!(x.to_vec()?, [3; 4]);

    let whole = pool.alloc_partitioned::<u32>(4, [0..1, 1..4], &a, &BufferOptions::new())?;
    assert_eq!(whole.as_untyped().count()?, 2);
    Ok(())
}
