package secretfile

import (
	"sync"
	"sync/atomic"
	"time"
)

// cacheTTL is how long a Cache returns a value before it loads it again.
const cacheTTL = time.Second

// A Cache holds a value that is loaded from files which may be rotated. If a load
// fails, the last valid value stays in use.
type Cache[T any] struct {
	load        func(previous T) (T, error)
	reportError func(error)
	current     atomic.Pointer[cacheEntry[T]]

	mu sync.Mutex // serializes loads
}

type cacheEntry[T any] struct {
	value    T
	valid    bool  // value is from a successful load
	err      error // of the latest load
	loadedAt time.Time
}

// NewCache loads the first value. load receives the last valid value, or the zero
// value. reportError receives the first error of each series of failed loads.
func NewCache[T any](load func(previous T) (T, error), reportError func(error)) *Cache[T] {
	c := &Cache[T]{load: load, reportError: reportError}
	c.current.Store(c.loadEntry(&cacheEntry[T]{}))
	return c
}

// Get returns the value. It returns an error only if no load has succeeded.
func (c *Cache[T]) Get() (T, error) {
	entry := c.current.Load()
	if time.Since(entry.loadedAt) >= cacheTTL {
		entry = c.tryReload(entry)
	}
	if !entry.valid {
		return entry.value, entry.err
	}
	return entry.value, nil
}

// tryReload returns expired without blocking if another caller is reloading.
func (c *Cache[T]) tryReload(expired *cacheEntry[T]) *cacheEntry[T] {
	locked := c.mu.TryLock()
	if !locked {
		return expired
	}
	defer c.mu.Unlock()
	entry := c.loadEntry(c.current.Load())
	c.current.Store(entry)
	return entry
}

func (c *Cache[T]) loadEntry(previous *cacheEntry[T]) *cacheEntry[T] {
	value, err := c.load(previous.value)
	if err == nil {
		return &cacheEntry[T]{value: value, valid: true, loadedAt: time.Now()}
	}
	if previous.err == nil {
		c.reportError(err)
	}
	return &cacheEntry[T]{value: previous.value, valid: previous.valid, err: err, loadedAt: time.Now()}
}
