.PHONY: interop

interop_modules := tests/interop/peers/node_modules/.package-lock.json examples/node/node_modules/.package-lock.json

# The built binary against software that others wrote, all on loopback.
interop: $(interop_modules) .tools/bin/oauth2-proxy
	@scripts/tools vault node python
	go test -tags interop -count=1 -parallel=4 ./tests/interop

$(interop_modules): %/node_modules/.package-lock.json: %/package-lock.json
	@scripts/tools node
	cd $* && npm ci

# Built from its own module, so that ours does not depend on it.
.tools/bin/oauth2-proxy: tests/interop/interop.mk
	GOBIN=$(CURDIR)/.tools/bin go install github.com/oauth2-proxy/oauth2-proxy/v7@v7.15.6
