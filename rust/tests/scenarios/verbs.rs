//! The verbs of the scenarios, by what they act on.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the scenarios keep each call's rules"
)]

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, process, slice};

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use gpupool::untyped::*;
use gpupool::{Argument, Handle, Refused};

use crate::Outcome;
use crate::common::{self, Stall};
use crate::player::{Player, Value};

type Results = Outcome<Vec<Value>>;

const ELEMENT: usize = size_of::<u32>();

macro_rules! results {
    ($($result:expr),*) => { vec![$(Value::from($result)),*] };
}

fn each(results: impl IntoIterator<Item = impl Into<Value>>) -> Vec<Value> {
    results.into_iter().map(Into::into).collect()
}

macro_rules! nothing {
    ($call:expr) => {{
        let () = $call;
        Vec::new()
    }};
}

/// Leaves the handle to the name that still stands for it.
fn still_named(refused: Refused<impl Handle>) -> gpupool::Error {
    refused.value.into_raw();
    refused.error
}

fn memory(word: &str) -> Memory {
    match word {
        "pinned" => Memory::Pinned,
        _ => Memory::Device,
    }
}

fn placed(word: &str) -> BufferOptions {
    BufferOptions::new().memory(memory(word))
}

fn recording() -> PathBuf {
    env::temp_dir().join(format!("gpupool-rust-{}.csv", process::id()))
}

fn unknown() -> Results {
    Err("no verb has this form".into())
}

impl Player {
    pub fn perform(&mut self, line: &str) -> Results {
        Ok(match *line.split(' ').collect::<Vec<_>>() {
            ["open", device, limit, staging_limit, pinned_limit] => {
                let device = if device == "-" {
                    &common::device()
                } else {
                    device
                };
                let options = PoolOptions::new()
                    .limit(self.number(limit)?)
                    .staging_limit(self.number(staging_limit)?)
                    .pinned_limit(self.number(pinned_limit)?);
                results![Pool::open_with(device, &options)?]
            }
            ["default"] => results![default_pool(&common::device())?],
            ["retire", "-"] => {
                let device = default_pool(&common::device())?.info()?.device;
                nothing!(close_default_pool(&device)?)
            }
            ["retire", device] => nothing!(close_default_pool(device)?),
            ["size", text] => results![parse_size(text)?],
            ["close", any] => nothing!(self.value(any)?.close()?),
            ["discard", any] => nothing!(self.value(any)?.discard()?),
            ["stall", stream] => {
                self.stall = Some(Stall::new(&*self.get(stream)?)?);
                Vec::new()
            }
            ["resume"] => nothing!(self.resume()?),
            ["callbacks", count] => nothing!(self.callbacks.expect(self.number(count)?)?),
            ["check", a, operator, b] => nothing!(self.check(a, operator, b)?),
            [verb, subject, ref rest @ ..] => self.dispatch(verb, subject, rest)?,
            _ => unknown()?,
        })
    }

    fn dispatch(&self, verb: &str, name: &str, rest: &[&str]) -> Results {
        match self.value(name)? {
            Value::Pool(_) => self.on_pool(&*self.get(name)?, verb, rest),
            Value::Stream(_) => self.on_stream(&*self.get(name)?, verb, rest),
            Value::Buffer(_) => self.on_buffer(name, verb, rest),
            Value::Guard(_) => self.on_guard(name, verb, rest),
            Value::Arena(_) => self.on_arena(&*self.get(name)?, verb, rest),
            Value::Framework(_) => self.on_framework(&*self.get(name)?, verb, rest),
            Value::Partitioned(_) => self.on_partitioned(&*self.get(name)?, verb, rest),
            Value::Fence(_) => self.on_fence(&*self.get(name)?, verb, rest),
            Value::Scope(_) => self.on_scope(&*self.get(name)?, verb, rest),
            Value::Transaction(_) => self.on_transaction(&mut *self.get(name)?, verb, rest),
            Value::Module(_) => self.on_module(&*self.get(name)?, verb, rest),
            Value::Kernel(_) => self.on_kernel(&*self.get(name)?, verb, rest),
            _ => unknown(),
        }
    }

    fn check(&self, a: &str, operator: &str, b: &str) -> Outcome {
        let (a, b): (u64, u64) = (self.number(a)?, self.number(b)?);
        let holds = match operator {
            "==" => a == b,
            "!=" => a != b,
            "<=" => a <= b,
            "%" => a.is_multiple_of(b),
            _ => return Err("there is no such operator".into()),
        };
        Ok(holds.then_some(()).ok_or(format!("they are {a} and {b}"))?)
    }

    fn ranges(&self, words: &[&str]) -> Outcome<Vec<Range>> {
        let numbers = self.numbers(words)?;
        let range = |&[offset, count]: &[usize; 2]| Range { offset, count };
        Ok(numbers.as_chunks().0.iter().map(range).collect())
    }

    fn on_pool(&self, pool: &Pool, verb: &str, rest: &[&str]) -> Results {
        let callbacks = self.callbacks.clone();
        Ok(match (verb, rest) {
            ("info", []) => pool.info().map(|i| results![i.limit, i.page_bytes])?,
            ("stats", []) => pool.stats().map(|s| {
                results![
                    s.live_bytes,
                    s.peak_live_bytes,
                    s.reserved_bytes,
                    s.pinned_live_bytes
                ]
            })?,
            ("available", []) => results![pool.available()?],
            ("report", [text]) => results![pool.report()?.contains(text)],
            ("record", []) => nothing!(pool.start_recording(&recording().to_string_lossy())?),
            ("recorded", []) => {
                pool.stop_recording()?;
                let trace = fs::read_to_string(recording())?;
                fs::remove_file(recording())?;
                results![trace.lines().count()]
            }
            ("limit", [bytes]) => nothing!(pool.set_limit(self.number(bytes)?)?),
            ("trim", []) => nothing!(pool.trim()?),
            ("reset", []) => nothing!(pool.reset_peaks()?),
            ("pressure", [buffer]) => {
                let buffer = self.value(buffer)?;
                results![pool.on_pressure(move |_| {
                    buffer.close().unwrap();
                    callbacks.count(Ok(()));
                })?]
            }
            ("stream", []) => results![pool.new_stream()?],
            ("stream", &[handle, lasting]) => {
                results![unsafe { pool.wrap_stream(self.number(handle)?, lasting == "1") }?]
            }
            ("alloc", [count, stream, memory]) => {
                let (count, stream) = (self.number(count)?, self.maybe(stream)?);
                results![pool.alloc_untyped(count, ELEMENT, stream.as_deref(), &placed(memory))?]
            }
            ("split", [count, stream, memory, ranges @ ..]) => {
                results![pool.alloc_partitioned_untyped(
                    self.number(count)?,
                    ELEMENT,
                    &self.ranges(ranges)?,
                    self.maybe(stream)?.as_deref(),
                    &placed(memory),
                )?]
            }
            ("wrap", [ptr, count, stream]) => results![unsafe {
                pool.wrap_untyped(
                    self.number(ptr)?,
                    self.number(count)?,
                    ELEMENT,
                    self.maybe(stream)?.as_deref(),
                    &BufferOptions::new(),
                    Some(Box::new(move |outcome| callbacks.count(outcome))),
                )
            }?],
            ("scope", [stream]) => results![pool.scope(&*self.get(stream)?)?],
            ("arena", [bytes, place]) => {
                let options = ArenaOptions::new().memory(memory(place));
                results![pool.arena_with(self.number(bytes)?, &options)?]
            }
            ("stage", &[stream, mapped]) => {
                let options = StageOptions::new().mapped(mapped == "1");
                results![pool.stage_with(&*self.get(stream)?, &options)?]
            }
            ("framework", ["-"]) => results![pool.new_framework("")?],
            ("framework", [name]) => results![pool.new_framework(name)?],
            ("module", [file]) => {
                results![pool.load_module(&fs::read(self.directory.join(file))?)?]
            }
            (_, [stream, rest @ ..]) => {
                self.on_blocks(pool, self.maybe(stream)?.as_deref(), verb, rest)?
            }
            _ => unknown()?,
        })
    }

    fn on_blocks(
        &self,
        pool: &Pool,
        stream: Option<&Stream>,
        verb: &str,
        rest: &[&str],
    ) -> Results {
        let (sizes, ptrs) = (self.numbers::<usize>(rest)?, self.numbers::<Ptr>(rest)?);
        Ok(match (verb, stream, rest.len()) {
            ("raw", _, 1) => results![pool.alloc_raw(sizes[0], stream)?],
            ("raw", _, count) => {
                let mut ptrs = vec![0; count];
                pool.alloc_raw_batch(&sizes, stream, &mut ptrs)?;
                each(ptrs)
            }
            ("aligned", _, 2) => results![pool.alloc_raw_aligned(sizes[0], sizes[1], stream)?],
            ("use", Some(stream), 1) => nothing!(unsafe { pool.record_use(ptrs[0], stream) }?),
            ("free", _, 1) => nothing!(unsafe { pool.free_raw(ptrs[0], stream) }?),
            ("free", _, _) => nothing!(unsafe { pool.free_raw_batch(&ptrs, stream) }?),
            _ => unknown()?,
        })
    }

    fn on_framework(&self, framework: &Framework, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("raw", [bytes]) => results![framework.alloc_streamless(self.number(bytes)?)?],
            ("raw", &[bytes, handle, lasting]) => {
                let (bytes, handle) = (self.number(bytes)?, self.number(handle)?);
                results![unsafe { framework.alloc(bytes, handle, lasting == "1") }?]
            }
            ("use", &[ptr, user, handle, lasting]) => {
                let (ptr, user, handle) =
                    (self.number(ptr)?, self.get(user)?, self.number(handle)?);
                nothing!(unsafe { framework.record_use(ptr, &user, handle, lasting == "1") }?)
            }
            ("free", [ptr]) => nothing!(unsafe { framework.free(self.number(ptr)?) }?),
            ("pin", [bytes]) => results![framework.alloc_pinned(self.number(bytes)?)?],
            ("unpin", []) => nothing!(framework.trim_pinned()?),
            ("later", [ptr]) => nothing!(unsafe { framework.free_later(self.number(ptr)?) }?),
            ("cap", [bytes]) => nothing!(framework.set_limit(self.number(bytes)?)?),
            ("capture", []) => nothing!(framework.begin_capture()?),
            ("captured", []) => nothing!(framework.end_capture()?),
            _ => unknown()?,
        })
    }

    fn on_stream(&self, stream: &Stream, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("info", []) => results![stream.handle()?],
            ("stats", []) => {
                let stats = stream.stats()?;
                results![stats.live_bytes, stats.peak_live_bytes]
            }
            ("sync", []) => nothing!(stream.synchronize()?),
            ("fence", []) => results![stream.fence()?],
            ("wait", [fence]) => nothing!(stream.wait(&*self.get(fence)?)?),
            ("guard", words) => {
                let to_use = |&[how, name]: &[&str; 2]| {
                    let (buffer, write) = (self.get::<Buffer>(name)?.key(), how == "write");
                    Ok(Use { buffer, write })
                };
                let uses: Vec<_> = words
                    .as_chunks()
                    .0
                    .iter()
                    .map(to_use)
                    .collect::<Outcome<_>>()?;
                let mut views = vec![View::default(); uses.len()];
                let guard = results![stream.guard_untyped(&uses, &mut views)?];
                [guard, each(views.iter().map(|view| view.ptr))].concat()
            }
            _ => unknown()?,
        })
    }

    fn on_buffer(&self, name: &str, verb: &str, rest: &[&str]) -> Results {
        let buffer = self.get::<Buffer>(name)?;
        let owned = || self.take::<Buffer>(name);
        Ok(match (verb, rest) {
            ("info", []) => {
                let info = buffer.info()?;
                results![
                    info.count,
                    info.offset,
                    info.memory == Memory::Pinned,
                    info.id
                ]
            }
            ("sync", []) => nothing!(buffer.synchronize()?),
            ("shares", [other]) => results![buffer.shares_allocation(&*self.get(other)?)?],
            ("read", ["-"]) => results![buffer.read_blocking()?],
            ("write", ["-"]) => results![buffer.write_blocking()?],
            ("consume", ["-"]) => results![owned()?.into_read_blocking().map_err(still_named)?],
            ("split", ranges) => {
                let ranges = self.ranges(ranges)?;
                each(owned()?.partition(&ranges).map_err(still_named)?)
            }
            ("download", [offset, count]) => {
                let mut values = vec![0u32; self.number(count)?];
                buffer.download(cast_slice_mut(&mut values), self.number(offset)?)?;
                each(values)
            }
            ("consume", [stream]) => {
                let stream = self.get(stream)?;
                results![owned()?.into_read(&stream).map_err(still_named)?]
            }
            (_, [stream, rest @ ..]) => self.in_order(&buffer, &*self.get(stream)?, verb, rest)?,
            _ => unknown()?,
        })
    }

    fn in_order(&self, buffer: &Buffer, stream: &Stream, verb: &str, rest: &[&str]) -> Results {
        let n = |word| self.number::<usize>(word);
        Ok(match (verb, rest) {
            ("read", []) => results![buffer.read(stream)?],
            ("write", []) => results![buffer.write(stream)?],
            ("upload", [offset, values @ ..]) => {
                nothing!(buffer.upload(
                    cast_slice(&self.numbers::<u32>(values)?),
                    stream,
                    n(offset)?
                )?)
            }
            ("fill", [value]) => {
                nothing!(buffer.fill(bytes_of(&self.number::<u32>(value)?), stream)?)
            }
            ("fill", [value, offset, count]) => {
                let value = self.number::<u32>(value)?;
                nothing!(buffer.fill_range(bytes_of(&value), stream, n(offset)?, n(count)?)?)
            }
            ("copy", [source]) => nothing!(buffer.copy_from(&*self.get(source)?, stream)?),
            ("copy", [source, to, from, count]) => {
                let source = self.get(source)?;
                nothing!(buffer.copy_range(&source, stream, n(to)?, n(from)?, n(count)?)?)
            }
            _ => unknown()?,
        })
    }

    fn on_guard(&self, name: &str, verb: &str, rest: &[&str]) -> Results {
        let guard = self.get::<Guard>(name)?;
        let owned = || self.take::<Guard>(name);
        Ok(match (verb, rest) {
            ("info", []) => results![guard.ptr()?, guard.bytes()?],
            ("export", ["-"]) => results![guard.export_to_host()?],
            ("export", [consumer]) => results![unsafe { guard.export(self.number(consumer)?) }?],
            ("release", ["-"]) => {
                nothing!(unsafe { owned()?.release_synchronized() }.map_err(still_named)?)
            }
            ("release", [fence]) => {
                let fence = self.get(fence)?;
                nothing!(unsafe { owned()?.release_at(&fence) }.map_err(still_named)?)
            }
            ("peek", [count]) => {
                each(unsafe { on_host(guard.host_ptr()?, self.number(count)?) }.to_vec())
            }
            ("poke", values) => {
                let host = unsafe { on_host(guard.host_ptr()?, values.len()) };
                host.copy_from_slice(&self.numbers(values)?);
                Vec::new()
            }
            _ => unknown()?,
        })
    }

    fn on_arena(&self, arena: &Arena, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("info", []) => arena.info().map(|i| {
                results![
                    i.capacity_bytes,
                    i.used_bytes,
                    i.largest_free_bytes,
                    i.buffers
                ]
            })?,
            ("alloc", &[count, access]) => {
                let access = match access {
                    "read" => Access::Read,
                    "write" => Access::Write,
                    _ => Access::ReadWrite,
                };
                results![arena.alloc_untyped(self.number(count)?, ELEMENT, access)?]
            }
            ("get", [id]) => results![arena.get_untyped(self.number(id)?)?],
            ("free", [id]) => nothing!(arena.free(self.number(id)?)?),
            ("defrag", [stream]) => nothing!(arena.defrag(&*self.get(stream)?)?),
            ("resize", [stream, bytes]) => {
                nothing!(arena.resize(self.number(bytes)?, &*self.get(stream)?)?)
            }
            _ => unknown()?,
        })
    }

    fn on_partitioned(&self, whole: &Partitioned, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("info", []) => results![whole.count()?],
            ("get", [index]) => results![whole.part(self.number(index)?)?],
            ("read", ["-"]) => results![whole.read_blocking()?],
            ("write", ["-"]) => results![whole.write_blocking()?],
            ("read", [stream]) => results![whole.read(&*self.get(stream)?)?],
            ("write", [stream]) => results![whole.write(&*self.get(stream)?)?],
            _ => unknown()?,
        })
    }

    fn on_fence(&self, fence: &Fence, verb: &str, rest: &[&str]) -> Results {
        let callbacks = self.callbacks.clone();
        Ok(match (verb, rest) {
            ("info", []) => results![fence.done()?],
            ("wait", [time]) => nothing!(fence.wait(time.parse().ok().map(Duration::from_millis))?),
            ("notify", []) => nothing!(fence.notify(move |outcome| callbacks.count(outcome))?),
            _ => unknown()?,
        })
    }

    fn on_scope(&self, scope: &Scope, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("label", [label]) => nothing!(scope.set_label(label)?),
            ("scope", []) => results![scope.scope()?],
            ("alloc", [count, memory]) => {
                results![scope.alloc_untyped(self.number(count)?, ELEMENT, &placed(memory))?]
            }
            _ => unknown()?,
        })
    }

    fn on_transaction(&self, staging: &mut Transaction, verb: &str, rest: &[&str]) -> Results {
        Ok(match (verb, rest) {
            ("flush", []) => nothing!(staging.flush()?),
            ("put", [align, values @ ..]) => {
                let values = self.numbers::<u32>(values)?;
                results![staging.put_untyped(cast_slice(&values), self.number(align)?)?]
            }
            ("claim", [align, values @ ..]) => {
                let pair = staging.alloc_untyped(values.len() * ELEMENT, self.number(align)?)?;
                unsafe { on_host(pair.host, values.len()) }.copy_from_slice(&self.numbers(values)?);
                results![pair.device]
            }
            _ => unknown()?,
        })
    }

    fn on_module(&self, module: &Module, verb: &str, rest: &[&str]) -> Results {
        match (verb, rest) {
            ("kernel", [name]) => Ok(results![module.kernel(name)?]),
            _ => unknown(),
        }
    }

    fn on_kernel(&self, kernel: &Kernel, verb: &str, rest: &[&str]) -> Results {
        let ("launch", [stream, grid, block, words @ ..]) = (verb, rest) else {
            return unknown();
        };
        let (grid, block): (usize, usize) = (self.number(grid)?, self.number(block)?);
        let args = words.as_chunks().0.iter().map(|pair| self.argument(pair));
        let (stream, args) = (self.get(stream)?, args.collect::<Outcome<Vec<_>>>()?);
        unsafe { kernel.launch_with_untyped(&stream, grid.into(), block.into(), 0, &args) }?;
        Ok(Vec::new())
    }

    fn argument(&self, &[kind, word]: &[&str; 2]) -> Outcome<Arg> {
        let buffer = |kind| {
            let buffer = self.get::<Buffer>(word)?.key();
            Ok(Arg {
                kind,
                buffer,
                ..0.to_arg()
            })
        };
        match kind {
            "read" => buffer(ArgKind::Read),
            "write" => buffer(ArgKind::Write),
            "int" => Ok(self.number::<u64>(word)?.to_arg()),
            _ => Ok(word.parse::<f32>()?.to_arg()),
        }
    }
}

unsafe fn on_host<'a>(address: Ptr, count: usize) -> &'a mut [u32] {
    match count {
        0 => &mut [],
        _ => unsafe { slice::from_raw_parts_mut(address as *mut u32, count) },
    }
}
