//! Values on their way to and from C.

use std::ffi::{CStr, CString, NulError, c_char};
use std::ptr;
use std::time::Duration;

use crate::{Error, Result, sys};

/// In slices and plain structs sizes cross as they are, and the library refuses those that it
/// then sees as negative.
#[inline]
pub(crate) fn signed(size: usize, name: &str) -> Result<i64> {
    i64::try_from(size).map_err(|_| Error::invalid(format_args!("{name} is {size}: too large")))
}

#[inline]
pub(crate) fn size(raw: i64) -> usize {
    usize::try_from(raw).expect("the library's sizes are not negative")
}

/// No time, or one of centuries, is forever.
#[inline]
pub(crate) fn nanoseconds(time: Option<Duration>) -> i64 {
    time.and_then(|time| time.as_nanos().try_into().ok())
        .unwrap_or(-1)
}

#[allow(dead_code, reason = "the API need not return a time")]
pub(crate) fn duration(nanoseconds: i64) -> Option<Duration> {
    nanoseconds.try_into().ok().map(Duration::from_nanos)
}

pub(crate) fn c_string(text: &str, name: &str) -> Result<CString> {
    CString::new(text).map_err(|_| holds_nul(name))
}

fn holds_nul(name: &str) -> Error {
    Error::invalid(format_args!("{name} holds a NUL character"))
}

/// Text in options, converted once. A builder cannot fail, so the call that uses it does.
#[derive(Clone, Debug, Default)]
pub(crate) struct OptionalText(Option<Result<CString, NulError>>);

impl OptionalText {
    pub fn set(&mut self, text: &str) {
        self.0 = Some(CString::new(text));
    }

    #[inline]
    pub fn as_ptr(&self, name: &str) -> Result<*const c_char> {
        match &self.0 {
            None => Ok(ptr::null()),
            Some(Ok(text)) => Ok(text.as_ptr()),
            Some(Err(_)) => Err(holds_nul(name)),
        }
    }
}

pub(crate) fn text(field: &[c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default();
    text.to_string_lossy().into()
}

/// # Safety
///
/// `string` must be the result of a call, and not yet freed.
#[allow(dead_code, reason = "the API need not return a string")]
pub(crate) unsafe fn take_string(library: &sys::Library, string: *mut c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        let text = CStr::from_ptr(string).to_string_lossy().into();
        (library.gpupool_string_free)(string);
        text
    }
}

/// Joins a plain struct to its twin in `sys`, whose fields have the same bytes.
macro_rules! same_layout {
    ($ours:ty, $theirs:ty) => {
        impl $ours {
            #[inline]
            pub(super) fn to_sys(self) -> $theirs {
                // SAFETY: the twin's fields take every value that ours do.
                unsafe { std::mem::transmute::<$ours, $theirs>(self) }
            }

            #[inline]
            pub(super) fn from_sys(raw: &$theirs) -> Self {
                // SAFETY: the generator lets no struct with an enum come this way.
                unsafe { std::mem::transmute::<$theirs, $ours>(*raw) }
            }
        }
    };
}
pub(crate) use same_layout;
