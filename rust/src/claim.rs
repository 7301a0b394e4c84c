//! References as requests for guards: `&` reads, and `&mut` writes.

use crate::{Buffer, Guard, Handle, Pod, Ptr, Result, Stream, Temporary, Use, View, untyped};

/// A reference to a buffer, as a request for a guard: `&buffer` to read, `&mut buffer` to write.
pub trait Claim {
    /// The request in its untyped form.
    fn to_use(&self) -> Use;
}

macro_rules! claim {
    ($($reference:ty => $write:literal,)*) => {$(
        impl<T> Claim for $reference {
            #[inline]
            fn to_use(&self) -> Use {
                Use { buffer: self.key(), write: $write }
            }
        }
    )*};
}

claim! {
    &Buffer<T> => false,
    &mut Buffer<T> => true,
    &Temporary<'_, T> => false,
    &mut Temporary<'_, T> => true,
}

/// A tuple or an array of `N` [`Claim`]s.
pub trait Claims<const N: usize> {
    /// The requests in their untyped form.
    fn to_uses(&self) -> [Use; N];
}

impl<C: Claim, const N: usize> Claims<N> for [C; N] {
    fn to_uses(&self) -> [Use; N] {
        self.each_ref().map(C::to_use)
    }
}

/// Implements a trait for tuples of up to sixteen, by turning each element into one of an array.
macro_rules! for_tuples {
    ($trait:ident::$all:ident, $bound:ident::$each:ident -> $item:ty) => {
        for_tuples!($trait::$all, $bound::$each -> $item; 16; A B C D E F G H I J K L M N O P);
    };
    ($trait:ident::$all:ident, $bound:ident::$each:ident -> $item:ty; $n:expr; $($t:ident)*) => {
        impl<$($t: $bound),*> $trait<{ $n }> for ($($t,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn $all(&self) -> [$item; $n] {
                let ($($t,)*) = self;
                [$($t.$each()),*]
            }
        }
        for_tuples!(@shorter [$($t)*] $trait::$all, $bound::$each -> $item; $n - 1;);
    };
    (@shorter [] $($done:tt)*) => {};
    (@shorter [$first:ident $($rest:ident)*] $($head:tt)*) => {
        for_tuples!($($head)* $($rest)*);
    };
}
pub(crate) use for_tuples;

for_tuples!(Claims::to_uses, Claim::to_use -> Use);

impl Stream {
    /// Guards several buffers in one call, all or none. One fence releases them.
    ///
    /// ```
    /// # let pool = gpupool::Pool::open("auto")?;
    /// # let stream = pool.new_stream()?;
    /// let x = pool.alloc::<f32>(1024, &stream)?;
    /// let mut y = pool.alloc::<f64>(1024, &stream)?;
    /// let guard = stream.guard((&x, &mut y))?;
    /// let [x_ptr, y_ptr] = guard.ptrs();
    /// # assert_ne!(x_ptr, y_ptr);
    /// # Ok::<(), gpupool::Error>(())
    /// ```
    ///
    /// The buffers stay borrowed:
    ///
    /// ```compile_fail,E0502
    /// # use gpupool::*;
    /// # fn f(x: Buffer<f32>, mut y: Buffer<f64>, stream: &Stream) -> Result<()> {
    /// let guard = stream.guard((&x, &mut y))?;
    /// y.to_vec()?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn guard<'a, const N: usize>(
        &'a self,
        claims: impl Claims<N> + 'a,
    ) -> Result<MultiGuard<'a, N>> {
        let mut views = [View::default(); N];
        let untyped = self.guard_untyped(&claims.to_uses(), &mut views)?;
        let ptrs = views.map(|view| view.ptr);
        Ok(MultiGuard { untyped, ptrs })
    }
}

/// One guard over `N` buffers, from [`Stream::guard`].
#[derive(Debug)]
#[must_use = "it ends when it is dropped"]
pub struct MultiGuard<'a, const N: usize> {
    untyped: untyped::Guard<'a>,
    ptrs: [Ptr; N],
}

impl<'a, const N: usize> MultiGuard<'a, N> {
    /// The buffers' device addresses, in the order of the claims.
    pub fn ptrs(&self) -> [Ptr; N] {
        self.ptrs
    }

    /// Drops the guard, and reports any error.
    pub fn release(self) -> Result<()> {
        self.untyped.release()
    }

    /// Returns the guard alone, which has the other kinds of release.
    pub fn into_untyped(self) -> untyped::Guard<'a> {
        self.untyped
    }
}

impl<'a> MultiGuard<'a, 1> {
    /// Single guards are taken this way too, since it spares the call that asks for the address.
    #[inline]
    pub(crate) fn into_only<T: Pod, Mode>(self, len: usize) -> Guard<'a, T, Mode> {
        Guard::new(self.untyped, self.ptrs[0], len)
    }
}
