# shellcheck shell=bash disable=SC2154 # $recipe, $root and $work come from runtimes/build
# Debian's Python, with AWS's runtime interface client and boto3.

packages+=(python3.13)
parts+=(python3-pip-whl)

add_runtime() {
    local library=$root/usr/lib/python3.13 name pip=("$work"/parts/usr/share/python-wheels/pip-*.whl)
    # It only hooks up Ubuntu's crash reporter, and every start would look for that.
    rm "$library/sitecustomize.py"
    from_root /usr/bin/python3.13 -I "${pip[0]}/pip" install --quiet --disable-pip-version-check --root-user-action ignore \
        --require-hashes --only-binary :all: --no-compile --target "$root/var/runtime" --requirement "$recipe/requirements.txt" >&2 ||
        fail "cannot install the packages in $recipe/requirements.txt" "check that pip can reach its index"
    # The scripts there name the folder of this build.
    rm -rf "${root:?}/var/runtime/bin"
    cp "$recipe/start.py" "$root/var/runtime"
    for name in python python3 python3.13; do ln -s ../../../usr/bin/python3.13 "$root/var/lang/bin/$name"; done
    ln -s python3.13 "$root/usr/bin/python3"
    # The root is read-only, so Python cannot keep what it compiles. Unchecked files also save it a look at each source.
    from_root /usr/bin/python3.13 -I -m compileall -q -f -s "$root" -p / --invalidation-mode unchecked-hash "$library" "$root/var/runtime" >&2
}
