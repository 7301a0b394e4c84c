//! Where typed buffers come from: pools, arenas and scopes.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::{Access, Arena, Buffer, BufferOptions, Memory, Pod, Pool, Ptr, Result, Scope, Stream};

impl Pool {
    /// Returns `len` elements on the device, with arbitrary contents. Any stream may use them.
    /// Naming the first to do so lets the buffer reuse what that stream has just freed.
    #[inline]
    pub fn alloc<'s, T: Pod>(
        &self,
        len: usize,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<Buffer<T>> {
        self.alloc_with(len, stream, &BufferOptions::new())
    }

    /// [`Pool::alloc`] of pinned memory, which a blocking guard lends as a slice.
    pub fn alloc_pinned<'s, T: Pod>(
        &self,
        len: usize,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<Buffer<T>> {
        self.alloc_with(len, stream, &BufferOptions::new().memory(Memory::Pinned))
    }

    /// [`Pool::alloc`] with options.
    #[inline]
    pub fn alloc_with<'s, T: Pod>(
        &self,
        len: usize,
        stream: impl Into<Option<&'s Stream>>,
        options: &BufferOptions,
    ) -> Result<Buffer<T>> {
        let untyped = self.alloc_untyped(len, size_of::<T>(), stream, options)?;
        Ok(Buffer::new(untyped, len))
    }

    /// Returns a copy of `data` on the device, uploaded in the stream's order.
    pub fn alloc_from<T: Pod>(&self, data: &[T], stream: &Stream) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(data.len(), stream)?;
        buffer.upload(data, stream)?;
        Ok(buffer)
    }

    /// Puts the memory of `owner` under guards. With a stream, the work queued on it so far counts
    /// as the last write. `owner` is dropped once the buffer is, and all work on it is over; or at
    /// once, on failure.
    ///
    /// # Safety
    ///
    /// While `owner` lives there must be `len` elements at `ptr`, of the kind of memory that
    /// `options` states, and nothing but the buffer may reach them.
    pub unsafe fn wrap<'s, T: Pod>(
        &self,
        ptr: Ptr,
        len: usize,
        stream: impl Into<Option<&'s Stream>>,
        options: &BufferOptions,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        let release = Box::new(move |_| drop(owner));
        // SAFETY: the caller's promise, and the owner lives until the release.
        unsafe { self.wrap_untyped(ptr, len, size_of::<T>(), stream, options, Some(release)) }
            .map(|untyped| Buffer::new(untyped, len))
    }
}

impl Arena {
    /// Returns `len` elements in the arena. With no room it fails at once; [`Arena::defrag`] or
    /// [`Arena::resize`] may make some.
    pub fn alloc<T: Pod>(&self, len: usize, access: Access) -> Result<Buffer<T>> {
        let untyped = self.alloc_untyped(len, size_of::<T>(), access)?;
        Ok(Buffer::new(untyped, len))
    }

    /// Returns the buffer with an id, such as [`Buffer::into_id`] gives. Dropping the result does
    /// not free it; [`Arena::free`] does.
    ///
    /// This is a second way to one buffer, so guards that conflict fail at run time.
    pub fn get<T: Pod>(&self, id: usize) -> Result<Buffer<T>> {
        Ok(self.get_untyped(id)?.try_into()?)
    }
}

impl Scope<'_> {
    /// Returns the scope after [`Scope::set_label`]: `pool.scope(&stream)?.with_label("sort")?`.
    pub fn with_label(self, label: &str) -> Result<Self> {
        self.set_label(label)?;
        Ok(self)
    }

    /// Returns `len` elements on the device. Drop them early to let later ones have the memory.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Temporary<'_, T>> {
        self.alloc_with(len, &BufferOptions::new())
    }

    /// [`Scope::alloc`] with options.
    pub fn alloc_with<T: Pod>(
        &self,
        len: usize,
        options: &BufferOptions,
    ) -> Result<Temporary<'_, T>> {
        let untyped = self.alloc_untyped(len, size_of::<T>(), options)?;
        Ok(Temporary(Buffer::new(untyped, len), PhantomData))
    }
}

/// A [`Buffer`] that ends with its [`Scope`], and so cannot be used after it.
///
/// ```compile_fail,E0505
/// # fn f(scope: gpupool::Scope) -> gpupool::Result<()> {
/// let sums = scope.alloc::<u32>(64)?;
/// scope.end()?;
/// sums.to_vec()?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Temporary<'scope, T>(Buffer<T>, PhantomData<&'scope ()>);

impl<T> Temporary<'_, T> {
    /// Returns the buffer, for the calls that consume one. Using it after the scope is an error.
    pub fn into_buffer(self) -> Buffer<T> {
        self.0
    }
}

impl<T> Deref for Temporary<'_, T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.0
    }
}

impl<T> DerefMut for Temporary<'_, T> {
    fn deref_mut(&mut self) -> &mut Buffer<T> {
        &mut self.0
    }
}
