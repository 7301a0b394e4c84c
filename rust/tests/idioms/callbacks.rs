use std::pin::pin;
use std::sync::mpsc::{self, RecvTimeoutError::Disconnected};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use gpupool::ErrorKind::{InvalidHandle, Unsupported};
use gpupool::{BufferOptions, Result};

use crate::common::{PATIENCE, Stall, assert_fails, start};

struct Alarm(mpsc::Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn a_fence_wakes_the_task_that_polled_last() -> Result<()> {
    let (_, a, _) = start()?;
    let stall = Stall::new(&a)?;
    let mut future = pin!(a.fence()?.into_future());
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Alarm(sender)));
    let mut poll = |waker| future.as_mut().poll(&mut Context::from_waker(waker));
    assert!(poll(Waker::noop()).is_pending());
    assert!(poll(&waker).is_pending());

    assert!(stall.resume());
    assert_eq!(woken.recv_timeout(PATIENCE), Ok(()));
    assert_eq!(poll(&waker), Poll::Ready(Ok(())));
    Ok(())
}

#[test]
fn a_future_may_be_dropped_or_fail() -> Result<()> {
    let (pool, a, _) = start()?;
    let stall = Stall::new(&a)?;
    let fence = a.fence()?;
    drop((&fence).into_future());
    assert!(stall.resume());
    pollster::block_on(&fence)?;
    pool.close()?;
    assert_fails(pollster::block_on(fence), InvalidHandle, "closed");
    Ok(())
}

#[test]
fn closures_are_dropped_whether_or_not_they_run() -> Result<()> {
    let (pool, a, _) = start()?;
    let (sender, all_dropped) = mpsc::channel::<()>();
    let [ran, notified, subscribed, wrapped, refused] = [(); 5].map(|()| sender.clone());
    drop(sender);

    a.enqueue(move || drop(ran))?;
    a.fence()?.notify(move |_| drop(notified))?;
    drop(pool.on_pressure(move |_| subscribed.send(()).unwrap())?);
    // SAFETY: there are no elements.
    drop(unsafe { pool.wrap::<u8>(0, 0, None, &BufferOptions::new(), wrapped) }?);
    a.clone().close()?;
    assert_fails(
        a.enqueue(move || refused.send(()).unwrap()),
        InvalidHandle,
        "",
    );
    assert_eq!(all_dropped.recv_timeout(PATIENCE), Err(Disconnected));
    Ok(())
}

#[test]
fn a_panic_stays_in_its_callback() -> Result<()> {
    let (pool, a, _) = start()?;
    let (sender, results) = mpsc::channel();
    a.enqueue(|| panic!("in a host function"))?;
    a.fence()?.notify(|_| panic!("in a notice"))?;
    a.fence()?
        .notify(move |outcome| sender.send(outcome).unwrap())?;
    results.recv_timeout(PATIENCE).unwrap()?;

    pool.set_limit(32 << 20)?;
    let ballast = Mutex::new(Some(pool.alloc::<u8>(24 << 20, &a)?));
    let _panics = pool.on_pressure(|_| panic!("in a pressure handler"))?;
    let _frees = pool.on_pressure(move |_| *ballast.lock().unwrap() = None)?;
    pool.alloc::<u8>(24 << 20, &a)?.close()
}

#[test]
fn a_host_function_may_only_drop() -> Result<()> {
    let (pool, a, _) = start()?;
    let x = pool.alloc::<u32>(4, &a)?;
    let (sender, results) = mpsc::channel();
    a.enqueue(move || sender.send(x.to_vec()).unwrap())?;
    a.synchronize()?;
    assert_fails(
        results.recv().unwrap(),
        Unsupported,
        "inside a host function",
    );
    assert_eq!(pool.stats()?.live_bytes, 0);
    Ok(())
}

#[test]
fn a_callback_may_hold_the_last_of_a_pool() -> Result<()> {
    let (sender, dropped) = mpsc::channel();
    for in_stream in [true, false] {
        let (pool, a, _) = start()?;
        let stall = Stall::new(&a)?;
        let sender = sender.clone();
        let last = move || {
            drop(pool);
            sender.send(()).unwrap();
        };
        match in_stream {
            true => a.enqueue(last)?,
            false => a.fence()?.notify(|_| last())?,
        }
        drop(a);
        assert!(stall.resume());
        assert_eq!(dropped.recv_timeout(PATIENCE), Ok(()));
    }
    Ok(())
}
