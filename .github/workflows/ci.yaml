name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.task }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        task:
          - test
          - test --kernel 5.10 --core
          - test --kubelet
          - test --arm64
          - test --armv7
          - test --installed
          - test --systemd
          - test --reboot
    # The image is Debian because the VM's kernels come from Debian's mirror. It is privileged
    # because the lab makes namespaces and cgroups, and loads BPF programs.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host --init
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade scenarios build release 0.1.0 from history, and `cargo install --git`
          # cannot read a shallow clone.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - if: matrix.task == 'test --systemd'
        run: apt-get update && apt-get install -y --no-install-recommends systemd
      - run: cargo xtask ${{ matrix.task }}

  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: [test, dist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
