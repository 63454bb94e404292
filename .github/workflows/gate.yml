# The reusable gate. It runs `bench nightly`; docs/nightly.md shows how to call it.
name: gate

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
      lock:
        description: The baseline's exact versions, in the calling repository
        type: string
        required: true
      candidate:
        description: The requirements to install at their newest, in the calling repository
        type: string
        required: true
      name:
        description: Keeps the histories of several gates apart
        type: string
        default: bench
      stack:
        description: The arm to run in both environments, if there is no script
        type: string
        default: ddp
      script:
        description: The command of your own script
        type: string
        default: ""
      run-args:
        description: More arguments for bench run. For a stack the default is --job smoke
        type: string
        default: ""
      compare-args:
        description: More arguments for bench compare
        type: string
        default: ""
      extra:
        description: The time that an inconclusive verdict may spend on more repeats, and a failure on finding its package
        type: string
        default: 30m
      runs-on:
        description: The runner's label
        type: string
        default: ubuntu-latest
      python-version:
        description: The Python of bench and both environments
        type: string
        default: "3.12"
    secrets:
      hf-token:
        description: Needed only for a gated or private model
        required: false
      bench-token:
        description: Needed only if bench's repository is private
        required: false

permissions:
  contents: read

jobs:
  gate:
    runs-on: ${{ inputs.runs-on }}
    timeout-minutes: 180
    concurrency: bench-gate-${{ inputs.name }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.bench-repository }}
          ref: ${{ inputs.bench-ref }}
          token: ${{ secrets.bench-token || github.token }}
          path: .bench
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ inputs.python-version }}
      - name: Install bench
        # bench only prepares the job here, so its own torch needs no CUDA.
        run: |
          python -m venv .bench/.venv
          .bench/.venv/bin/pip install --constraint .bench/requirements/pinned.txt \
            --extra-index-url https://download.pytorch.org/whl/cpu ./.bench
      - name: Restore earlier nights
        uses: actions/cache/restore@v5
        with:
          path: nightly/state
          key: gate/${{ inputs.name }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gate/${{ inputs.name }}/
      - name: Compare the candidate with the baseline
        env:
          LOCK: ${{ inputs.lock }}
          CANDIDATE: ${{ inputs.candidate }}
          STACK: ${{ inputs.stack }}
          SCRIPT: ${{ inputs.script }}
          EXTRA: ${{ inputs.extra }}
          RUN_ARGS: ${{ inputs.run-args }}
          COMPARE_ARGS: ${{ inputs.compare-args }}
          HF_TOKEN: ${{ secrets.hf-token }}
          PIP_NO_CACHE_DIR: "1"
          # Outside the workspace, which the checkout cleans.
          ENVS: ${{ runner.tool_cache }}/bench-gate/${{ github.repository }}/${{ inputs.name }}
        run: |
          if [ -n "$SCRIPT" ]; then arm="--script=$SCRIPT"; else arm="--stack=$STACK"; fi
          .bench/.venv/bin/bench nightly --lock "$LOCK" --candidate "$CANDIDATE" \
            --envs "$ENVS" "$arm" --extra "$EXTRA" ${RUN_ARGS:+"--run-args=$RUN_ARGS"} \
            --compare-args "$COMPARE_ARGS"
      - name: Keep tonight for later nights
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: nightly/state
          key: gate/${{ inputs.name }}/${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep the results and the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: ${{ inputs.name }}-${{ github.run_attempt }}
          path: |
            nightly/out
            nightly/state
