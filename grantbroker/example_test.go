package grantbroker_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/memstore"
)

// A program can use the broker without Caddy. The loop is the same for every grant.
func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println("the server sees", r.Header.Get("Authorization"))
	}))
	defer server.Close()

	broker := grantbroker.New(memstore.New(), grantbroker.Options{})
	defer broker.Close()
	notes, err := broker.Upstream(grantbroker.UpstreamConfig{Name: "notes", URL: server.URL, Grant: grantbroker.UserKey})
	if err != nil {
		log.Panic(err)
	}
	ctx := context.Background()
	send := func(user string) error {
		call, err := notes.Call(ctx, grantbroker.Caller{User: user})
		for err == nil {
			req := &http.Request{Method: http.MethodGet, URL: notes.URL(), Header: http.Header{}}
			if err := call.Authorize(req); err != nil {
				return err
			}
			resp, failure := notes.Transport().RoundTrip(req)
			if failure != nil {
				call.Failed()
				return failure
			}
			resp.Body.Close()
			if resp.StatusCode != http.StatusUnauthorized {
				call.Accepted(resp.Header)
				return nil
			}
			err = call.Unauthorized(ctx, resp.Header)
		}
		return err
	}

	fmt.Println(notes.SaveKey(ctx, "alice", "her-key"))
	fmt.Println(send("alice"))
	fmt.Println(grantbroker.AsError(send("bob")).Reason)
	// Output:
	// <nil>
	// the server sees Bearer her-key
	// <nil>
	// consent_required
}
