# Set-up is in docs/nightly.md. The logic is in scripts/nightly, which also runs locally.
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
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - name: Measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: python scripts/nightly measure "$SHARD" --run-id "$RUN_ID" --time-limit 16200
      - if: always()
        uses: actions/upload-artifact@v4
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
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: python scripts/nightly asv
      - if: always()
        uses: actions/upload-artifact@v4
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
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # asv's site needs the history, and this fetches the archive too
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install what reading records needs, which is not torch
        run: pip install asv jinja2 msgspec plotly rich typer
      - uses: actions/download-artifact@v4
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
      - name: Save the archive
        if: ${{ !cancelled() }}
        run: scripts/nightly-archive save
      - id: site
        if: ${{ !cancelled() && hashFiles('nightly/site/index.html') != '' }}
        uses: actions/upload-pages-artifact@v3
        with:
          name: site-${{ github.run_attempt }}
          path: nightly/site
      - id: deploy
        if: ${{ !cancelled() && steps.site.outcome == 'success' }}
        uses: actions/deploy-pages@v4
        with:
          artifact_name: site-${{ github.run_attempt }}
