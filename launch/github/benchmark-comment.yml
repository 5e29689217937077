# Posts the verdict of benchmark.yml. A fork's pull request never gets a token that can write, so this is a
# workflow of its own. It runs on GitHub's machines, checks nothing out, and reads the results only as text.
name: Benchmark comment

on:
  workflow_run:
    workflows: [Benchmark]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    permissions:
      actions: read
      pull-requests: write
    env:
      RUN_URL: ${{ github.event.workflow_run.html_url }}
      COMMIT: ${{ github.event.workflow_run.head_sha }}
    steps:
      - name: Fetch the results
        continue-on-error: true  # a run that was refused has none, and the comment then says so
        uses: actions/download-artifact@v4
        with:
          name: results
          path: results
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}

      - name: Write the comment
        run: |
          room=60000  # in bytes; GitHub takes 65,536 characters, and the summary needs some
          if [ ! -s results/verdict.json ]; then
            echo "The benchmark of $COMMIT gave no verdict. [Its log]($RUN_URL) says why." > comment.md
            exit
          fi
          jq -r '"**\(.answer)**" + (if .simulated then " (simulated)" else "" end), "", "- \(.summary[])"' \
            results/verdict.json > summary.md
          {
            head -c 4000 summary.md
            printf '\nThis is for %s. [The run](%s) has the results and the charts.\n\n' "$COMMIT" "$RUN_URL"
            if [ "$(wc -c < results/verdict.md)" -le "$room" ]; then
              printf '<details><summary>The full report</summary>\n\n'
              cat results/verdict.md
            else
              printf '<details><summary>The report, cut short to fit a comment</summary>\n\n'
              head -c "$room" results/verdict.md | sed '$d' | sed '/^## Commands$/,$d'
            fi
            printf '\n</details>\n'
          } > comment.md

      - name: Post it
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          # The pull request is found from GitHub's own event, as its code could have written the results.
          HEAD: ${{ github.event.workflow_run.head_repository.owner.login }}:${{ github.event.workflow_run.head_branch }}
        run: |
          number=$(gh api --method GET "repos/$GH_REPO/pulls" -f "head=$HEAD" --jq '.[0].number // empty')
          if [ -n "$number" ]; then
            gh pr comment "$number" --body-file comment.md
          fi
