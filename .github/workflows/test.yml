name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container:
      image: python:3.11-bookworm
      # The tests make network and mount namespaces, and read other processes with py-spy.
      options: --privileged --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
