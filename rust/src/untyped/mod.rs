//! The whole API, safe and counted in bytes, generated from its Go declarations.
//!
//! Most of it is in the crate's root too. What is only here is `Buffer`, `Guard`,
//! `Partitioned` and `Staged` without an element type: for sizes known only at run time, and
//! for guards whose conflicts the pool must find because the compiler cannot.

// Generated code has one pattern for all calls, and one argument for its unsafe blocks: pointers
// come from references that outlive the call, and the library checks every handle and length.
#![allow(clippy::undocumented_unsafe_blocks, clippy::too_many_arguments)]

#[rustfmt::skip]
mod handles;
#[rustfmt::skip]
#[allow(dead_code, reason = "not every type crosses in both directions")]
mod types;

pub use handles::*;
pub use types::*;

use crate::runtime::error::{Refused, Result, check};
use crate::runtime::handle::{Borrower, Handle, Keep, Key, Owner, Shared, handle};
use crate::runtime::{callback, convert};
use crate::sys;

/// An address in device or pinned memory, as CUDA's `CUdeviceptr`.
pub type Ptr = u64;
