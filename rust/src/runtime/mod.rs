//! What the generated code stands on. Nothing here knows any one call.

pub(crate) mod callback;
pub(crate) mod convert;
pub(crate) mod error;
pub(crate) mod handle;

pub use error::{Error, Refused, Result};
pub use handle::{Handle, Key};
