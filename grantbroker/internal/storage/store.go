// Package storage reads and writes typed rows on a [Store], by compare-and-swap. It
// classifies every error as errcode.StoreUnavailable.
package storage

import (
	"context"
	"errors"
	"time"
)

// ErrConflict is Put's error when the row is not at the given version.
var ErrConflict = errors.New("the row has changed")

// A Store keeps opaque rows under slash-separated keys. It is all that replicas
// share. Reads may be stale, but a write must be checked against the true version.
type Store interface {
	// Get returns a row and its version. A missing row has a nil value, and the
	// version that its next Put must give: usually 0.
	Get(ctx context.Context, key string) (value []byte, version int, err error)

	// Put replaces the row if it is at version, and returns the new, higher version.
	// The replaced value must not stay readable. After any error but ErrConflict, the
	// write may have been applied or may still be. Put must not retry.
	Put(ctx context.Context, key string, value []byte, version int) (int, error)

	// List returns the names directly under prefix, sorted. A name that is itself a
	// prefix ends in a slash.
	List(ctx context.Context, prefix string) ([]string, error)

	// Delete removes a row and its version. A missing row is no error.
	Delete(ctx context.Context, key string) error
}

// A RateLimitError is a [Store]'s error for a request that it rejected, with no effect, because of
// the rate of requests. The broker slows down and sends it again.
type RateLimitError struct {
	RetryAfter time.Duration // zero if the store did not say
}

func (*RateLimitError) Error() string { return "the store's rate limit is exceeded" }
