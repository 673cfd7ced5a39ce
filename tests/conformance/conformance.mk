.PHONY: conformance

# The suite's servers bind every interface, so they run where there is only loopback.
# One scenario: make conformance SCENARIO=auth/dpop
conformance: tests/conformance/node_modules/.package-lock.json
	@scripts/tools vault node
	go mod download
	go test -tags conformance -c -o bin/conformance.test ./tests/conformance
	cd tests/conformance && unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' - \
		../../bin/conformance.test -test.parallel=3 -scenario='$(SCENARIO)'

tests/conformance/node_modules/.package-lock.json: tests/conformance/package-lock.json
	@scripts/tools node
	cd tests/conformance && npm ci
