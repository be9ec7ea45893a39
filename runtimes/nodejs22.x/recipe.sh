# shellcheck shell=bash disable=SC2154 # $recipe, $root and $work come from runtimes/build
# conda-forge's Node.js, since Debian 13 has only version 20, with AWS's runtime interface client.

# Installs the packages of conda.txt in $work/node, as if that were /var/lang.
fetch_node() {
    local specs spec hash
    mapfile -t specs < <(awk '!/^#/ { print $1 }' "$recipe/conda.txt")
    micromamba create --yes --quiet --prefix "$work/node" --relocate-prefix /var/lang --always-copy --no-deps \
        --override-channels --channel conda-forge "${specs[@]}" >&2 ||
        fail "cannot install the packages in $recipe/conda.txt" "check that micromamba can reach conda-forge"
    grep -v '^#' "$recipe/conda.txt" | while read -r spec hash; do
        grep -q "\"sha256\": \"$hash\"" "$work/node/conda-meta/${spec//=/-}.json" ||
            fail "$spec does not have the hash in $recipe/conda.txt" "check micromamba's mirror"
    done
}

# Unpacks each package of npm.txt into a folder of its name. None of their scripts runs.
fetch_client() (
    cd "$work" || exit
    grep -v '^#' "$recipe/npm.txt" | while read -r spec hash; do
        file=$(from_root /var/lang/bin/node node/lib/node_modules/npm/bin/npm-cli.js pack --loglevel error --no-update-notifier "$spec") ||
            fail "cannot download $spec" "check that npm can reach its registry"
        sha256sum --check --status <<<"$hash  $file" || fail "$spec does not have the hash in $recipe/npm.txt" "check npm's registry"
        tar -xf "$file" --strip-components 1 --one-top-level="${spec%@*}"
    done
)

# The client's own scripts configure and build all of curl, which takes minutes, autoconf and cmake.
# This compiles the same sources in seconds.
build_addon() (
    local flags=(-c -w -O1 -fPIC -fvisibility=hidden -ffunction-sections -DNDEBUG -DCURL_STATICLIB -Icurl/include)
    cd "$work/aws-lambda-ric" || exit
    tar -xf deps/curl-*.tar.gz --strip-components 1 --one-top-level=curl
    tar -xf deps/aws-lambda-cpp-*.tar.gz --strip-components 1 --one-top-level=cpp
    # Not version.cpp, since curl has a version.c.
    sed -E 's/"@PROJECT_VERSION@"/"0.2.8"/; s/@PROJECT_VERSION_MAJOR@/0/; s/@PROJECT_VERSION_MINOR@/2/; s/@PROJECT_VERSION_PATCH@/8/' \
        cpp/src/version.cpp.in >cpp/src/release.cpp
    gcc "${flags[@]}" -DBUILDING_LIBCURL -DHAVE_CONFIG_H -I"$recipe" -Icurl/lib curl/lib/*.c curl/lib/{vauth/vauth,vtls/vtls}.c &
    g++ "${flags[@]}" -std=c++17 -DAWS_LAMBDA_LOG=0 -DNODE_GYP_MODULE_NAME=rapid_client -Icpp/include -I../node-addon-api \
        -I../node/include -I../node/include/node src/rapid-client.cc cpp/src/{logging,release,runtime}.cpp
    wait $!
    g++ -shared -s -Wl,--gc-sections,-z,relro,-z,now -o dist/rapid-client.node ./*.o
)

add_runtime() {
    local client=$root/var/runtime/aws-lambda-ric
    need micromamba gcc g++ strip
    fetch_node
    mkdir -p "$root/var/lang/lib" "$client"
    cp "$work/node/bin/node" "$root/var/lang/bin"
    cp -a "$work"/node/lib/lib{crypto,gcc_s,icudata,icui18n,icuuc,node,ssl,stdc++,uv,z}.so.* "$root/var/lang/lib"
    strip "$root"/var/lang/lib/lib{node,stdc++}.so.*
    ln -s ../../etc/ssl "$root/var/lang/ssl"
    ln -s certs/ca-certificates.crt "$root/etc/ssl/cert.pem"
    fetch_client
    build_addon
    cp "$work"/aws-lambda-ric/{dist/{index.mjs,rapid-client.node},LICENSE,NOTICE,THIRD-PARTY-LICENSES} "$client"
    cp "$recipe/start.mjs" "$root/var/runtime"
    # `import` ignores NODE_PATH, but it does look in the folders above /var/task.
    ln -s ../opt/nodejs/node22/node_modules "$root/var/node_modules"
    ln -s opt/nodejs/node_modules "$root/node_modules"
    AWS_LAMBDA_RUNTIME_API=unused from_root /var/lang/bin/node --require "$client/rapid-client.node" --eval 0 ||
        fail "what this host's compiler has made does not load in the root" "build on Debian 12 or 13"
}
