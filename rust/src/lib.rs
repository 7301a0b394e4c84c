//! gpupool owns GPU memory and the order in which streams may touch it. Say which stream reads or
//! writes a buffer, and never write an event or a wait.
//!
//! ```
//! let pool = gpupool::Pool::open("auto")?; // the host, where there is no GPU
//! let (copy, compute) = (pool.new_stream()?, pool.new_stream()?);
//!
//! let input = pool.alloc_from(&[1.0f32, 2.0, 3.0], &copy)?;
//! let mut output = pool.alloc::<f32>(3, &compute)?;
//! output.copy_from(&input, &compute)?; // follows the upload on the other stream
//!
//! assert_eq!(output.to_vec()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), gpupool::Error>(())
//! ```
//!
//! # Threads
//!
//! Every type is `Send` and `Sync`, and none by an `unsafe impl`.
//!
//! | Type | Why |
//! | --- | --- |
//! | [`Pool`], [`Arena`], [`Module`], [`Kernel`] | The library locks what it shares, and makes its context current for each call. |
//! | [`Stream`], [`Fence`] | The per-thread stream, which alone belongs to a thread, is refused. |
//! | [`Buffer`], [`Partitioned`], [`Temporary`] | As with `Vec`, reading takes `&` and writing `&mut`. The library checks again. |
//! | [`Guard`], [`MultiGuard`], [`Export`], [`Scope`] | They are counts and not locks, so any thread may end them. |
//! | [`Transaction`], [`Staged`] | Allocations are disjoint, and flushing takes `&mut`. |
//! | [`Subscription`] | Its handler is `Send` and `Sync`. |
//!
//! # Callbacks
//!
//! Closures run on the library's threads, and are dropped whether they ran or not. A panic in one
//! is reported by the panic hook, and goes no further.

mod alloc;
mod buffer;
mod claim;
#[cfg(feature = "cudarc")]
mod cudarc;
mod future;
mod guard;
mod kernel;
mod partitioned;
mod runtime;
mod staging;
pub mod sys;
pub mod untyped;

pub use alloc::Temporary;
pub use buffer::Buffer;
pub use bytemuck::Pod;
pub use claim::{Claim, Claims, MultiGuard};
pub use future::Passing;
pub use guard::{Guard, Read, ReadGuard, Write, WriteGuard};
pub use kernel::{Argument, Arguments};
pub use partitioned::Partitioned;
pub use runtime::*;
pub use staging::Staged;
// The typed forms above take the place of their namesakes.
#[doc(inline)]
pub use untyped::*;

#[cfg(all(doctest, feature = "cudarc"))]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
