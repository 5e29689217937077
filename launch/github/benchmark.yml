# Judges a pull request against its merge base, once a maintainer has given it the label `benchmark`.
# Copy this file and benchmark-comment.yml to .github/workflows/. docs/pull-request.md has the steps.
name: Benchmark

on:
  pull_request:
    types: [labeled]  # not on a later push, which no maintainer has read

# The pull request's code runs here, so the token has no permissions and no step is given a secret.
permissions: {}

jobs:
  benchmark:
    if: github.event.label.name == 'benchmark'
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    concurrency:
      group: benchmark-${{ github.event.pull_request.number }}
      cancel-in-progress: true
    env:
      SWEEP_PYTHON: /opt/sweep/bin/python
      EXPERIMENT: quickstart
      SOURCE: ${{ github.server_url }}/${{ github.repository }}
      TARGET: ${{ github.base_ref }}
      COMMIT: ${{ github.event.pull_request.head.sha }}  # the one that was labelled
    steps:
      - name: Measure
        run: |
          "$SWEEP_PYTHON" -m sweep "+exp=$EXPERIMENT" "+server.source=$SOURCE" \
            "+arms.baseline.ref=$TARGET...$COMMIT" "+arms.pr.ref=$COMMIT" \
            repeats=auto "results_dir=$RUNNER_TEMP/results"

      - name: Judge
        if: ${{ !cancelled() }}  # a server that failed is a verdict too
        run: |
          cd "$RUNNER_TEMP"
          "$SWEEP_PYTHON" -m sweep compare results > results/verdict.md
          "$SWEEP_PYTHON" -m sweep compare results --json --fail-on-regression > results/verdict.json

      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: ${{ runner.temp }}/results
