#!/bin/sh
# Usage: play.sh RUNNER..., from the root of the checkout.
# Plays the scenarios, after showing that the runner can fail. WAYS is how often it plays each.
set -eu

wrong=$PWD/bindings/testdata/failing
summary="0 passed, $((${WAYS:-1} * $(grep -c '^scenario' "$wrong/failing.txt"))) failed, 0 skipped"
remarks=$(mktemp) # such as Cargo's, that the test failed
if output=$("$@" "$wrong" 2>"$remarks") || [ "$(echo "$output" | tail -n 1)" != "$summary" ]; then
  cat "$remarks"
  rm "$remarks"
  printf '%s\nFAILED: on %s, %s should exit with 1 after "%s"\n' "$output" "$wrong" "$*" "$summary"
  exit 1
fi
rm "$remarks"
exec "$@" "$PWD/bindings/scenarios"
