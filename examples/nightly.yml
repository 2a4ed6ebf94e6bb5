# A nightly tune for GitHub Actions. Copy it into .github/workflows/ of a repository that holds
# attntune's sources. It needs a self-hosted runner with a GPU, of version 2.327.1 or newer, because
# these releases of the actions run on Node 24.
#
# A cache entry cannot be changed, so each run saves a new one and restores the newest. The folder
# is saved after a regression too. GitHub evicts a cache that goes unused for a week. The next run
# then has no baselines, unless you restore the folder from the artifact.
name: Nightly tuning
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept the current regressions
        type: boolean
        default: false
permissions:
  contents: read
concurrency: attntune-nightly

jobs:
  tune:
    runs-on: [self-hosted, linux]
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v5
      - run: python3 -m venv .venv && .venv/bin/pip install .
      - uses: actions/cache/restore@v5
        with:
          path: nightly-results
          key: attntune-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: attntune-
      - name: Tune
        id: tune
        env:
          ACCEPT: ${{ inputs.accept && '--accept' || '' }}
        run: |
          .venv/bin/attntune nightly models --budget 2h --keep 14 --results nightly-results \
            ${ACCEPT:+"$ACCEPT"} >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v5
        if: always() && steps.tune.outcome != 'skipped'
        with:
          path: nightly-results
          key: attntune-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: always() && steps.tune.outcome != 'skipped'
        with:
          name: nightly-results
          path: nightly-results
