# Posts what pull-request.yml found, as one comment that each push updates. Call it on workflow_run.
# It may write, so it checks nothing out, and takes from the other run only the comment's text.
name: pull request comment

on:
  workflow_call:

permissions:
  actions: read
  pull-requests: write

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request'
      && contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 5
    concurrency: bench-comment-${{ github.event.workflow_run.head_sha }}
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN: ${{ github.event.workflow_run.id }}
      RUN_URL: ${{ github.event.workflow_run.html_url }}
      HEAD: ${{ github.event.workflow_run.head_sha }}
      HEAD_REPOSITORY: ${{ github.event.workflow_run.head_repository.full_name }}
      MARK: <!-- bench -->
    steps:
      - name: Update the comment
        run: |
          # The pull request is found by its commit. A number in the artifact could name any.
          number=$(gh api --paginate 'repos/{owner}/{repo}/pulls?state=open&per_page=100' --jq '.[]
            | select(.head.sha == env.HEAD and .head.repo.full_name == env.HEAD_REPOSITORY)
            | .number' | sed -n 1p)
          if [ -z "$number" ]; then echo "The pull request has moved on, or is closed."; exit 0; fi
          gh run download "$RUN" --name bench-comment --dir "$RUNNER_TEMP/found"
          {
            echo "$MARK"
            echo "From [the run for $HEAD]($RUN_URL), which ran this pull request's code."
            echo
            # A zero-width space after each @ keeps the text from notifying anyone.
            head -c 50000 "$RUNNER_TEMP/found/comment.md" | sed 's/@/@\&#8203;/g'
          } > "$RUNNER_TEMP/body.md"
          comment=$(gh api --paginate "repos/{owner}/{repo}/issues/$number/comments" --jq '.[]
            | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK)))
            | .id' | sed -n 1p)
          if [ -n "$comment" ]; then
            gh api --silent --method PATCH "repos/{owner}/{repo}/issues/comments/$comment" \
              --field "body=@$RUNNER_TEMP/body.md"
          else
            gh api --silent "repos/{owner}/{repo}/issues/$number/comments" \
              --field "body=@$RUNNER_TEMP/body.md"
          fi
