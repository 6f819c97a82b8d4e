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
    - name: Check that this runner has a GPU to itself
      shell: bash
      run: |
        count=$(python -c 'import torch; print(torch.cuda.device_count())')
        if [ "$count" != 1 ]; then
          # Runners on one host would otherwise all take cuda:0, and spoil each other's timings.
          echo "::error::This runner sees $count GPUs. Give it one with CUDA_VISIBLE_DEVICES in its .env file."
          exit 1
        fi
