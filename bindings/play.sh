#!/bin/sh
# Usage: play.sh RUNNER..., from the root of the checkout.
# Plays the scenarios, after showing that the runner can fail. WAYS is how often it plays each.
set -eu

wrong=$PWD/bindings/testdata/failing
summary="0 passed, $((${WAYS:-1} * $(grep -c '^scenario' "$wrong/failing.txt"))) failed, 0 skipped"
if output=$("$@" "$wrong" 2>&1) || ! echo "$output" | grep -qxF "$summary"; then
  printf '%s\nFAILED: on %s, %s should exit with 1 after "%s"\n' "$output" "$wrong" "$*" "$summary"
  exit 1
fi
exec "$@" "$PWD/bindings/scenarios"
