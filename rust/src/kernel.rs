use crate::claim::for_tuples;
use crate::{Arg, ArgKind, Claim, Dim, Kernel, Result, Stream};

/// What a kernel can be given: a [`Claim`] on a buffer, an integer, an address or a float.
pub trait Argument {
    /// The argument in its untyped form.
    fn to_arg(&self) -> Arg;
}

const ZERO: Arg = Arg {
    kind: ArgKind::Int,
    buffer: None,
    int: 0,
    float: 0.0,
};

impl<C: Claim> Argument for C {
    #[inline]
    fn to_arg(&self) -> Arg {
        let claim = self.to_use();
        let kind = match claim.write {
            true => ArgKind::Write,
            false => ArgKind::Read,
        };
        Arg {
            kind,
            buffer: claim.buffer,
            ..ZERO
        }
    }
}

macro_rules! numbers {
    ($kind:ident, $field:ident: $($number:ty)*) => {$(
        impl Argument for $number {
            #[inline]
            fn to_arg(&self) -> Arg {
                Arg { kind: ArgKind::$kind, $field: *self as _, ..ZERO }
            }
        }
    )*};
}

numbers!(Int, int: bool i8 i16 i32 i64 isize u8 u16 u32 u64 usize);
numbers!(Float, float: f32 f64);

/// A tuple of `N` [`Argument`]s.
pub trait Arguments<const N: usize> {
    /// The arguments in their untyped form.
    fn to_args(&self) -> [Arg; N];
}

for_tuples!(Arguments::to_args, Argument::to_arg -> Arg);

impl Kernel {
    /// Queues the kernel on the stream. It guards the buffers among `args` for this one launch:
    /// `&x` to read, and `&mut y` to write. The number and the widths of the arguments are checked.
    ///
    /// ```no_run
    /// # use gpupool::*;
    /// # fn f(scale: Kernel, x: Buffer<f32>, mut y: Buffer<f32>, stream: &Stream) -> Result<()> {
    /// let n = x.len();
    /// // SAFETY: the kernel reads n elements of x, and writes n of y.
    /// unsafe { scale.launch(stream, n.div_ceil(256), 256, (&x, &mut y, 2.0, n)) }
    /// # }
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`Kernel::launch_with_untyped`].
    #[inline]
    pub unsafe fn launch<const N: usize>(
        &self,
        stream: &Stream,
        grid: impl Into<Dim>,
        block: impl Into<Dim>,
        args: impl Arguments<N>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(stream, grid, block, 0, args) }
    }

    /// [`Kernel::launch`] with dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::launch_with_untyped`].
    #[inline]
    pub unsafe fn launch_with<const N: usize>(
        &self,
        stream: &Stream,
        grid: impl Into<Dim>,
        block: impl Into<Dim>,
        shared_bytes: usize,
        args: impl Arguments<N>,
    ) -> Result<()> {
        let (grid, block) = (grid.into(), block.into());
        // SAFETY: the caller's promise.
        unsafe { self.launch_with_untyped(stream, grid, block, shared_bytes, &args.to_args()) }
    }
}

impl From<usize> for Dim {
    fn from(x: usize) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(usize, usize)> for Dim {
    fn from((x, y): (usize, usize)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(usize, usize, usize)> for Dim {
    fn from((x, y, z): (usize, usize, usize)) -> Self {
        Self { x, y, z }
    }
}
