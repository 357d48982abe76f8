name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # .ci/run installs Debian's packages.
      image: rust:1.95-bookworm
      # The tests of replicas make namespaces, and others look for processes that were left over.
      options: --privileged --init
    env:
      REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Python
        run: apt-get update && apt-get install --yes python3-dev python3-venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/lorabay
            ~/.cache/huggingface
            /usr/local/cargo/registry
          key: ci-${{ hashFiles('Cargo.lock', '.ci/run', 'integration-tests/harness/models.py') }}
          restore-keys: ci-
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site
