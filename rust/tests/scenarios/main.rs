//! Plays the shared scenarios. `bindings/README.md` describes them.

#[path = "../common/mod.rs"]
mod common;
mod player;
mod verbs;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use player::Player;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const START: [&str; 3] = ["open - 0 0 0 -> p", "stream p -> a", "stream p -> b"];

struct Scenario {
    name: String,
    tags: Vec<String>,
    /// Each is a place and a line.
    steps: Vec<(String, String)>,
}

fn load(directory: &Path) -> Outcome<Vec<Scenario>> {
    let mut paths = fs::read_dir(directory)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Outcome<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "txt"));
    paths.sort();

    let mut scenarios = Vec::new();
    for path in paths {
        for (number, row) in (1..).zip(fs::read_to_string(&path)?.lines()) {
            let line = row.split_once('#').map_or(row, |(line, _)| line);
            match line.split_whitespace().collect::<Vec<_>>().as_slice() {
                [] => {}
                ["scenario", name, tags @ ..] => scenarios.push(Scenario {
                    name: name.to_string(),
                    tags: tags.iter().map(ToString::to_string).collect(),
                    steps: START
                        .map(|line| ("at the start".into(), line.into()))
                        .into(),
                }),
                words => {
                    let steps = &mut scenarios.last_mut().ok_or("a step comes first")?.steps;
                    steps.push((format!("{}:{number}", path.display()), words.join(" ")));
                }
            }
        }
    }
    Ok(scenarios)
}

fn play(scenario: &Scenario, directory: &Path) -> Outcome {
    let mut player = Player::new(directory);
    let played = scenario.steps.iter().try_for_each(|(place, line)| {
        let step = player.step(line);
        step.map_err(|cause| format!("{place}: {line}: {cause}").into())
    });
    played.and(player.finish())
}

fn main() -> Outcome<ExitCode> {
    // Cargo passes on whatever was meant for the other tests: flags, or a filter.
    let directory = (env::args_os().skip(1).map(PathBuf::from))
        .find(|path| path.is_dir())
        .unwrap_or("../bindings/scenarios".into());
    // It keeps the CUDA context, which each scenario's pool would otherwise make anew.
    gpupool::untyped::default_pool(&common::device())?;
    let absent = match common::device().starts_with("cuda") {
        true => "host",
        false => "cuda",
    };
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for scenario in load(&directory)? {
        if scenario.tags.iter().any(|tag| tag == absent) {
            println!("skipped {}: it needs a {absent} device", scenario.name);
            skipped += 1;
        } else if let Err(problem) = play(&scenario, &directory) {
            println!("FAILED {}: {problem}", scenario.name);
            failed += 1;
        } else {
            passed += 1;
        }
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(u8::from(failed > 0 || passed == 0).into())
}
