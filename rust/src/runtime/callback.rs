//! Closures as C callbacks. The user data is a `Box<Option<F>>`, which only the library frees.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::{mem, ptr};

use crate::sys;

/// The three arguments that a callback is in C.
pub(crate) struct Lent<Run> {
    pub run: Run,
    pub data: *mut c_void,
    pub destroy: sys::gpupool_destroy,
}

pub(crate) fn lend<F, Run>(closure: Option<F>, run: Option<Run>) -> Lent<Option<Run>> {
    match closure {
        Some(_) => Lent {
            run,
            data: Box::into_raw(Box::new(closure)).cast(),
            destroy: Some(destroy::<F>),
        },
        None => Lent {
            run: None,
            data: ptr::null_mut(),
            destroy: None,
        },
    }
}

unsafe extern "C" fn destroy<F>(data: *mut c_void) {
    // SAFETY: the library does this once, after the last run.
    contain(|| drop(unsafe { Box::from_raw(data.cast::<Option<F>>()) }));
}

/// # Safety
///
/// `data` must be from [`lend`] for this `F`, and in no other use.
pub(crate) unsafe fn once<F>(data: *mut c_void, call: impl FnOnce(F)) {
    // SAFETY: the caller's promise.
    if let Some(closure) = unsafe { &mut *data.cast::<Option<F>>() }.take() {
        contain(|| call(closure));
    }
}

/// # Safety
///
/// `data` must be from [`lend`] for this `F`, and not yet destroyed.
pub(crate) unsafe fn repeating<F: Sync>(data: *mut c_void, call: impl FnOnce(&F)) {
    // SAFETY: the caller's promise.
    if let Some(closure) = unsafe { &*data.cast::<Option<F>>() } {
        contain(|| call(closure));
    }
}

/// Ends a panic here, as the end of a thread would. The panic hook has already reported it.
fn contain(work: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
        // Dropping the payload may panic in turn.
        mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
