//! Guards as arguments of cudarc's kernels and libraries.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use crate::{Guard, Pod, Pool, Result, Stream, WriteGuard};

impl Pool {
    /// Lets the pool use one of cudarc's streams, and keeps it alive. Guards on the result are
    /// cudarc's [`DevicePtr`] and [`DevicePtrMut`], and arguments of its kernels.
    ///
    /// ```no_run
    /// # use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
    /// # fn f(scale: CudaFunction) -> Result<(), Box<dyn std::error::Error>> {
    /// let pool = gpupool::Pool::open("cuda")?;
    /// let theirs = CudaContext::new(0)?.new_stream()?;
    /// let ours = pool.wrap_cudarc(&theirs)?;
    ///
    /// let mut x = pool.alloc_from(&[1.0f32; 1024], &ours)?;
    /// let mut guard = x.write(&ours)?;
    /// let mut launch = theirs.launch_builder(&scale);
    /// // SAFETY: the kernel takes 1,024 floats, and `theirs` is the guard's stream.
    /// unsafe { launch.arg(&mut guard).launch(LaunchConfig::for_num_elems(1024)) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// A guard orders only its own stream, so copies and libraries panic if given one of another.
    /// A launch does not tell its arguments the stream: there, the caller must see to it.
    pub fn wrap_cudarc(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        // SAFETY: the result holds the stream, as does every guard, scope and transaction on it.
        let mut wrapped = unsafe { self.wrap_stream(stream.cu_stream() as usize, true) }?;
        wrapped.0.set_foreign(Arc::clone(stream));
        Ok(wrapped)
    }
}

impl<T: Pod, Mode> Guard<'_, T, Mode> {
    #[track_caller]
    fn on(&self, stream: &CudaStream) -> (CUdeviceptr, SyncOnDrop<'_>) {
        assert!(
            self.stream().cu_stream() == stream.cu_stream(),
            "the guard is on another stream than the work, which it would not order"
        );
        // The guard's release records the only event that is needed.
        (self.ptr, SyncOnDrop::Record(None))
    }
}

impl<T: Pod, Mode> DeviceSlice<T> for Guard<'_, T, Mode> {
    fn len(&self) -> usize {
        Guard::len(self)
    }

    /// Panics unless the guard is on a stream from [`Pool::wrap_cudarc`].
    #[track_caller]
    fn stream(&self) -> &Arc<CudaStream> {
        (self.untyped.0.foreign_as()).expect("the guard's stream must be from Pool::wrap_cudarc")
    }
}

impl<T: Pod, Mode> DevicePtr<T> for Guard<'_, T, Mode> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.on(stream)
    }
}

impl<T: Pod> DevicePtrMut<T> for WriteGuard<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.on(stream)
    }
}

// SAFETY: the argument is a device address, and the guard is borrowed until the launch.
unsafe impl<'a, 'b: 'a, T, Mode> PushKernelArg<&'b Guard<'_, T, Mode>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, guard: &'b Guard<'_, T, Mode>) -> &mut Self {
        self.arg(&guard.ptr)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut WriteGuard<'_, T>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, guard: &'b mut WriteGuard<'_, T>) -> &mut Self {
        self.arg(&guard.ptr)
    }
}
