use gpupool::ErrorKind::InvalidArgument;
use gpupool::{BufferOptions, Result};

use crate::common::{assert_fails, start};

#[test]
fn a_report_has_the_labels() -> Result<()> {
    let (pool, a, _) = start()?;
    let _weights = pool.alloc_with::<f32>(256, &a, &BufferOptions::new().label("größe"))?;
    let scope = pool.scope(&a)?.with_label("sorting")?;
    let _keys = scope.alloc::<u8>(512)?;
    let report = pool.report()?;
    assert!(
        report.contains("größe") && report.contains("sorting"),
        "{report}"
    );
    assert_eq!(a.stats()?.live_bytes, 1536);
    Ok(())
}

#[test]
fn what_is_available_fits_the_limit() -> Result<()> {
    let (pool, a, _) = start()?;
    pool.set_limit(gpupool::parse_size("64MiB")?)?;
    let available = pool.available()?;
    assert!((1..=64 << 20).contains(&available), "{available}");
    assert_fails(gpupool::parse_size("lots"), InvalidArgument, "lots");
    pool.alloc::<u8>(available, &a)?.close()
}
