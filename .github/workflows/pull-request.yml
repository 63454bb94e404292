# Compares a pull request with its base. It runs the pull request's code, so it gets no right to
# write: pull-request-comment.yml posts the result. docs/branches.md shows how to call both.
name: pull request

on:
  workflow_call:
    inputs:
      bench-repository:
        description: The owner/name of the repository that holds bench
        type: string
        required: true
      bench-ref:
        description: The commit of bench to use
        type: string
        required: true
      script:
        description: The command that trains, from the top of the repository
        type: string
        required: true
      setup:
        description: A shell command that installs what the script needs, and fetches its data
        type: string
        default: ""
      run-args:
        description: More arguments for bench run
        type: string
        default: --budget 10m
      threshold:
        description: The loss of speed that is tolerated
        type: string
        default: "0.03"
      runs-on:
        description: The runner's label
        type: string
        default: ubuntu-latest
      python-version:
        description: The Python of bench and the script
        type: string
        default: "3.12"
    secrets:
      bench-token:
        description: Needed only if bench's repository is private
        required: false

permissions:
  contents: read

jobs:
  compare:
    # Under pull_request_target, a fork's code would run with the repository's secrets.
    if: github.event_name == 'pull_request'
    runs-on: ${{ inputs.runs-on }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          path: project
          fetch-depth: 2
          submodules: recursive
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.bench-repository }}
          ref: ${{ inputs.bench-ref }}
          token: ${{ secrets.bench-token || github.token }}
          path: bench-source
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ inputs.python-version }}
      - name: Install bench
        run: |
          python -m venv bench-source/.venv
          bench-source/.venv/bin/pip install --constraint bench-source/requirements/pinned.txt \
            --extra-index-url https://download.pytorch.org/whl/cpu ./bench-source
      - name: Set the script up
        working-directory: project
        env:
          SETUP: ${{ inputs.setup }}
        run: bash -e -c "$SETUP"
      - name: Compare the pull request with its base
        working-directory: project
        env:
          SCRIPT: ${{ inputs.script }}
          RUN_ARGS: ${{ inputs.run-args }}
          THRESHOLD: ${{ inputs.threshold }}
          LABELS: ${{ toJSON(github.event.pull_request.labels.*.name) }}
        run: |
          bench=../bench-source/.venv/bin/bench
          # Only those who may set labels can accept a change of the work.
          mapfile -t rules < <(jq -r '.[] | select(startswith("bench-allow:"))
            | ltrimstr("bench-allow:") | select(. != "writes") | "--allow=" + .' <<< "$LABELS")
          rules+=("--threshold=$THRESHOLD")
          mapfile -t more < <(xargs -r printf '%s\n' <<< "$RUN_ARGS")
          # The checkout is the merge that GitHub has made, and its first parent is the base.
          git update-ref refs/bench/base HEAD^1
          mkdir -p ../bench-out
          echo "bench could not compare this pull request. The job's log says why." \
            > ../bench-out/comment.md
          "$bench" run --script "$SCRIPT" --against bench/base --repeat auto \
            --out ../bench-out/results "${rules[@]}" "${more[@]}" || [ $? = 1 ]
          "$bench" report ../bench-out/results --out ../bench-out/report || true
          code=0
          "$bench" compare ../bench-out/results --baseline bench/base "${rules[@]}" \
            --markdown ../bench-out/comment.md || code=$?
          cat ../bench-out/comment.md >> "$GITHUB_STEP_SUMMARY"
          if [ "$code" = 3 ]; then echo "::warning::The verdict is inconclusive."; else exit "$code"; fi
      - name: Keep the comment
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: bench-comment
          path: bench-out/comment.md
          overwrite: true
      - name: Keep the results and the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: bench-results-${{ github.run_attempt }}
          path: bench-out
