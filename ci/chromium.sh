#!/bin/sh
# Makes sure of Chromium, for the tests of `gpupool view`, which skip without it.
set -eu

if [ -n "${GPUPOOL_CHROMIUM:-}" ] || command -v chromium >/dev/null; then
  exit
fi
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "Skipping the browser tests: install chromium, or set GPUPOOL_CHROMIUM." >&2
  exit
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends chromium >/dev/null
