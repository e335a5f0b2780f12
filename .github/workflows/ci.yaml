name: CI
on:
  push: {branches: [main], tags: ["v*"]}
  pull_request:
permissions: {contents: read}
concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [test, dist]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      # The tests mount, and start a cluster whose overlays cannot lie on the container's own.
      options: --privileged --volume /dev:/dev --volume /root/.cache --volume /var/tmp
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: rustup component add clippy rustfmt
      - run: make ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        if: matrix.target == 'dist'
        with: {name: dist, path: dist}
