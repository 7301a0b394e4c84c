#!/bin/sh
# Usage: play.sh RUNNER..., from the root of the checkout.
# Plays the scenarios, after showing that the runner can fail.
set -eu

wrong=bindings/testdata/failing
summary="0 passed, $(grep -c '^scenario' $wrong/failing.txt) failed, 0 skipped"
if output=$("$@" $wrong) || [ "$(echo "$output" | tail -n 1)" != "$summary" ]; then
  printf '%s\nFAILED: on %s, %s should exit with 1 after "%s"\n' "$output" $wrong "$*" "$summary"
  exit 1
fi
exec "$@" bindings/scenarios
