package storage

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

// formatVersion is the version of every row's schema.
const formatVersion = 1

const (
	// DefaultTimeout bounds each Get and Delete. A Put, which may be two requests, has twice as long.
	DefaultTimeout = 5 * time.Second
	listTimeout    = 30 * time.Second
	// These bound one request's wait for the store's rate limit, with its retries.
	rateLimitTimeout     = 15 * time.Second
	bulkRateLimitTimeout = 10 * time.Minute
	// MaxLag is how long the store may return an older row before it counts as restored or purged.
	MaxLag = 60 * time.Second
	// WriteRetryInterval separates the attempts to store something that cannot be obtained again.
	WriteRetryInterval = 250 * time.Millisecond
)

// conflictRetry gives up after about 2 s.
var conflictRetry = background.RetryPolicy{InitialDelay: time.Millisecond, MaxDelay: time.Second, MaxAttempts: 12}

// A Header is embedded in every row.
type Header struct {
	Format int `json:"format"`
	// WriteID lets a writer recognize a write whose reply was lost.
	WriteID string `json:"write_id"`
	// Version is the store's, and is not part of the value.
	Version int `json:"-"`
}

func (h *Header) getHeader() *Header { return h }

// Exists reports whether the row was found in the store.
func (h *Header) Exists() bool { return h.Format != 0 }

// A Row is a pointer to a struct that embeds a [Header].
type Row interface{ getHeader() *Header }

// A Client encodes and decodes rows, and applies a timeout and the rate limit to each request.
// Its copies share those.
type Client struct {
	store   Store
	limiter *rateLimiter
	timeout *atomic.Int64 // a time.Duration
}

// NewClient returns the client for store.
func NewClient(store Store) Client { return Client{store, newRateLimiter(), new(atomic.Int64)} }

// SetTimeout replaces DefaultTimeout. Zero restores it.
func (c Client) SetTimeout(timeout time.Duration) { c.timeout.Store(int64(timeout)) }

// GetTimeout returns the timeout of a Get.
func (c Client) GetTimeout() time.Duration {
	return cmp.Or(time.Duration(c.timeout.Load()), DefaultTimeout)
}

// ScaleTimeout lengthens the timeout of work that includes store requests, by as much as the
// store's timeout exceeds DefaultTimeout.
func (c Client) ScaleTimeout(timeout time.Duration) time.Duration {
	return time.Duration(float64(timeout) * max(float64(c.GetTimeout())/float64(DefaultTimeout), 1))
}

// GetPauseEnd returns when the last pause for the store's rate limit ended, or will end.
func (c Client) GetPauseEnd() time.Time {
	_, pausedUntil := c.limiter.getState()
	return pausedUntil
}

// IsRateLimited reports whether the store has rejected a request for its rate in the last day.
func (c Client) IsRateLimited() bool { return time.Since(c.GetPauseEnd()) < 24*time.Hour }

// send runs request with timeout, which starts once the rate limit allows it. It repeats a request
// that the store rejects for its rate, unless that is a save, which has its own retries.
func (c Client) send(ctx context.Context, operation, key string, timeout time.Duration, request func(context.Context) error) error {
	waitTimeout := c.ScaleTimeout(rateLimitTimeout)
	if getPriority(ctx) == PriorityBulk {
		waitTimeout = bulkRateLimitTimeout
	}
	waitCtx, cancelWait := context.WithTimeout(ctx, waitTimeout)
	defer cancelWait()
	for {
		if err := c.limiter.wait(waitCtx); err != nil {
			return newError(operation, key, fmt.Errorf("waiting for the store's rate limit: %w", err))
		}
		sentAt := time.Now()
		requestCtx, cancel := context.WithTimeout(ctx, timeout)
		err := request(requestCtx)
		cancel()
		rejection, isRateLimited := errors.AsType[*RateLimitError](err)
		switch {
		case isRateLimited:
			c.limiter.recordRejected(sentAt, rejection.RetryAfter)
		case err == nil, errors.Is(err, ErrConflict):
			c.limiter.recordAccepted(sentAt)
		}
		if err == nil {
			return nil
		}
		if !isRateLimited || getPriority(ctx) == PrioritySave {
			return newError(operation, key, err)
		}
	}
}

func newError(operation, key string, cause error) error {
	return errcode.NewStoreUnavailable(fmt.Errorf("%s %s: %w", operation, key, cause))
}

// Get decodes the row at key into row, which must be zero. A missing row sets only its version.
func (c Client) Get(ctx context.Context, key string, row Row) error {
	var value []byte
	header := row.getHeader()
	err := c.send(ctx, "get", key, c.GetTimeout(), func(ctx context.Context) (err error) {
		value, header.Version, err = c.store.Get(ctx, key)
		return err
	})
	if err != nil {
		return err
	}
	if value == nil {
		return nil
	}
	// An unreadable row is an error, so that nothing overwrites it. The decoder's own
	// error is dropped, since it can quote the row.
	err = json.Unmarshal(value, row)
	switch {
	case header.Format > formatVersion:
		return errcode.NewStoreUnavailable(fmt.Errorf("row %s has format %d, from a newer release; this one reads format %d", key, header.Format, formatVersion))
	case err != nil || header.Format < 1:
		return errcode.NewStoreUnavailable(fmt.Errorf("row %s is damaged", key))
	}
	return nil
}

// Put writes row over the version that it was read at, and sets its new version.
func (c Client) Put(ctx context.Context, key string, row Row) error {
	header := row.getHeader()
	header.Format, header.WriteID = formatVersion, rand.Text()
	value, err := json.Marshal(row)
	if err != nil {
		return newError("encode", key, err)
	}
	return c.send(ctx, "put", key, 2*c.GetTimeout(), func(ctx context.Context) error {
		version, err := c.store.Put(ctx, key, value, header.Version)
		if err == nil {
			header.Version = version
		}
		return err
	})
}

// PutAndVerify is Put, but after an error it reads the row to see whether the write was applied.
func (c Client) PutAndVerify(ctx context.Context, key string, row Row) error {
	err := c.Put(ctx, key, row)
	if err == nil || errors.Is(err, ErrConflict) {
		return err
	}
	var stored Header
	readErr := c.Get(ctx, key, &stored)
	if readErr != nil || stored.WriteID != row.getHeader().WriteID {
		return err
	}
	row.getHeader().Version = stored.Version
	return nil
}

// ErrUnchanged tells Update that its mutate function has left nothing to write.
var ErrUnchanged = errors.New("unchanged")

// Update applies mutate to the current row and writes it, again after a conflict. It returns
// the resulting row. Any other error from mutate is returned as it is.
func (c Client) Update[R any, P interface {
	*R
	Row
}](ctx context.Context, key string, mutate func(P) error) (row P, err error) {
	background.Retry(ctx, conflictRetry, func() bool {
		row = new(R)
		err = c.Get(ctx, key, row)
		if err == nil {
			err = mutate(row)
		}
		if err == nil {
			err = c.PutAndVerify(ctx, key, row)
		}
		return !errors.Is(err, ErrConflict)
	})
	if err != nil && !errors.Is(err, ErrUnchanged) {
		return nil, err
	}
	return row, nil
}

// RetryWhileUnavailable repeats write until the store accepts it or ctx ends.
func RetryWhileUnavailable(ctx context.Context, write func() error) (err error) {
	background.Retry(ctx, background.RetryPolicy{InitialDelay: WriteRetryInterval, MaxDelay: WriteRetryInterval}, func() bool {
		err = write()
		return !errcode.HasReason(err, errcode.StoreUnavailable)
	})
	return err
}

// List returns the names directly under prefix.
func (c Client) List(ctx context.Context, prefix string) (names []string, err error) {
	err = c.send(ctx, "list", prefix, c.ScaleTimeout(listTimeout), func(ctx context.Context) (err error) {
		names, err = c.store.List(ctx, prefix)
		return err
	})
	if err != nil {
		return nil, err
	}
	return names, nil
}

// Delete removes the row at key.
func (c Client) Delete(ctx context.Context, key string) error {
	return c.send(ctx, "delete", key, c.GetTimeout(), func(ctx context.Context) error { return c.store.Delete(ctx, key) })
}
