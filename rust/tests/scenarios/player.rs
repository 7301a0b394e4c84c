//! The state of one scenario.
//!
//! Scenarios end handles in any order and use them afterwards, which ownership would forbid. So
//! the player keeps C handles, and lends each to the safe layer for one call.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};

use gpupool::untyped::*;
use gpupool::{Handle, sys};

use crate::Outcome;
use crate::common::{PATIENCE, Stall};

/// A handle that a name can stand for.
pub trait Named: Handle {
    fn raw_in(value: Value) -> Option<Self::Raw>;
}

macro_rules! values {
    ($($kind:ident $(<$life:lifetime>)?: $raw:ident, $end:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Value {
            Number(u64),
            $($kind(sys::$raw),)*
        }

        impl Value {
            pub fn close(self) -> Outcome {
                match self {
                    Self::Number(_) => Ok(()),
                    $(Self::$kind(raw) => Ok(adopt::<$kind>(raw).$end()?),)*
                }
            }

            pub fn discard(self) -> Outcome {
                match self {
                    Self::Number(_) => Err("a number cannot be discarded".into()),
                    $(Self::$kind(raw) => Ok(discard(adopt::<$kind>(raw))?),)*
                }
            }
        }

        $(impl Named for $kind$(<$life>)? {
            fn raw_in(value: Value) -> Option<sys::$raw> {
                if let Value::$kind(raw) = value { Some(raw) } else { None }
            }
        }

        impl From<$kind$(<$life>)?> for Value {
            fn from(handle: $kind$(<$life>)?) -> Self {
                Self::$kind(handle.into_raw())
            }
        })*
    };
}

values! {
    Pool: gpupool_pool, close;
    Stream: gpupool_stream, close;
    Buffer: gpupool_buffer, close;
    Guard<'_>: gpupool_guard, release;
    Export: gpupool_export, close;
    Arena: gpupool_arena, close;
    Framework: gpupool_framework, close;
    Partitioned: gpupool_partitioned, close;
    Fence: gpupool_fence, close;
    Scope<'_>: gpupool_scope, end;
    Transaction<'_>: gpupool_transaction, end;
    Module: gpupool_module, close;
    Kernel: gpupool_kernel, close;
    Subscription: gpupool_subscription, close;
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl From<$number> for Value {
            fn from(number: $number) -> Self {
                Self::Number(number as _)
            }
        }
    )*};
}

numbers!(bool u32 u64 usize);

fn adopt<H: Handle>(raw: H::Raw) -> H {
    // SAFETY: the untyped layer lends no memory.
    unsafe { H::from_raw(raw) }
}

#[derive(Clone, Default)]
pub struct Callbacks(Arc<(Mutex<usize>, Condvar)>);

impl Callbacks {
    pub fn count(&self, outcome: gpupool::Result<()>) {
        *self.0.0.lock().unwrap() += usize::from(outcome.is_ok());
        self.0.1.notify_all();
    }

    pub fn expect(&self, wanted: usize) -> Outcome {
        let (count, changed) = &*self.0;
        let waited = changed.wait_timeout_while(count.lock().unwrap(), PATIENCE, |n| *n < wanted);
        match *waited.unwrap().0 {
            count if count == wanted => Ok(()),
            count => Err(format!("there were {count}").into()),
        }
    }
}

#[derive(Default)]
pub struct Player {
    pub directory: PathBuf,
    pub callbacks: Callbacks,
    pub stall: Option<Stall>,
    names: Vec<(String, Value)>,
}

impl Player {
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            ..Self::default()
        }
    }

    pub fn step(&mut self, line: &str) -> Outcome {
        if let Some((call, failure)) = line.split_once(" ! ") {
            let (code, text) = failure.split_once(' ').unwrap_or((failure, ""));
            let cause = self.perform(call).err().ok_or("it did not fail")?;
            let error = cause.downcast::<gpupool::Error>()?;
            let kind = format!("{:?}", error.kind());
            if kind.eq_ignore_ascii_case(&code.replace('_', "")) && error.to_string().contains(text)
            {
                return Ok(());
            }
            return Err(format!("{kind}: {error}").into());
        }

        let (call, wanted) = line.split_once(" -> ").unwrap_or((line, ""));
        let results = self.perform(call)?;
        for (i, word) in wanted.split_whitespace().enumerate() {
            match (word.parse(), results.get(i)) {
                (Err(_), Some(&result)) => self.names.push((word.into(), result)),
                (Ok(number), Some(&result)) if result == Value::Number(number) => {}
                _ => return Err(format!("the results are {results:?}").into()),
            }
        }
        Ok(())
    }

    pub fn resume(&mut self) -> Outcome {
        match self.stall.take().is_none_or(Stall::resume) {
            true => Ok(()),
            false => Err("something waited for the stalled stream".into()),
        }
    }

    pub fn finish(mut self) -> Outcome {
        let resumed = self.resume();
        let closed = self.names.iter().rev().map(|(_, value)| value.close());
        closed.fold(resumed, Result::and)
    }

    /// Negative numbers become the huge ones that they are in Rust.
    pub fn value(&self, word: &str) -> Outcome<Value> {
        let named = self.names.iter().find(|(name, _)| name == word);
        match (named, word.parse::<i64>()) {
            (Some(&(_, value)), _) => Ok(value),
            (_, Ok(number)) => Ok(Value::Number(number as u64)),
            _ => Err(format!("{word} is not bound").into()),
        }
    }

    pub fn number<N: TryFrom<u64>>(&self, word: &str) -> Outcome<N> {
        match self.value(word)? {
            Value::Number(number) => N::try_from(number).ok(),
            _ => None,
        }
        .ok_or_else(|| format!("{word} is not a number that fits").into())
    }

    pub fn numbers<N: TryFrom<u64>>(&self, words: &[&str]) -> Outcome<Vec<N>> {
        words.iter().map(|word| self.number(word)).collect()
    }

    /// For calls that consume the handle.
    pub fn take<H: Named>(&self, word: &str) -> Outcome<H> {
        let raw = H::raw_in(self.value(word)?);
        Ok(adopt(raw.ok_or(format!("{word} is of another kind"))?))
    }

    pub fn get<H: Named>(&self, word: &str) -> Outcome<ManuallyDrop<H>> {
        self.take(word).map(ManuallyDrop::new)
    }

    pub fn maybe<H: Named>(&self, word: &str) -> Outcome<Option<ManuallyDrop<H>>> {
        (word != "-").then(|| self.get(word)).transpose()
    }
}
