use std::ffi::CStr;
use std::fmt;

use crate::{ErrorKind, sys};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    #[cold]
    pub(crate) fn invalid(message: fmt::Arguments<'_>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message.to_string())
    }

    #[cold]
    fn last(status: sys::gpupool_status) -> Self {
        sys::library().map_or_else(std::convert::identity, |library| {
            // SAFETY: the text is never null, and lasts until this thread's next failure.
            let message = unsafe { CStr::from_ptr((library.gpupool_last_error)()) };
            Self::new(
                ErrorKind::from_sys(status),
                message.to_string_lossy().into(),
            )
        })
    }

    /// The kind of failure. [`Display`](fmt::Display) names the cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Must directly follow the call that returned `status`, on its thread.
#[inline]
pub(crate) fn check(status: sys::gpupool_status) -> Result<()> {
    match status {
        sys::GPUPOOL_OK => Ok(()),
        _ => Err(Error::last(status)),
    }
}

/// The failure of a call that would have consumed a value. `?` turns it into an [`Error`].
#[derive(Debug)]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given, unchanged.
    pub value: T,
}

impl<T> Refused<T> {
    #[inline]
    pub(crate) fn on_error<R>(outcome: Result<R>, value: T) -> Result<R, Self> {
        outcome.map_err(|error| Self { error, value })
    }

    /// Converts the value, and keeps the error.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Refused<U> {
        Refused {
            error: self.error,
            value: convert(self.value),
        }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T: fmt::Debug> std::error::Error for Refused<T> {}
