#!/usr/bin/env bash
# Downloads the image's packages of rdma-core into DIR. They are of a later Debian, since Debian 13's own have no driver
# for AMD Pensando's cards, which came in version 61.
#
#   verbs.sh DIR
#
# VERBS_SOURCE="URI SUITE" names another Debian archive, such as a snapshot of one.
set -euo pipefail
SOURCE=${VERBS_SOURCE:-} "$(dirname "${BASH_SOURCE[0]}")/download.sh" "$1" \
    ibverbs-providers libibverbs1 librdmacm1t64 libnl-3-200 libnl-route-3-200
