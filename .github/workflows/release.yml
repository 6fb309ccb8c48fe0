# For a tag such as v0.1.0: builds and checks what `make dist` does, and drafts a release with it.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.14t
            3.11
      - run: make dist ARCHS="$ARCH" STATIC="dist/ebbtide-$ARCH"
      - name: The tag is the package's version
        if: github.ref_type == 'tag'
        run: test "$("dist/ebbtide-$ARCH" --version)" = "ebbtide ${GITHUB_REF_NAME#v}"
      - run: make test-rust
      - name: Each wheel passes the thread tests, and gives a roomy /dev/shm
        run: |
          for python in python3.11 python3.14t; do
            "$python" -m venv "$RUNNER_TEMP/$python"
            scripts="$RUNNER_TEMP/$python/bin"
            "$scripts/pip" install numpy pytest pytest-timeout
            "$scripts/pip" install --no-index --only-binary :all: --find-links dist ebbtide
            "$scripts/pytest" tests/store/test_threads.py
            "$scripts/ebbtide" run --shm -- "$scripts/python" tests/shm/programs/shm_users.py segment
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          # Both machines make the same source package.
          path: |
            dist/*${{ matrix.arch }}*
            ${{ matrix.arch == 'x86_64' && 'dist/*.tar.gz' || '' }}

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
