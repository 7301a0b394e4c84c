#!/bin/sh
# Runs pytest so that its log names every test, and a hang prints its stacks.
exec python3 -m pytest -v -rfEs -p no:cacheprovider -o faulthandler_timeout=60 "$@"
