# On hosted CPU runners. A pull request can edit this file, so `runs-on` does not keep it off the
# self-hosted GPUs. Their runner group does: see docs/guides/ci.md.
name: pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make test
      - run: make lint

  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the merge commit, and the base as its first parent
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install --editable .
      # Both on one runner, since the next one may have another CPU.
      - name: Measure the base
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" HEAD^
          cd "$RUNNER_TEMP/base"
          PYTHONPATH=src:kernels python -m samebits run --out "$GITHUB_WORKSPACE/base.jsonl" ||
            [[ $? == [13] ]] # the change may be what mends a failed or inconclusive case
      - name: Measure the change
        run: samebits run --out change.jsonl
      - name: Compare
        if: ${{ !cancelled() }}
        shell: bash
        # On one runner, 3 means that the change raises samebits' method, and starts a new baseline.
        run: |
          samebits compare base.jsonl change.jsonl --markdown | tee -a "$GITHUB_STEP_SUMMARY" ||
            [ $? -eq 3 ]
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: records
          path: "*.jsonl"
          overwrite: true
