# shellcheck shell=bash
# Images, which reach the nodes as archives since there is no registry. Part of cluster.sh.

# pack_image ROOT NAME COMMAND_JSON: a one-layer image archive of a directory.
pack_image() {
    local dir=$1.image digest
    mkdir "$dir"
    tar -C "$1" -cf "$dir/layer.tar" .
    digest=$(sha256sum <"$dir/layer.tar" | cut -d' ' -f1)
    cat >"$dir/config.json" <<EOF
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Env": ["PATH=/bin"], "Cmd": $3},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
EOF
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$2\"], \"Layers\": [\"layer.tar\"]}]" \
        >"$dir/manifest.json"
    tar -C "$dir" -cf "$SHARED/images/0-$(basename "$1").tar" config.json layer.tar manifest.json
}

make_base_images() {
    local build=$LIVE/build applet
    mkdir -p "$SHARED/images" "$build"/{pause,busybox/{bin,tmp}}
    cp /usr/bin/catatonit "$build/pause/pause"
    pack_image "$build/pause" "$PAUSE_IMAGE" '["/pause", "-P"]'
    cp /bin/busybox "$build/busybox/bin"
    for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$build/busybox/bin/$applet"; done
    pack_image "$build/busybox" docker.io/library/busybox:1 '["sh"]'
    rm -r "$build"
}

# Imports the archives that a node does not have yet, oldest first.
sync_images() {
    local archive name
    mkdir -p "$LIVE/$1/imported"
    for archive in "$SHARED"/images/*.tar; do
        name=$(basename "$archive")
        [[ ! -e $LIVE/$1/imported/$name ]] || continue
        on "$1" ctr --namespace k8s.io images import "/cluster/images/$name" >/dev/null
        touch "$LIVE/$1/imported/$name"
    done
}
