use std::ops::{Deref, DerefMut, Range};

use crate::buffer::runs;
use crate::{
    Buffer, BufferOptions, Guard, Pod, Pool, ReadGuard, Result, Stream, WriteGuard, untyped,
};

/// A buffer that was allocated in parts. It is a slice of them, and takes one guard over them all
/// if they cover the whole. So a guard on the whole excludes a writer of any part:
///
/// ```compile_fail,E0502
/// # fn f(mut rows: gpupool::Partitioned<f32>, stream: &gpupool::Stream) -> gpupool::Result<()> {
/// let whole = rows.read(stream)?;
/// rows[0].fill(0.0, stream)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Partitioned<T> {
    parts: Box<[Buffer<T>]>,
    untyped: untyped::Partitioned,
    elements: usize,
}

impl Pool {
    /// [`Pool::alloc_with`] and [`Buffer::partition`] in one.
    pub fn alloc_partitioned<'s, T: Pod>(
        &self,
        len: usize,
        ranges: impl IntoIterator<Item = Range<usize>>,
        stream: impl Into<Option<&'s Stream>>,
        options: &BufferOptions,
    ) -> Result<Partitioned<T>> {
        let ranges = runs(ranges)?;
        let whole =
            self.alloc_partitioned_untyped(len, size_of::<T>(), &ranges, stream, options)?;
        let part = |i| Ok(Buffer::new(whole.part(i)?, ranges[i].count));
        Ok(Partitioned {
            parts: (0..ranges.len()).map(part).collect::<Result<_>>()?,
            untyped: whole,
            elements: len,
        })
    }
}

impl<T: Pod> Partitioned<T> {
    /// [`Buffer::read`] of the whole.
    pub fn read<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a, T>> {
        Guard::locate(self.untyped.read(stream)?, self.elements)
    }

    /// [`Buffer::write`] of the whole.
    pub fn write<'a>(&'a mut self, stream: &'a Stream) -> Result<WriteGuard<'a, T>> {
        Guard::locate(self.untyped.write(stream)?, self.elements)
    }

    /// [`Buffer::read_blocking`] of the whole.
    pub fn read_blocking(&self) -> Result<ReadGuard<'_, T>> {
        Guard::locate(self.untyped.read_blocking()?, self.elements)
    }

    /// [`Buffer::write_blocking`] of the whole.
    pub fn write_blocking(&mut self) -> Result<WriteGuard<'_, T>> {
        Guard::locate(self.untyped.write_blocking()?, self.elements)
    }

    /// The calls that do not depend on `T`.
    pub fn as_untyped(&self) -> &untyped::Partitioned {
        &self.untyped
    }

    /// Drops every part, and reports any error.
    pub fn close(self) -> Result<()> {
        self.untyped.close()
    }
}

impl<T> Deref for Partitioned<T> {
    type Target = [Buffer<T>];

    fn deref(&self) -> &Self::Target {
        &self.parts
    }
}

impl<T> DerefMut for Partitioned<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.parts
    }
}
