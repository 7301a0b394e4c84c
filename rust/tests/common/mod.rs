#![allow(dead_code, reason = "each test program uses a part")]

use std::sync::mpsc;
use std::time::Duration;

use gpupool::{ErrorKind, Pool, Stream};

/// How long a test waits for what must happen.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Has `scale(in, out, factor, count)`, over unsigned 32-bit values.
pub const KERNELS: &str = include_str!("../../../bindings/scenarios/kernels.ptx");

pub fn device() -> String {
    let named = std::env::var("GPUPOOL_TEST_DEVICE").ok();
    named
        .filter(|name| !name.is_empty())
        .unwrap_or("host".into())
}

/// A new pool, and two of its streams.
pub fn start() -> gpupool::Result<(Pool, Stream, Stream)> {
    let pool = Pool::open(&device())?;
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    Ok((pool, a, b))
}

/// Holds up a stream until it is dropped.
#[must_use]
pub struct Stall(mpsc::Sender<()>);

impl Stall {
    pub fn new(stream: &Stream) -> gpupool::Result<Self> {
        let (sender, resumed) = mpsc::channel();
        stream.enqueue(move || _ = resumed.recv_timeout(PATIENCE))?;
        Ok(Self(sender))
    }

    /// Ends the stall, and tells whether it lasted until now.
    pub fn resume(self) -> bool {
        self.0.send(()).is_ok()
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl Into<gpupool::Error>>, kind: ErrorKind, text: &str) {
    let error: gpupool::Error = outcome.err().expect("the call must fail").into();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}
