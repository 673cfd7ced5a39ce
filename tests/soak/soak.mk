.PHONY: soak

SOAK ?= 20m

# Short token TTLs, reloads and Vault restarts for a long time, at a light load.
soak:
	@scripts/tools vault
	go test -tags soak -count=1 -timeout=0 -v ./tests/soak -for=$(SOAK)
