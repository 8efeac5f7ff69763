name: Leaderboard

# Never pull_request_target: this runs the pull request's code, so it must have no secrets and no write access.
on:
  pull_request:
    paths: ["leaderboards/**"]

permissions:
  contents: read

concurrency:
  group: leaderboard-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          path: proposed
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          sparse-checkout: leaderboards
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install torch==2.13.0 ./proposed
      # The command finds the changed entries itself, so no submitted file name reaches the shell.
      - name: Attack and verify the changed entries again
        run: |
          mkdir -p base/leaderboards
          pyg-bound leaderboard check --root proposed/leaderboards --against base/leaderboards --rerun
      - name: The tables and the site follow from the entries
        working-directory: proposed
        run: |
          pyg-bound leaderboard build --headline Mutagenicity_eps0.02_flips1
          git diff --exit-code --stat leaderboards
