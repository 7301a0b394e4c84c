//! What the crate adds to the C API. The scenarios test the pool itself.

mod callbacks;
#[path = "../common/mod.rs"]
mod common;
mod kernels;
mod ownership;
mod reports;
mod sizes;
mod typed;
