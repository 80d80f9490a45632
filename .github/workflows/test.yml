name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-15, python: "3.13" }
          - { os: macos-latest, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the programs that some tests need
        if: runner.os == 'Linux'
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends haproxy zsh fish
      - run: make lint
      # Each later step runs even if an earlier one failed, since each tells something of its own.
      - name: Self-test
        if: ${{ !cancelled() }}
        shell: bash
        run: .venv/bin/ds4ctl doctor --self-test | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Demo, with a stock Mac's 256 descriptors
        if: ${{ !cancelled() }}
        run: ulimit -Sn 256 && make demo ARGS="--seconds 10 --json"
      - name: Tests, with a stock Mac's 256 descriptors
        if: ${{ !cancelled() }}
        run: ulimit -Sn 256 && make test
      - name: Install, crash and adoption under the real launchd
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: REAL_LAUNCHD=1 .venv/bin/pytest -s tests/service/test_service_launchd.py -k real_launchd
      - name: Show the readings that the tests imitate
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        continue-on-error: true
        run: |
          vm_stat
          ioreg -r -d 1 -w 0 -c IOAccelerator
          sysctl iogpu

  lowest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the lowest version that pyproject.toml allows of each dependency
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --resolution lowest-direct --editable '.[dev]'
      - run: .venv/bin/ds4ctl doctor --self-test
      - run: .venv/bin/pytest -n auto --dist worksteal
