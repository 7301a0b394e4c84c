//! The crate in a process: loading, exit, fork and signals. Each case runs this program again.

mod common;

use std::error::Error;
use std::process::{self, Command, Output, Stdio};
use std::sync::mpsc;
use std::{env, fs, mem, thread};

use gpupool::ErrorKind::{Forked, Library};
use gpupool::Pool;

use common::{assert_fails, start};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let argument = env::args().nth(1).unwrap_or_default();
    match argument.strip_prefix("--role=") {
        Some("load") => load(),
        Some("return") => abandon_everything(),
        Some("exit") => abandon_everything().map(|()| process::exit(0)),
        Some("fork") => fork_before_and_after_loading(),
        Some("threads") => threads_come_and_go(),
        Some("quiesce") => quiesce(),
        _ => run_all(),
    }
}

fn run_all() -> Outcome {
    a_bad_library_gets_advice()?;
    for role in ["fork", "threads", "quiesce"] {
        assert_quiet(role, child(role)?.output()?);
    }
    // Several at once, as a CUDA context is slow to make.
    for _ in 0..10 {
        let roles = ["return", "exit"].repeat(5);
        let children = roles.iter().map(|role| Ok(child(role)?.spawn()?));
        for (role, child) in roles.iter().zip(children.collect::<Outcome<Vec<_>>>()?) {
            assert_quiet(role, child.wait_with_output()?);
        }
    }
    println!("loading, fork, threads, quiescing and 100 exits passed");
    Ok(())
}

fn child(role: &str) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg(format!("--role={role}"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok(command)
}

fn assert_quiet(role: &str, output: Output) {
    let quiet = output.stdout.is_empty() && output.stderr.is_empty();
    assert!(output.status.success() && quiet, "{role}: {output:?}");
}

fn a_bad_library_gets_advice() -> Outcome {
    let directory = env::temp_dir().join(format!("gpupool-rust-{}", process::id()));
    fs::create_dir_all(&directory)?;
    let ours = gpupool::sys::GPUPOOL_ABI_VERSION;
    for (version, cause) in [
        (None, "No such file"),
        (Some(999), "has ABI version 999"),
        (Some(ours), "undefined symbol: gpupool_"),
    ] {
        let (source, library) = (directory.join("stub.c"), directory.join("stub.so"));
        if let Some(version) = version {
            fs::write(
                &source,
                format!("int gpupool_abi_version(void) {{ return {version}; }}"),
            )?;
            let mut cc = Command::new("cc");
            assert!(
                cc.args(["-shared", "-o"])
                    .args([&library, &source])
                    .status()?
                    .success()
            );
        }
        let output = child("load")?.env("GPUPOOL_LIBRARY", library).output()?;
        let message = String::from_utf8_lossy(&output.stdout);
        assert!(
            message.contains(cause) && message.contains("make lib"),
            "{output:?}"
        );
    }
    Ok(fs::remove_dir_all(directory)?)
}

fn load() -> Outcome {
    let error = Pool::open("host").err().ok_or("it loaded")?;
    assert_eq!(error.kind(), Library);
    println!("{error}");
    Ok(())
}

fn abandon_everything() -> Outcome {
    let (pool, a, b) = start()?;
    let mut x = pool.alloc_from(&[1u8; 1 << 16], &a)?;
    for _ in 0..20 {
        x.fill(2, &b)?;
        b.enqueue(thread::yield_now)?;
        b.fence()?.notify(drop)?;
    }
    mem::forget((x.write(&a)?, pool.stage(&a)?));
    mem::forget((x, a, b));
    thread::spawn(move || while pool.alloc::<u8>(100, None).is_ok() {});
    Ok(())
}

fn in_fork(work: impl FnOnce() -> Outcome) {
    // SAFETY: the child leaves by `_exit`, and glibc's allocator survives a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            libc::_exit(
                work()
                    .inspect_err(|error| eprintln!("{error}"))
                    .is_err()
                    .into(),
            );
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
}

fn fork_before_and_after_loading() -> Outcome {
    in_fork(|| Ok(start()?.0.alloc::<u8>(1, None)?.close()?));

    let (pool, a, _) = start()?;
    let mut x = Some(pool.alloc_from(&[1u32, 2], &a)?);
    in_fork(|| {
        assert_fails(pool.stats(), Forked, "spawn");
        assert_fails(a.enqueue(|| ()), Forked, "spawn");
        drop(x.take());
        Ok(pool.clone().close()?)
    });
    assert_eq!(x.ok_or("the child took it")?.to_vec()?, [1, 2]);
    Ok(())
}

/// Go signals the threads that call it, on the small stacks that Rust gives them for that.
fn threads_come_and_go() -> Outcome {
    let (pool, ..) = start()?;
    let make_garbage = || (0..500).try_for_each(|_| pool.new_stream()?.fence()?.wait(None));
    for _ in 0..8 {
        thread::scope(|threads| {
            for _ in 0..8 {
                threads.spawn(|| make_garbage().unwrap());
            }
        });
    }
    Ok(())
}

fn quiesce() -> Outcome {
    let (_, a, _) = start()?;
    let (sender, called) = mpsc::channel();
    gpupool::quiesce()?;
    a.enqueue(move || sender.send(()).unwrap())?;
    a.synchronize()?;
    assert!(called.try_recv().is_err());
    Ok(())
}
