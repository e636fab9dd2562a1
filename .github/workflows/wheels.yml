name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [pyproject.toml, CMakeLists.txt, "cc/**", .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    env:
      # jaxlib, whose headers the build needs, has no wheel for musl or for Intel Macs.
      CIBW_BUILD: cp311-* cp312-* cp313-* cp314-* cp315-*
      CIBW_SKIP: "*-musllinux_*"
      CIBW_ARCHS: native
      CIBW_ENVIRONMENT_MACOS: MACOSX_DEPLOYMENT_TARGET=14.0
      CIBW_TEST_EXTRAS: emulator
      # The emulator runs anywhere, and needs the shaders and headers that the wheel must carry.
      CIBW_TEST_COMMAND: jax-metal-ops doctor swiglu linear --implementation emulator
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
