//! Times the crate, and prints one JSON object for each figure.
//!
//! The subject "gpupool, through sys" is the same work by bare C calls: the floor for this layer.

#[path = "../tests/common/mod.rs"]
mod common;

use std::hint::black_box;
use std::time::Instant;

use gpupool::{Buffer, Handle, Pool, Ptr, Result, Stream, sys};

const REPEATS: usize = 7;

fn main() -> Result<()> {
    for bench in [churn, buffer_life, guards, small_upload, large_transfers] {
        let (pool, a, b) = common::start()?;
        bench(&pool, &a, &b)?;
    }
    Ok(())
}

/// Returns the seconds that each step took, in each repeat after one to warm up.
fn time(
    stream: &Stream,
    steps: usize,
    mut step: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut seconds = Vec::new();
    for repeat in 0..=REPEATS {
        let start = Instant::now();
        (repeat * steps..).take(steps).try_for_each(&mut step)?;
        seconds.push(start.elapsed().as_secs_f64() / steps as f64);
        stream.synchronize()?;
    }
    Ok(seconds.split_off(1))
}

fn report(row: &str, subject: &str, unit: &str, figures: impl IntoIterator<Item = f64>) {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    let (min, median, max) = (figures[0], figures[REPEATS / 2], figures[REPEATS - 1]);
    println!(
        "{{\"row\":{row:?},\"interface\":\"Rust\",\"subject\":{subject:?},\"unit\":{unit:?},\
         \"median\":{median:.1},\"min\":{min:.1},\"max\":{max:.1}}}"
    );
}

fn report_ns(row: &str, subject: &str, seconds: Vec<f64>) {
    report(row, subject, "ns", seconds.iter().map(|s| s * 1e9));
}

/// Each step is one of the live blocks, and a size log-uniform from 256 B to 4 MiB.
fn churn_plan(live: usize, steps: usize) -> Vec<(usize, usize)> {
    let mut random = fastrand::Rng::with_seed(1);
    let step = |_| {
        (
            random.usize(..live),
            (8.0 + 14.0 * random.f64()).exp2() as usize,
        )
    };
    (0..steps).map(step).collect()
}

fn churn(pool: &Pool, stream: &Stream, _: &Stream) -> Result<()> {
    const LIVE: usize = 1000;
    const STEPS: usize = 50_000;
    let plan = churn_plan(LIVE, (REPEATS + 1) * STEPS);
    let mut blocks: [Ptr; LIVE] = [0; LIVE];
    let mut safe = |i: usize| {
        let (victim, bytes) = plan[i];
        // SAFETY: the block is ours, or zero, and has no work.
        unsafe { pool.free_raw(blocks[victim], stream) }?;
        blocks[victim] = pool.alloc_raw(bytes, stream)?;
        Ok(())
    };
    time(stream, STEPS, &mut safe)?; // the heap reaches its full size
    report_ns("A1 churn", "gpupool", time(stream, STEPS, safe)?);

    let (c, pool_raw, stream_raw) = (sys::library()?, pool.as_raw(), stream.as_raw());
    let bare = time(stream, STEPS, |i| {
        let (victim, bytes) = plan[i];
        let block = &mut blocks[victim];
        // SAFETY: as above.
        let status = unsafe {
            (c.gpupool_pool_free_raw)(pool_raw, *block, stream_raw)
                | (c.gpupool_pool_alloc_raw)(pool_raw, bytes as i64, stream_raw, block)
        };
        assert_eq!(status, sys::GPUPOOL_OK);
        Ok(())
    })?;
    report_ns("A1 churn", "gpupool, through sys", bare);
    Ok(())
}

fn buffer_life(pool: &Pool, stream: &Stream, _: &Stream) -> Result<()> {
    let seconds = time(stream, 10_000, |_| {
        black_box(pool.alloc::<f32>(1024, stream)?.write(stream)?.ptr());
        Ok(())
    })?;
    report_ns("buffer's life, 4 KiB", "gpupool", seconds);

    let (c, pool_raw, stream_raw) = (sys::library()?, pool.as_raw(), stream.as_raw());
    let bare = time(stream, 10_000, |_| {
        let (mut buffer, mut guard, mut ptr) = Default::default();
        // SAFETY: the pointers are null or to locals, and the library checks the handles.
        let status = unsafe {
            (c.gpupool_pool_alloc)(pool_raw, 1024, 4, stream_raw, std::ptr::null(), &mut buffer)
                | (c.gpupool_buffer_write)(buffer, stream_raw, &mut guard)
                | (c.gpupool_guard_ptr)(guard, &mut ptr)
                | (c.gpupool_guard_release)(guard)
                | (c.gpupool_buffer_close)(buffer)
        };
        assert_eq!(status, sys::GPUPOOL_OK);
        Ok(())
    })?;
    report_ns("buffer's life, 4 KiB", "gpupool, through sys", bare);
    Ok(())
}

fn guards(pool: &Pool, a: &Stream, b: &Stream) -> Result<()> {
    const STEPS: usize = 10_000;
    let mut buffers: [Buffer<f32>; 8] = [(); 8].map(|()| pool.alloc(1024, a).unwrap());
    let eight = time(a, STEPS, |_| a.guard(buffers.each_mut())?.release())?;
    report_ns("G1 guard 8 buffers, last written here", "gpupool", eight);

    let [x, ..] = &mut buffers;
    let handed = time(a, STEPS, |i| x.write([a, b][i % 2])?.release())?;
    report_ns("G2 hand a buffer over", "gpupool", handed);
    let one = time(a, STEPS, |_| x.write(a)?.release())?;
    report_ns("guard one buffer", "gpupool", one);

    let (c, x_raw, a_raw) = (sys::library()?, x.as_raw(), a.as_raw());
    let bare = time(a, STEPS, |_| {
        let (mut guard, mut ptr) = Default::default();
        // SAFETY: the pointers are to locals, and the library checks the handles.
        let status = unsafe {
            (c.gpupool_buffer_write)(x_raw, a_raw, &mut guard)
                | (c.gpupool_guard_ptr)(guard, &mut ptr)
                | (c.gpupool_guard_release)(guard)
        };
        assert_eq!(status, sys::GPUPOOL_OK);
        Ok(())
    })?;
    report_ns("guard one buffer", "gpupool, through sys", bare);
    Ok(())
}

fn small_upload(pool: &Pool, stream: &Stream, _: &Stream) -> Result<()> {
    let mut x = pool.alloc::<u8>(256, stream)?;
    let seconds = time(stream, 2000, |_| x.upload(&[1; 256], stream))?;
    report_ns("T4 upload 256 B", "gpupool", seconds);
    Ok(())
}

fn large_transfers(pool: &Pool, stream: &Stream, _: &Stream) -> Result<()> {
    const BYTES: usize = 512 << 20;
    let rates = |seconds: Vec<f64>| seconds.into_iter().map(|s| BYTES as f64 / s / 1e9);
    let (mut data, mut x) = (vec![1u8; BYTES], pool.alloc::<u8>(BYTES, stream)?);
    let up = time(stream, 1, |_| {
        x.upload(&data, stream).and_then(|()| stream.synchronize())
    })?;
    report("T3 upload 512 MiB", "gpupool", "GB/s", rates(up));
    let down = time(stream, 1, |_| x.download(&mut data))?;
    report("T3 download 512 MiB", "gpupool", "GB/s", rates(down));
    Ok(())
}
