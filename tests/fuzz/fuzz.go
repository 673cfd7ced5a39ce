// Package fuzz makes each fuzz target a seeded property test too.
package fuzz

import (
	"math/rand/v2"
	"testing"
)

// Text checks a property of any text. Plain `go test` checks the seeds, and a deterministic series
// of splices of them.
func Text(f *testing.F, seeds []string, property func(t *testing.T, text string)) {
	const spliceCount = 300
	rng := rand.New(rand.NewPCG(1, 2))
	splitRandomSeed := func() (before, after string) {
		seed := seeds[rng.IntN(len(seeds))]
		index := rng.IntN(len(seed) + 1)
		return seed[:index], seed[index:]
	}
	for _, seed := range seeds {
		f.Add(seed)
	}
	for range spliceCount {
		start, _ := splitRandomSeed()
		_, end := splitRandomSeed()
		f.Add(start + end)
	}
	f.Fuzz(property)
}
