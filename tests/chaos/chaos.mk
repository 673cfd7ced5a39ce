.PHONY: chaos

# Injects every fault into real processes, and prints the figures in docs/reliability.md.
chaos:
	@scripts/tools vault
	go test -count=1 -parallel=8 -timeout 30m -tags chaos -v ./tests/chaos
