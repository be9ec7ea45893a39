# shellcheck shell=bash
# The base, for zips that bring their own `bootstrap`.

# A bootstrap that is a shell script talks to the Runtime API with it.
packages+=(curl)

add_runtime() { from_root /usr/bin/curl --version >/dev/null; }
