use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use crate::runtime::handle::Keep;
use crate::{Fence, Result};

/// The future of a [`Fence`], on any executor. It holds up neither a thread nor the stream, and
/// outlives the fence.
///
/// ```
/// # pollster::block_on(async {
/// # let stream = gpupool::Pool::open("auto")?.new_stream()?;
/// stream.fence()?.await?;
/// # Ok::<(), gpupool::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "futures do nothing unless they are awaited"]
pub struct Passing {
    progress: Arc<Shared>,
    /// Keeps the pool open, even if the caller lets go of all else.
    _stream: Keep,
}

#[derive(Debug, Default)]
struct Shared(Mutex<Progress>);

#[derive(Debug, Default)]
struct Progress {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
}

impl Shared {
    /// A panic under the lock, in a waker's `clone`, leaves the fields whole.
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn finish(&self, outcome: Result<()>) {
        let mut progress = self.lock();
        progress.outcome = Some(outcome);
        let waker = progress.waker.take();
        drop(progress);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Future for Passing {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut progress = self.progress.lock();
        if let Some(outcome) = &progress.outcome {
            return Poll::Ready(outcome.clone());
        }
        progress.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl IntoFuture for &Fence {
    type Output = Result<()>;
    type IntoFuture = Passing;

    fn into_future(self) -> Passing {
        let progress = Arc::<Shared>::default();
        let sender = Arc::clone(&progress);
        match self.done() {
            Ok(false) => {
                if let Err(error) = self.notify(move |outcome| sender.finish(outcome)) {
                    progress.finish(Err(error));
                }
            }
            known => progress.finish(known.map(drop)),
        }
        Passing {
            progress,
            _stream: self.0.kept(),
        }
    }
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = Passing;

    fn into_future(self) -> Passing {
        (&self).into_future()
    }
}
