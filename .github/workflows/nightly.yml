# Set-up is in docs/guides/ci.md. The logic is in scripts/nightly, which also runs locally.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# One night at a time: each is the next one's baseline.
concurrency:
  group: nightly

env:
  RUN_ID: night-${{ github.run_id }}

jobs:
  measure:
    # A fork has no GPU runner, and its jobs would wait for one all day.
    if: vars.SAMEBITS_NIGHTLY == 'true' || github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 420 # the run's own limit, and the building of flash-attn
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      # Neither may hold torch back. One that cannot be installed leaves its cases skipped.
      - name: Install FlashInfer and flash-attn
        run: |
          pip freeze | grep -E '^(torch|triton)==' > "$RUNNER_TEMP/newest.txt"
          # A wheel built for one torch fails to load in the next, so each has a cache of its own.
          cache="$HOME/.cache/samebits/pip-$(python -c 'import torch; print(torch.__version__)')"
          export PIP_CONSTRAINT="$RUNNER_TEMP/newest.txt"
          pip install flashinfer-python || echo "::warning::FlashInfer could not be installed"
          pip install ninja packaging setuptools wheel
          timeout 2h pip install --no-build-isolation --cache-dir "$cache" flash-attn ||
            echo "::warning::flash-attn could not be installed"
      # Each pins a torch of its own, and their Triton kernels need none of their dependencies.
      - name: Install the newest vLLM, SGLang, Liger and fla
        run: |
          pip install einops packaging regex
          for engine in vllm sglang liger-kernel fla-core; do
            pip install --no-deps --only-binary :all: "$engine" ||
              echo "::warning::$engine could not be installed"
          done
      - name: Measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        # 3 means that a case was inconclusive. `publish` fails a night that lost cases or cover.
        run: |
          python scripts/nightly measure "$SHARD" --run-id "$RUN_ID" --time-limit 16200 ||
            [ $? -eq 3 ]
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: incoming-shard-${{ matrix.shard }}
          path: nightly/incoming
          overwrite: true

  asv:
    # After the shards, so that it does not share a GPU with them.
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: python scripts/nightly asv
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: incoming-asv
          path: nightly/incoming
          overwrite: true

  publish:
    needs: [measure, asv]
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # asv's site needs the history, and this fetches the archive too
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install what reading records needs, which is not torch
        run: pip install asv jinja2 msgspec plotly rich typer
      - uses: actions/download-artifact@v7
        with:
          pattern: incoming-*
          merge-multiple: true
          path: nightly/incoming
      - name: Open the archive
        run: scripts/nightly-archive open
      - name: Merge, gate, and build the sites
        run: python scripts/nightly publish --run-id "$RUN_ID"
      # From here on, a failed gate stops nothing. It still fails the job.
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('nightly/site/summary.md') != '' }}
        run: cat nightly/site/summary.md >> "$GITHUB_STEP_SUMMARY"
      - id: archive
        name: Save the archive
        if: ${{ !cancelled() }}
        run: |
          scripts/nightly-archive save
          echo "commit=$(git -C nightly/archive rev-parse HEAD)" >> "$GITHUB_OUTPUT"
      - id: site
        if: ${{ !cancelled() && hashFiles('nightly/site/index.html') != '' }}
        uses: actions/upload-pages-artifact@v5
        with:
          name: site-${{ github.run_attempt }}
          path: nightly/site
      # Not actions/deploy-pages, which names a deployment by the workflow's commit: Pages may then
      # keep the old site on a night with no new one. The archive has a new commit every night.
      - id: deploy
        if: ${{ !cancelled() && steps.site.outcome == 'success' && steps.archive.outcome == 'success' }}
        uses: actions/github-script@v8
        timeout-minutes: 10
        env:
          ARTIFACT: ${{ steps.site.outputs.artifact_id }}
          COMMIT: ${{ steps.archive.outputs.commit }}
        with:
          script: |
            const route = `/repos/${process.env.GITHUB_REPOSITORY}/pages/deployments`;
            const { data } = await github.request(`POST ${route}`, {
              artifact_id: Number(process.env.ARTIFACT),
              pages_build_version: process.env.COMMIT,
              oidc_token: await core.getIDToken(),
            });
            core.setOutput("page_url", data.page_url);
            for (let status = ""; status !== "succeed"; ) {
              if (/failed|cancelled|lost/.test(status)) throw new Error(`Pages says: ${status}`);
              await new Promise((wake) => setTimeout(wake, 5000));
              ({ status } = (await github.request(`GET ${route}/${data.id ?? process.env.COMMIT}`)).data);
            }
