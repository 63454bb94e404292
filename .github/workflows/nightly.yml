name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ddp:
    uses: ./.github/workflows/gate.yml
    with:
      bench-repository: ${{ github.repository }}
      bench-ref: ${{ github.sha }}
      lock: requirements/pinned.txt
      candidate: requirements/candidate.txt
