#!/usr/bin/env bash
# Runs each test here in a process of its own, side by side: an allocator is installed once and for
# all. Arguments choose the tests, as for pytest.
set -uo pipefail

if [[ ${GPUPOOL_TEST_DEVICE:-host} != cuda* ]]; then
  echo "needs a GPU: set GPUPOOL_TEST_DEVICE=cuda"
  exit 77
fi

export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
export TORCHINDUCTOR_COMPILE_THREADS=1
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export logs

# A failure is printed at once, in case the whole run is cut short.
run_test() {
  local log=$logs/$BASHPID start=$SECONDS outcome=ok
  if ! timeout --kill-after=3 100 python3 -m pytest -q -rs -s --tb=short -p no:cacheprovider \
    -o faulthandler_timeout=90 "$1" >"$log" 2>&1; then
    outcome=FAILED
    echo "$1" >>"$logs/failed"
  elif grep -q '^SKIPPED' "$log"; then
    outcome=skipped
  else
    : >"$log"
  fi
  printf '%-7s %3d s  %s\n%s' $outcome $((SECONDS - start)) "$1" "$(cat "$log")" | sed '$a\'
}
export -f run_test

[ $# -gt 0 ] || set -- "$(dirname "$0")"
if ! tests=$(python3 -m pytest --collect-only -q -p no:cacheprovider "$@"); then
  echo "$tests"
  exit 1
fi
# The driver makes one context at a time, so more processes than this only queue.
grep :: <<<"$tests" | xargs -d '\n' -n 1 -P 10 bash -c 'run_test "$1"' -
if [ -f "$logs/failed" ]; then
  echo "These failed:"
  cat "$logs/failed"
  exit 1
fi
