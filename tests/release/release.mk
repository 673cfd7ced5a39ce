.PHONY: dist test-release test-module

RELEASE ?= $(shell sed -n 's/^version: //p' deploy/helm/Chart.yaml)

# Archives, the chart and their checksums, in dist/.
dist:
	@scripts/tools helm
	scripts/dist $(RELEASE) dist

# A smoke test of each installation method, outside the checkout.
test-release:
	@scripts/tools vault
	go test -tags release -count=1 -timeout=30m ./tests/release

# The quickest of those: another module's Caddy.
test-module:
	@scripts/tools vault
	go test -tags release -count=1 -timeout=30m -run 'SmallCaddy|NoReplace' ./tests/release
