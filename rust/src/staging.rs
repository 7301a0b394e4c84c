use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use crate::{Error, Pod, Ptr, Result, Transaction};

impl Transaction<'_> {
    /// Returns room for `len` elements, with arbitrary contents, to fill before the flush.
    ///
    /// ```
    /// # let pool = gpupool::Pool::open("auto")?;
    /// # let stream = pool.new_stream()?;
    /// let mut staging = pool.stage(&stream)?;
    /// let mut offsets = staging.alloc::<u32>(3)?;
    /// offsets.copy_from_slice(&[0, 4, 9]);
    /// let (offsets, weights) = (offsets.ptr(), staging.put(&[0.5f32; 9])?);
    /// staging.flush()?; // one copy; now queue the work that reads both
    /// # Ok::<(), gpupool::Error>(())
    /// ```
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Staged<'_, T>> {
        let size = size_of::<T>();
        let bytes = len.checked_mul(size).ok_or_else(|| {
            Error::invalid(format_args!("{len} elements of {size} bytes overflow"))
        })?;
        let pair = self.alloc_untyped(bytes, alignment::<T>())?;
        let first = NonNull::new(ptr::with_exposed_provenance_mut(pair.host as usize));
        let mut host = NonNull::slice_from_raw_parts(first.unwrap_or(NonNull::dangling()), len);
        Ok(Staged {
            // SAFETY: the bytes are aligned, are handed out once, and make a `T` whatever they are.
            // Only flushing or ending takes them back, and the borrow of `self` rules out both.
            host: unsafe { host.as_mut() },
            device: pair.device,
        })
    }

    /// Stages a copy of `data`, and returns its device address.
    #[inline]
    pub fn put<T: Pod>(&self, data: &[T]) -> Result<Ptr> {
        self.put_untyped(bytemuck::cast_slice(data), alignment::<T>())
    }
}

/// Kernels load up to 16 bytes at once, whatever the type.
fn alignment<T>() -> usize {
    align_of::<T>().max(16)
}

/// A slice of pinned memory with a twin on the device. It cannot be touched after the flush:
///
/// ```compile_fail,E0502
/// # fn f(mut staging: gpupool::Transaction) -> gpupool::Result<()> {
/// let mut values = staging.alloc::<u32>(1)?;
/// staging.flush()?;
/// values[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor after the transaction:
///
/// ```compile_fail,E0505
/// # fn f(staging: gpupool::Transaction) -> gpupool::Result<()> {
/// let mut values = staging.alloc::<u32>(1)?;
/// staging.end()?;
/// values[0] = 1;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Staged<'transaction, T> {
    host: &'transaction mut [T],
    device: Ptr,
}

impl<T> Staged<'_, T> {
    /// Where work reads the elements, if it is queued between the flush and the end.
    pub fn ptr(&self) -> Ptr {
        self.device
    }
}

impl<T> Deref for Staged<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.host
    }
}

impl<T> DerefMut for Staged<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.host
    }
}
