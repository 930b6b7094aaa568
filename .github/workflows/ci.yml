name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", targets: lint test}
          - {python: "3.12", targets: test}
          - {python: "3.13", targets: test}
          - {python: "3.11", targets: test-xla test-lowest}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sh tools/apt-install libosmesa6
      # Other people's datasets are not in the repository. With CI=true their tests would fail, not skip.
      - run: env -u CI make ${{ matrix.targets }}
