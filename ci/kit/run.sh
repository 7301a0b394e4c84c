#!/usr/bin/env bash
# The entry point of the GPU kit. It unpacks the archive beside it and runs scripts from there.
set -euo pipefail

usage() {
  cat >&2 <<'END'
Usage: run.sh demo
       run.sh test  [NAME...] [-- ARGUMENT...]
       run.sh bench [NAME...] [-- ARGUMENT...]

GPUPOOL_TEST_DEVICE  the device to run on (cuda)
GPUPOOL_KIT_LOGS     the directory for full logs (./gpupool-logs)
GPUPOOL_KIT_JOBS     how many tests run at once (half the cores)
END
  exit 2
}

readonly default_timeout_s=120 skipped_status=77 tail_lines=25

# run_script NAME: runs one script under its timeout, and prints its outcome.
run_script() {
  local script=ci/kit/$kind/$1 log=$logs/$kind-$1.log start=$SECONDS status=0 outcome timeout_s
  timeout_s=$(sed -n 's/^# timeout: //p' "$script")
  timeout --kill-after=5 "${timeout_s:-$default_timeout_s}" "$script" "${arguments[@]}" \
    </dev/null >"$log" 2>&1 || status=$?

  local details=
  case $status in
    0) outcome=ok ;;
    "$skipped_status") outcome=skip details=$(tail -n 1 "$log") ;;
    *)
      outcome=FAIL details=$(tail -n "$tail_lines" "$log" | cut -c -240)
      [ "$status" != 124 ] || outcome=TIMEOUT
      echo "$1" >>"$tree/failed"
      ;;
  esac
  [ "$kind" != bench ] || [ "$outcome" != ok ] || details=$(grep -v '^{' "$log" | tail -n "$tail_lines" || true)
  [ -z "$details" ] || details=$'\n    '${details//$'\n'/$'\n    '}
  printf '%-7s %-20s %3d s%s\n' "$outcome" "$1" $((SECONDS - start)) "$details"
}

# run_scripts NAME...: runs side by side those that allow it, and then the others one by one.
run_scripts() {
  local name alone=() most=${GPUPOOL_KIT_JOBS:-$((($(nproc) + 1) / 2))}
  for name; do
    if [ "$kind" = bench ] || grep -q '^# alone' "ci/kit/$kind/$name"; then
      alone+=("$name")
      continue
    fi
    while [ "$(jobs -pr | wc -l)" -ge "$most" ]; do wait -n || true; done
    run_script "$name" &
  done
  wait
  for name in "${alone[@]}"; do run_script "$name"; done
}

kind=${1:-}
[[ $kind =~ ^(demo|test|bench)$ ]] || usage
shift
names=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  names+=("$1")
  shift
done
arguments=("${@:2}")

logs=$(realpath -m "${GPUPOOL_KIT_LOGS:-gpupool-logs}")
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
# Python unpacks it because a bare GPU image may lack xz.
python3 -W ignore -m tarfile --extract "$(dirname "$0")/kit.tar.xz" "$tree"
cd "$tree"

export GPUPOOL_TEST_DEVICE=${GPUPOOL_TEST_DEVICE:-cuda} GPUPOOL_KIT_LOGS=$logs
export GPUPOOL_LIBRARY=$tree/build/libgpupool.so PYTHONPATH=$tree/python${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

if [ "$kind" = demo ]; then
  timeout "$default_timeout_s" examples/demo.sh "$GPUPOOL_TEST_DEVICE"
  exit
fi

shopt -s nullglob
known=(ci/kit/"$kind"/*)
known=("${known[@]##*/}")
[ ${#names[@]} -gt 0 ] || names=("${known[@]}")
for name in "${names[@]:-}"; do
  if [ ! -f "ci/kit/$kind/$name" ]; then
    echo "The kit has no $kind${name:+ named $name}. It has: ${known[*]:-none}" >&2
    exit 2
  fi
done

mkdir -p "$logs"
run_scripts "${names[@]}"
if [ "$kind" = bench ]; then
  chart=()
  if python3 -c 'import matplotlib' 2>/dev/null; then chart=(--chart "$logs/bench.png"); fi
  python3 bench/report.py "$logs"/bench-*.log --json "$logs/bench.json" "${chart[@]}"
fi
if [ -f failed ]; then
  echo "Failed on $GPUPOOL_TEST_DEVICE: $(paste -sd ' ' failed). Logs are in $logs."
  exit 1
fi
echo "Nothing failed on $GPUPOOL_TEST_DEVICE. Logs are in $logs."
