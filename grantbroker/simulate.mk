.PHONY: simulate mutants

SEEDS ?= 20000

simulate:
	go test -count=1 -timeout 1h ./grantbroker -run 'TestSimulation$$' -v -seeds $(SEEDS)

# Shows that the simulation and the scenarios can fail.
mutants:
	go test -count=1 -timeout 1h -tags chaos ./grantbroker -run TestMutantsAreCaught -v
