use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use crate::{Error, Guard, Handle, Pod, ReadGuard, Refused, Result, Stream, WriteGuard, untyped};

/// Elements of type `T`, on the device or pinned, that know their last write and the reads since.
///
/// Reading takes `&self` and writing `&mut self`, and a guard is a borrow. So two readers may
/// overlap, but writing while reading does not compile:
///
/// ```compile_fail,E0502
/// # fn f(mut buffer: gpupool::Buffer<f32>, stream: &gpupool::Stream) -> gpupool::Result<()> {
/// let reading = buffer.read(stream)?;
/// let writing = buffer.write(stream)?;
/// # Ok(()) }
/// ```
///
/// Nor does a second writer:
///
/// ```compile_fail,E0499
/// # fn f(mut buffer: gpupool::Buffer<f32>, stream: &gpupool::Stream) -> gpupool::Result<()> {
/// let writing = buffer.write(stream)?;
/// buffer.upload(&[1.0], stream)?;
/// # Ok(()) }
/// ```
///
/// Nor writing through a shared reference:
///
/// ```compile_fail,E0596
/// # fn f(buffer: &gpupool::Buffer<f32>, stream: &gpupool::Stream) -> gpupool::Result<()> {
/// buffer.write(stream)?;
/// # Ok(()) }
/// ```
///
/// Dropping a buffer does not wait: its memory is reused once the work on it is over.
pub struct Buffer<T> {
    untyped: untyped::Buffer,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    #[inline]
    pub(crate) fn new(untyped: untyped::Buffer, len: usize) -> Self {
        Self {
            untyped,
            len,
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none. The address is then zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Writes `data` to the first elements, in the stream's order. It returns at once, unless
    /// staging is at its limit.
    pub fn upload(&mut self, data: &[T], stream: &Stream) -> Result<()> {
        self.upload_at(0, data, stream)
    }

    /// [`Buffer::upload`] from the element at `offset` on.
    pub fn upload_at(&mut self, offset: usize, data: &[T], stream: &Stream) -> Result<()> {
        self.untyped.upload(cast_slice(data), stream, offset)
    }

    /// Waits for the last write, and fills `out` with the first elements.
    pub fn download(&self, out: &mut [T]) -> Result<()> {
        self.download_at(0, out)
    }

    /// [`Buffer::download`] from the element at `offset` on.
    pub fn download_at(&self, offset: usize, out: &mut [T]) -> Result<()> {
        self.untyped.download(cast_slice_mut(out), offset)
    }

    /// Waits for the last write, and returns the elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = bytemuck::zeroed_vec(self.len);
        self.download(&mut elements)?;
        Ok(elements)
    }

    /// Sets every element, in the stream's order.
    pub fn fill(&mut self, value: T, stream: &Stream) -> Result<()> {
        self.untyped.fill(bytes_of(&value), stream)
    }

    /// [`Buffer::fill`] of some elements.
    pub fn fill_range(&mut self, range: Range<usize>, value: T, stream: &Stream) -> Result<()> {
        let untyped::Range { offset, count } = run(range)?;
        self.untyped
            .fill_range(bytes_of(&value), stream, offset, count)
    }

    /// Copies a buffer of the same length, which may be on another device, in the stream's order.
    pub fn copy_from(&mut self, source: &Self, stream: &Stream) -> Result<()> {
        self.untyped.copy_from(source, stream)
    }

    /// Copies `range` of `source` to the elements from `offset` on, in the stream's order.
    pub fn copy_range(
        &mut self,
        offset: usize,
        source: &Self,
        range: Range<usize>,
        stream: &Stream,
    ) -> Result<()> {
        let from = run(range)?;
        self.untyped
            .copy_range(source, stream, offset, from.offset, from.count)
    }

    /// [`Buffer::copy_range`] within this buffer. The two ranges must not overlap.
    pub fn copy_within(
        &mut self,
        range: Range<usize>,
        offset: usize,
        stream: &Stream,
    ) -> Result<()> {
        let from = run(range)?;
        self.untyped
            .copy_range(self, stream, offset, from.offset, from.count)
    }

    /// Lets the stream read: what it queues while the guard lives follows the last write.
    #[inline]
    pub fn read<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a, T>> {
        let len = self.len;
        Ok(stream.guard((self,))?.into_only(len))
    }

    /// Lets the stream read and write: what it queues while the guard lives follows the last write
    /// and every read since.
    #[inline]
    pub fn write<'a>(&'a mut self, stream: &'a Stream) -> Result<WriteGuard<'a, T>> {
        let len = self.len;
        Ok(stream.guard((self,))?.into_only(len))
    }

    /// Waits for the last write, and then lets anyone read. See [`Guard::as_slice`].
    pub fn read_blocking(&self) -> Result<ReadGuard<'_, T>> {
        Guard::locate(self.untyped.read_blocking()?, self.len)
    }

    /// Waits for the last write and every read since, and then lets anyone write. See
    /// [`Guard::as_mut_slice`].
    pub fn write_blocking(&mut self) -> Result<WriteGuard<'_, T>> {
        Guard::locate(self.untyped.write_blocking()?, self.len)
    }

    /// [`Buffer::read`], and frees the buffer when the guard ends.
    pub fn into_read(self, stream: &Stream) -> Result<ReadGuard<'_, T>> {
        Guard::locate(self.untyped.into_read(stream)?, self.len)
    }

    /// [`Buffer::read_blocking`], and frees the buffer when the guard ends.
    pub fn into_read_blocking(self) -> Result<ReadGuard<'static, T>> {
        Guard::locate(self.untyped.into_read_blocking()?, self.len)
    }

    /// Splits the buffer into parts over sorted, disjoint ranges, which may be empty or leave gaps.
    /// Each part follows the buffer's earlier uses, and is tracked apart from then on. The memory
    /// is freed after the last.
    pub fn partition(
        self,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Vec<Self>, Refused<Self>> {
        let ranges = match runs(ranges) {
            Ok(ranges) => ranges,
            Err(error) => return Err(Refused { error, value: self }),
        };
        let parts = (self.untyped.partition(&ranges))
            .map_err(|refused| refused.map(|whole| Self::new(whole, self.len)))?;
        let typed = |(part, range): (_, untyped::Range)| Self::new(part, range.count);
        Ok(parts.into_iter().zip(ranges).map(typed).collect())
    }

    /// Leaves an arena's buffer to its arena, and returns the id for
    /// [`Arena::get`](crate::Arena::get) and [`Arena::free`](crate::Arena::free).
    pub fn into_id(self) -> Result<usize, Refused<Self>> {
        let error = match self.info() {
            Ok(info) if info.id != 0 => {
                self.untyped.into_raw();
                return Ok(info.id);
            }
            Ok(_) => Error::invalid(format_args!("the buffer is in no arena")),
            Err(error) => error,
        };
        Err(Refused { error, value: self })
    }

    /// Drops the buffer, and reports any error.
    pub fn close(self) -> Result<()> {
        self.untyped.close()
    }
}

fn run(range: Range<usize>) -> Result<untyped::Range> {
    let offset = range.start;
    match range.end.checked_sub(offset) {
        Some(count) => Ok(untyped::Range { offset, count }),
        None => Err(Error::invalid(format_args!("{range:?} runs backwards"))),
    }
}

pub(crate) fn runs(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Vec<untyped::Range>> {
    ranges.into_iter().map(run).collect()
}

/// The calls that do not depend on `T`.
impl<T> Deref for Buffer<T> {
    type Target = untyped::Buffer;

    #[inline]
    fn deref(&self) -> &untyped::Buffer {
        &self.untyped
    }
}

impl<T> From<Buffer<T>> for untyped::Buffer {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.untyped
    }
}

/// Fails unless the elements have the size of `T`.
impl<T: Pod> TryFrom<untyped::Buffer> for Buffer<T> {
    type Error = Refused<untyped::Buffer>;

    fn try_from(value: untyped::Buffer) -> Result<Self, Self::Error> {
        let error = match value.info() {
            Ok(info) if info.element_bytes == size_of::<T>() => {
                return Ok(Self::new(value, info.count));
            }
            Ok(info) => Error::invalid(format_args!(
                "the buffer's elements have {} bytes, and {} has {}",
                info.element_bytes,
                std::any::type_name::<T>(),
                size_of::<T>(),
            )),
            Err(error) => error,
        };
        Err(Refused { error, value })
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<[{}; {}]>", std::any::type_name::<T>(), self.len)
    }
}
