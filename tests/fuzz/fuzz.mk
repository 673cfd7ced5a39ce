.PHONY: fuzz

FUZZTIME ?= 2m

# Each fuzz target in turn, on one core. One of them: make fuzz FUZZ=Challenge
fuzz:
	@grep -roE --include='*_test.go' --exclude-dir=.tools --exclude-dir=node_modules '^func Fuzz\w*$(FUZZ)\w*' . | sed 's|/[^/]*:func | |' | sort | \
	while read -r package target; do \
		echo "$$package $$target"; \
		go test -run='^$$' -fuzz="^$$target\$$" -fuzztime=$(FUZZTIME) -fuzzminimizetime=2s -parallel=1 "$$package" || exit; \
	done
