//! Uses the crate generated from the fixture.

use std::sync::mpsc::{self, TryRecvError::Disconnected};
use std::time::{Duration, Instant};

use gpupool::*;

fn counter(start: usize) -> Result<Counter> {
    Counter::open_with("c", &CounterOptions::new().start(start))
}

fn add(amount: usize) -> Step {
    Step {
        amount,
        ..Step::default()
    }
}

#[test]
fn a_method_added_in_go_alone() -> Result<()> {
    assert_eq!(counter(21)?.twice_over()?, 42);
    Ok(())
}

#[test]
fn options_structs_and_text() -> Result<()> {
    let c = Counter::open_with("zä", &CounterOptions::new().start(300).suffix("hler"))?;
    let info = c.info()?;
    assert_eq!(
        (info.name.as_str(), info.total, info.self_),
        ("zähler", 300, c.key())
    );
    assert_eq!(c.repeat("ab")?, "ab".repeat(300));
    assert_eq!(
        Counter::open(&"é".repeat(200))?.info()?.name,
        "é".repeat(127)
    );
    Ok(())
}

#[test]
fn slices_and_several_results() -> Result<()> {
    let (c, three) = (counter(1)?, counter(3)?);
    let mut totals = [0; 2];
    c.apply_all(&[add(1), add(3)], &mut totals)?;
    assert_eq!(totals, [2, 5]);
    c.apply(Step {
        kind: StepKind::Times,
        amount: 0,
        other: three.key(),
    })?;
    assert_eq!(c.divide(2)?, (7.5, false));
    let mut shifted = [0; 2];
    three.shift(b"ab", &mut shifted)?;
    assert_eq!(&shifted, b"de");
    Ok(())
}

#[test]
fn durations() -> Result<()> {
    let c = counter(0)?;
    assert_eq!(c.nanoseconds(Duration::from_millis(1500))?, 1_500_000_000);
    assert_eq!(
        [c.nanoseconds(None)?, c.nanoseconds(Duration::MAX)?],
        [-1, -1]
    );
    Ok(())
}

#[test]
fn a_panic_in_go_becomes_an_error() -> Result<()> {
    let error = counter(0)?.divide(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Internal);
    assert!(error.to_string().contains("divide by zero"));
    Ok(())
}

#[test]
fn ownership() -> Result<()> {
    let before = live()?;
    let (first, kept) = (counter(5)?, counter(0)?);
    let stale = first.clone();
    let second = first.successor(&kept)?;
    drop(kept);
    assert_eq!((second.total()?, live()?), (5, before + 2));
    assert_eq!(
        stale.successor(None).unwrap_err().error.kind(),
        ErrorKind::InvalidHandle
    );
    drop(second);
    discard(counter(0)?)?;
    assert_eq!(live()?, before);
    Ok(())
}

#[test]
fn callbacks_run_and_are_dropped() -> Result<()> {
    let c = counter(0)?;
    let (sender, totals) = mpsc::channel();
    let [watched, probed, skipped] = [sender.clone(), sender.clone(), sender];
    let watch = c.watch(move |total| watched.send(total).unwrap())?;
    c.apply_all(&[add(2); 2], &mut [0; 2])?;
    drop(watch);
    c.apply(add(1))?;
    c.probe(None)?;
    c.probe(Some(Box::new(move |outcome| {
        probed.send(outcome.map_or(0, |()| 9)).unwrap()
    })))?;
    c.skip(move || skipped.send(0).unwrap())?;
    assert_eq!(totals.try_iter().collect::<Vec<_>>(), [2, 4, 9]);

    let start = Instant::now();
    while totals.try_recv() != Err(Disconnected) {
        assert!(
            start.elapsed() < Duration::from_secs(10),
            "a closure has leaked"
        );
        collect()?;
    }
    Ok(())
}
