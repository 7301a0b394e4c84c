//! Who ends a handle, and what lives until then.
//!
//! A handle is a number that the library checks on every call, from any thread. So nothing here
//! needs an `unsafe impl`: `Send` and `Sync` follow from the fields.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::num::NonZero;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::sys;

/// What the library's objects have in common: a way to and from [`sys`].
pub trait Handle: Sealed + Sized {
    /// The handle's type in C.
    type Raw: Copy + Into<sys::gpupool_handle>;

    /// Returns the C handle, which `self` still owns.
    fn as_raw(&self) -> Self::Raw;

    /// Returns the C handle, for the caller to end. It no longer keeps its parents open, but a
    /// stream of another library that it relies on is kept for good.
    fn into_raw(self) -> Self::Raw;

    /// Takes over a C handle.
    ///
    /// # Safety
    ///
    /// Nothing else may end a guard or a transaction while this value lends its memory, and this
    /// value must not end one whose memory another has lent.
    unsafe fn from_raw(raw: Self::Raw) -> Self;

    /// Names the handle without owning or borrowing it.
    #[inline]
    fn key(&self) -> Option<Key<Self>> {
        Key::new(self.as_raw().into())
    }
}

/// Calls end the handle that [`Handle::into_raw`] gives them, so it must not be another value's.
pub trait Sealed {}

/// The identity of a [`Handle`], for fields of structs. Using one that has ended is an error.
#[repr(transparent)]
pub struct Key<H>(NonZero<u64>, PhantomData<fn() -> H>);

impl<H> Key<H> {
    #[inline]
    pub(crate) fn new(bits: u64) -> Option<Self> {
        NonZero::new(bits).map(|bits| Self(bits, PhantomData))
    }

    #[allow(dead_code, reason = "options need not hold a handle")]
    pub(crate) fn bits(key: Option<Self>) -> u64 {
        key.map_or(0, |key| key.0.get())
    }
}

// Deriving these would ask the same of `H`.
impl<H> Copy for Key<H> {}
impl<H> Eq for Key<H> {}

impl<H> Clone for Key<H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H> PartialEq for Key<H> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<H> Hash for Key<H> {
    fn hash<S: Hasher>(&self, state: &mut S) {
        self.0.hash(state);
    }
}

impl<H> fmt::Debug for Key<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({:#x})", self.0)
    }
}

/// Keeps something alive.
#[derive(Clone, Debug)]
pub(crate) struct Keep(Option<Arc<dyn Any + Send + Sync>>);

impl Keep {
    pub const NOTHING: Self = Self(None);

    #[inline]
    pub fn and(self, other: Self) -> Self {
        match (self.0, other.0) {
            (Some(first), Some(second)) => Self(Some(Arc::new((first, second)))),
            (first, second) => Self(first.or(second)),
        }
    }
}

// What is kept is never changed through this.
impl UnwindSafe for Keep {}
impl RefUnwindSafe for Keep {}

/// Ends a handle when dropped, and only then lets go of its parents.
pub(crate) struct Owner {
    pub raw: sys::gpupool_handle,
    end: fn(sys::gpupool_handle),
    owns: AtomicBool,
    parents: Keep,
}

impl Owner {
    #[inline]
    pub fn new(raw: u64, end: fn(u64), owns: bool, parents: Keep) -> Self {
        let owns = AtomicBool::new(owns);
        Self {
            raw,
            end,
            owns,
            parents,
        }
    }

    /// Notes that the handle has ended, or is someone else's to end.
    #[inline]
    pub fn disown(&self) {
        self.owns.store(false, Relaxed);
    }

    #[inline]
    pub fn kept(&self) -> Keep {
        self.parents.clone()
    }

    /// Only the wrappers below have anything foreign behind them.
    pub fn foreign(&self) -> Keep {
        Keep::NOTHING
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        if *self.owns.get_mut() {
            (self.end)(self.raw);
        }
    }
}

/// An [`Owner`] that other handles keep alive.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Parent>);

struct Parent {
    owner: Owner,
    /// Another library's object, such as a stream, that the handle stands for. Dropped last.
    foreign: Keep,
}

impl Shared {
    #[inline]
    pub fn keep(&self) -> Keep {
        Keep(Some(self.0.clone()))
    }

    #[inline]
    pub fn foreign(&self) -> Keep {
        self.0.foreign.clone()
    }

    #[cfg(feature = "cudarc")]
    pub fn set_foreign(&mut self, foreign: impl Any + Send + Sync) {
        let parent = Arc::get_mut(&mut self.0).expect("the handle is new");
        parent.foreign = Keep(Some(Arc::new(foreign)));
    }
}

impl From<Owner> for Shared {
    fn from(owner: Owner) -> Self {
        let foreign = Keep::NOTHING;
        Self(Arc::new(Parent { owner, foreign }))
    }
}

impl Deref for Shared {
    type Target = Owner;

    #[inline]
    fn deref(&self) -> &Owner {
        &self.0.owner
    }
}

/// An [`Owner`] that borrows its parents, and keeps only the foreign objects behind them.
pub(crate) struct Borrower<'a>(Owner, PhantomData<&'a ()>);

impl Borrower<'_> {
    #[inline]
    pub fn foreign(&self) -> Keep {
        self.0.kept()
    }

    #[cfg(feature = "cudarc")]
    pub fn foreign_as<T: Any>(&self) -> Option<&T> {
        self.0.parents.0.as_deref()?.downcast_ref()
    }
}

impl From<Owner> for Borrower<'_> {
    #[inline]
    fn from(owner: Owner) -> Self {
        Self(owner, PhantomData)
    }
}

impl Deref for Borrower<'_> {
    type Target = Owner;

    #[inline]
    fn deref(&self) -> &Owner {
        &self.0
    }
}

// Without this the borrow would end at the handle's last use, while it is still open.
impl Drop for Borrower<'_> {
    #[inline]
    fn drop(&mut self) {}
}

/// Completes a handle's struct, given its C type and its destructor.
macro_rules! handle {
    ($name:ident $(<$life:lifetime>)?, $raw:ident $(, $destructor:ident)?) => {
        #[allow(dead_code, reason = "few handles are returned both owned and borrowed")]
        impl$(<$life>)? $name$(<$life>)? {
            #[inline]
            fn owning(raw: sys::$raw, parents: Keep) -> Self {
                Self::new(raw, true, parents)
            }

            #[inline]
            fn naming(raw: sys::$raw, parents: Keep) -> Self {
                Self::new(raw, false, parents)
            }

            #[inline]
            fn new(raw: sys::$raw, owns: bool, parents: Keep) -> Self {
                let end = |_raw| {
                    $(if let Ok(library) = sys::library() {
                        // SAFETY: the library checks the handle.
                        unsafe { (library.$destructor)(sys::$raw(_raw)) };
                    })?
                };
                Self(Owner::new(raw.0, end, owns, parents).into())
            }
        }

        impl$(<$life>)? $crate::runtime::handle::Sealed for $name$(<$life>)? {}

        impl$(<$life>)? Handle for $name$(<$life>)? {
            type Raw = sys::$raw;

            #[inline]
            fn as_raw(&self) -> sys::$raw {
                sys::$raw(self.0.raw)
            }

            fn into_raw(self) -> sys::$raw {
                self.0.disown();
                std::mem::forget(self.0.foreign());
                self.as_raw()
            }

            unsafe fn from_raw(raw: sys::$raw) -> Self {
                Self::owning(raw, Keep::NOTHING)
            }
        }

        impl From<sys::$raw> for sys::gpupool_handle {
            #[inline]
            fn from(raw: sys::$raw) -> Self {
                raw.0
            }
        }

        impl$(<$life>)? std::fmt::Debug for $name$(<$life>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0.raw)
            }
        }
    };
}
pub(crate) use handle;
