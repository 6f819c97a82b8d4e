name: Install samebits
description: A fresh environment with the newest torch and Triton, whose changes the nights are for.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/venv"
        "$RUNNER_TEMP/venv/bin/pip" install --editable . asv
        echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
