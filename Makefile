export PATH := $(CURDIR)/.tools/bin:$(PATH)
# Older versions of make resolve a simple command against their initial PATH.
SHELL := /usr/bin/env bash

.PHONY: build test lint lint-python

build:
	CGO_ENABLED=0 go build -trimpath -o bin/sidecar ./cmd/sidecar

# The tests build the binary themselves, so Go's cache cannot know when they are stale.
# Most of their time is spent waiting for other processes. The broker's large scenarios
# are too slow for the race detector, so they run without it.
test:
	@scripts/tools vault
	go test -race -short -count=1 -parallel=6 -timeout 20m ./...
	go test -count=1 ./grantbroker

# A cache that checkouts share gives findings under each other's paths, which the
# exclusions in .golangci.yml do not match.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/cache/golangci-lint
lint: .tools/bin/golangci-lint lint-python
	golangci-lint run
	go vet ./...

lint-python:
	@scripts/tools python ruff mypy
	ruff check --no-cache
	ruff format --no-cache --check
	mypy --strict --python-executable "$$(command -v python)" --cache-dir .tools/cache/mypy examples/python

# Built here, since it cannot read a newer Go than the one that built it.
.tools/bin/golangci-lint: Makefile
	GOBIN=$(CURDIR)/.tools/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.16.0

# The targets of longer test suites are defined next to their code.
include $(wildcard */*.mk tests/*/*.mk)
