#!/bin/sh
# Usage: test.sh wheel|git|c|go, from the root of the checkout.
# Installs one kind of package outside the checkout, and runs an example on it with an empty environment.
set -eu
unset GPUPOOL_LIBRARY PYTHONPATH LD_LIBRARY_PATH

checkout=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"

# expect STATUS TEXT COMMAND...
expect() {
  wanted=$1 text=$2 status=0
  shift 2
  env -i "$@" >output 2>&1 || status=$?
  if [ "$status" != "$wanted" ] || ! grep -q "$text" output; then
    cat output
    echo "FAILED: $* should end with status $wanted and print \"$text\"; its status was $status"
    exit 1
  fi
}

expect_success() { expect 0 '^1 2 3 4 on ' "$@"; }

replace_with_another_abi() {
  echo 'unsigned gpupool_abi_version(void) { return 999; }' | "${CC:-cc}" -shared -fPIC -xc - -o "$1"
}

# Makes ./repository a git repository of the checkout as it is now, committed or not.
snapshot() {
  git init --quiet repository
  git -C repository --work-tree "$checkout" add --all
  git -C repository -c user.name=test -c user.email=test@example.invalid commit --quiet --message snapshot
  git -C repository checkout --quiet -- .
}

install_and_run_python() {
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet --disable-pip-version-check "$@"
  cp "$checkout/dist/examples/example.py" .
  expect_success venv/bin/python example.py
  expect_success GPUPOOL_BINDING=native venv/bin/python example.py
}

test_wheel() {
  install_and_run_python --no-index "$checkout"/build/dist/gpupool-*.whl
  library=$(echo venv/lib/python*/site-packages/gpupool/libgpupool.so)
  rm "$library"
  expect 1 'Cannot load the gpupool library.*Reinstall' venv/bin/python example.py
  replace_with_another_abi "$library"
  expect 1 'has ABI version 999.*Reinstall' venv/bin/python example.py
}

test_git() {
  snapshot
  install_and_run_python "git+file://$outside/repository"
  rm -rf repository
  expect_success venv/bin/python example.py
}

test_c() {
  tar --extract --file "$checkout"/build/dist/gpupool-*-linux-*.tar.gz --strip-components 1
  # shellcheck disable=SC2046 # the flags are separate words
  "${CC:-cc}" -std=c99 -Wall -Wextra -Werror share/gpupool/example.c -o example \
    $(pkg-config --cflags --libs "$outside/lib/pkgconfig/gpupool.pc") -Wl,-z,lazy
  expect_success ./example
  replace_with_another_abi lib/libgpupool.so
  expect 1 'has ABI version 999.*rebuild' ./example
}

test_go() {
  snapshot
  mkdir user
  cp "$checkout/dist/examples/go/main.go" user
  module=github.com/gpupool/gpupool
  printf 'module example\n\nrequire %s v0.0.0\n\nreplace %s => ../repository\n' $module $module >user/go.mod
  CGO_ENABLED=0 "${GO:-go}" build -C user -mod=mod -o ../example
  expect_success ./example
}

"test_$1"
echo "The $1 package installs and runs."
