#!/usr/bin/env bash
# The etcd of the image and the tests. Debian 12's own lacks fixes for stale reads and revoked leases, so this
# one comes from a later Debian.
#
#   etcd.sh fetch DIR        put it in DIR as usr/bin/etcd, with its licence and its package's record
#   etcd.sh check PROGRAM    succeed if that etcd is of a version that "fetch" would take
#
# ETCD_SOURCE="URI SUITE" names another Debian archive, such as a snapshot of one.
set -euo pipefail
# A member's data can be upgraded only one series at a time, and Millrace 0.1.0 has 3.4.
readonly SERIES=3.5 FIRST_PATCH=28
die() { echo "${0##*/}: $*" >&2; exit 1; }

check() {
    [[ $("$1" --version 2>/dev/null) =~ ^"etcd Version: $SERIES."([0-9]+) ]] && ((BASH_REMATCH[1] >= FIRST_PATCH))
}

fetch() {
    local root download
    root=$(realpath -m "$1") download=$(realpath "$(dirname "${BASH_SOURCE[0]}")/download.sh")
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    SOURCE=${ETCD_SOURCE:-} "$download" download etcd-server ||
        die "cannot download it; you can instead put etcd $SERIES.$FIRST_PATCH or a later $SERIES on PATH"
    dpkg-deb --extract download/*.deb files
    check files/usr/bin/etcd || die "the archive has etcd $(dpkg-deb --field download/*.deb Version), which does not run here or is not" \
        "$SERIES.$FIRST_PATCH or a later $SERIES: set ETCD_SOURCE=\"URI SUITE\" to an archive that has one"

    install -D -m 644 {files,"$root"}/usr/share/doc/etcd-server/copyright
    dpkg-deb --field download/*.deb | sed '1a Status: install ok installed' >record
    install -D -m 644 record "$root/var/lib/dpkg/status.d/etcd-server"
    install -D {files,"$root"}/usr/bin/etcd
}

case $#:${1:-} in
    2:fetch | 2:check) "$@" ;;
    *) sed -n '2,/^set /s/^# \?//p' "$0" >&2; exit 2 ;;
esac
