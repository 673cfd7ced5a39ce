package oauth

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// Metadata is cached for the lifetime in its cache headers, within these bounds.
const (
	minMetadataTTL     = 5 * time.Minute
	defaultMetadataTTL = time.Hour
	maxMetadataTTL     = 24 * time.Hour
)

// FetchResult is a metadata document, with its URL and its cache TTL.
type FetchResult[T any] struct {
	Document   T
	URL        string
	TTL        time.Duration
	IsFallback bool // the first URL did not have it
}

// fetchFirstDocument tries each URL in turn. A web page, a 401 or a 404 means that the document
// is not there. A 5xx ends the search with a transient error, because the next URL may
// describe another resource. check returns KindNotFound to skip a document; its first other
// error is returned if no later URL has a valid document.
func (c HTTPClient) fetchFirstDocument[T any](ctx context.Context, urls []string, check func(T) *Error) (FetchResult[T], error) {
	var attemptResults []string
	var firstRejection *Error
	for i, target := range urls {
		if slices.Contains(urls[:i], target) {
			continue
		}
		req, err := newRequest(ctx, http.MethodGet, target, "", nil)
		if err != nil {
			attemptResults = append(attemptResults, err.Error())
			continue
		}
		r, err := c.sendRequest(req)
		if err != nil {
			requestErr := AsError(err)
			if requestErr.Kind != KindRejected {
				return FetchResult[T]{}, err
			}
			if !requestErr.tooLarge {
				firstRejection = cmp.Or(firstRejection, requestErr)
			}
			attemptResults = append(attemptResults, err.Error())
			continue
		}
		if r.hasTransientStatus() {
			return FetchResult[T]{}, &Error{Kind: KindTransient, RetryAfter: r.parseRetryAfter(), Detail: fmt.Sprintf("%s answered %d", RedactURL(target), r.status)}
		}
		document, isObject := decodeObject[T](r.body)
		if r.isSuccess() && isObject {
			problem := check(document)
			if problem == nil {
				return FetchResult[T]{document, target, parseCacheTTL(r.header), i > 0}, nil
			}
			if problem.Kind != KindNotFound && firstRejection == nil {
				firstRejection = problem
			}
		}
		attemptResults = append(attemptResults, fmt.Sprintf("%s answered %d with no metadata", RedactURL(target), r.status))
	}
	if firstRejection != nil {
		return FetchResult[T]{}, firstRejection
	}
	return FetchResult[T]{}, newError(KindNotFound, "%s", strings.Join(attemptResults, "; "))
}

// parseCacheTTL reads the freshness lifetime of RFC 9111 section 4.2.1.
func parseCacheTTL(header http.Header) time.Duration {
	ttl := defaultMetadataTTL
	if expires, err := http.ParseTime(header.Get("Expires")); err == nil {
		ttl = time.Until(expires)
	}
	for directive := range strings.SplitSeq(strings.ToLower(strings.Join(header.Values("Cache-Control"), ",")), ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(directive), "=")
		switch name {
		case "no-store", "no-cache":
			return minMetadataTTL
		case "max-age":
			ttl = time.Duration(parseSeconds(strings.Trim(value, `"`))) * time.Second
		}
	}
	return min(max(ttl, minMetadataTTL), maxMetadataTTL)
}
