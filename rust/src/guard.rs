use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use crate::{Error, Fence, Pod, Ptr, Refused, Result, untyped};

/// Marks a guard that only reads.
#[derive(Debug)]
pub enum Read {}

/// Marks a guard that may write.
#[derive(Debug)]
pub enum Write {}

/// Permission to read a buffer.
pub type ReadGuard<'a, T> = Guard<'a, T, Read>;

/// Permission to read and write a buffer.
pub type WriteGuard<'a, T> = Guard<'a, T, Write>;

/// Permission to use a buffer, and the only source of its address. Queue the work, then drop the
/// guard: later guards follow what its stream has been given by then.
///
/// Forgetting one is safe. The pool still counts it, so guards that conflict fail with
/// [`ErrorKind::Conflict`](crate::ErrorKind::Conflict), and the memory is never reused.
#[derive(Debug)]
#[must_use = "it ends when it is dropped"]
pub struct Guard<'a, T, Mode> {
    pub(crate) untyped: untyped::Guard<'a>,
    pub(crate) ptr: Ptr,
    len: usize,
    marker: PhantomData<(T, Mode)>,
}

impl<'a, T: Pod, Mode> Guard<'a, T, Mode> {
    #[inline]
    pub(crate) fn new(untyped: untyped::Guard<'a>, ptr: Ptr, len: usize) -> Self {
        Self {
            untyped,
            ptr,
            len,
            marker: PhantomData,
        }
    }

    pub(crate) fn locate(untyped: untyped::Guard<'a>, len: usize) -> Result<Self> {
        let ptr = untyped.ptr()?;
        Ok(Self::new(untyped, ptr, len))
    }

    /// The device address, or zero if the buffer is empty. It is good for work that is queued
    /// while the guard lives.
    pub fn ptr(&self) -> Ptr {
        self.ptr
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements on the host. It fails unless this is a blocking guard on a pinned buffer.
    ///
    /// The slice cannot outlive the guard:
    ///
    /// ```compile_fail,E0505
    /// # fn f(counts: gpupool::Buffer<u32>) -> gpupool::Result<u32> {
    /// let guard = counts.read_blocking()?;
    /// let slice = guard.as_slice()?;
    /// drop(guard);
    /// Ok(slice[0])
    /// # }
    /// ```
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: the guard has waited for the last write. While it lives the pool keeps the memory
        // in place and admits no writer, and any bytes are a `T`.
        Ok(unsafe { self.on_host()?.as_ref() })
    }

    fn on_host(&self) -> Result<NonNull<[T]>> {
        let first = ptr::with_exposed_provenance_mut::<T>(self.untyped.host_ptr()? as usize);
        if !first.is_aligned() {
            let element = std::any::type_name::<T>();
            let cause = format_args!("the address {first:p} is not aligned for {element}");
            return Err(Error::invalid(cause));
        }
        let first = NonNull::new(first).unwrap_or(NonNull::dangling());
        Ok(NonNull::slice_from_raw_parts(first, self.len))
    }

    /// Drops the guard, and reports any error.
    pub fn release(self) -> Result<()> {
        self.untyped.release()
    }

    /// Ends the guard at a fence, and records none. Many guards may share one, and a blocking
    /// guard may so end before the work that it started.
    ///
    /// # Safety
    ///
    /// As for [`untyped::Guard::release_at`].
    pub unsafe fn release_at(self, fence: &Fence) -> Result<(), Refused<Self>> {
        // SAFETY: the caller's promise.
        self.end(|guard| unsafe { guard.release_at(fence) })
    }

    /// Ends a guard whose work is over, and records nothing.
    ///
    /// # Safety
    ///
    /// As for [`untyped::Guard::release_synchronized`].
    pub unsafe fn release_synchronized(self) -> Result<(), Refused<Self>> {
        // SAFETY: the caller's promise.
        self.end(|guard| unsafe { guard.release_synchronized() })
    }

    fn end(
        self,
        end: impl FnOnce(untyped::Guard<'a>) -> Result<(), Refused<untyped::Guard<'a>>>,
    ) -> Result<(), Refused<Self>> {
        end(self.untyped).map_err(|refused| refused.map(|open| Self::new(open, self.ptr, self.len)))
    }
}

impl<T: Pod> WriteGuard<'_, T> {
    /// [`Guard::as_slice`], to write. A read guard has no such method:
    ///
    /// ```compile_fail,E0599
    /// # fn f(counts: gpupool::Buffer<u32>) -> gpupool::Result<()> {
    /// counts.read_blocking()?.as_mut_slice()?[0] = 1;
    /// # Ok(()) }
    /// ```
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: as in `as_slice`; and the guard has waited for the readers, and admits none.
        Ok(unsafe { self.on_host()?.as_mut() })
    }
}

/// The calls that do not depend on `T`.
impl<'a, T, Mode> Deref for Guard<'a, T, Mode> {
    type Target = untyped::Guard<'a>;

    fn deref(&self) -> &Self::Target {
        &self.untyped
    }
}
