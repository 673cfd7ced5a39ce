package caddymodule

import (
	"context"
	"maps"
	"net"
	"net/http"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// An MCP intermediary must forward every Mcp-Param-* header, and Caddy drops those
// with _ or . in the name before any handler runs. Its allowlist cannot express this
// prefix, so they are saved in the request's context and restored for mcp_proxy only.

type paramHeadersKey struct{}

func preserveParamHeaders(server *caddyhttp.Server) {
	var once sync.Once
	// This hook is the only access to the http.Server, and runs before it serves anything.
	server.RegisterConnContext(func(ctx context.Context, _ net.Conn) context.Context {
		once.Do(func() {
			if s, ok := ctx.Value(http.ServerContextKey).(*http.Server); ok {
				s.Handler = saveParamHeaders(s.Handler)
			}
		})
		return ctx
	})
}

func saveParamHeaders(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var saved http.Header
		for name, values := range r.Header {
			if strings.HasPrefix(name, "Mcp-Param-") && strings.ContainsAny(name, "_.") {
				if saved == nil {
					saved = http.Header{}
					r = r.WithContext(context.WithValue(r.Context(), paramHeadersKey{}, saved))
				}
				saved[name] = values
			}
		}
		next.ServeHTTP(w, r)
	}
}

func restoreParamHeaders(r *http.Request) {
	if saved, ok := r.Context().Value(paramHeadersKey{}).(http.Header); ok {
		maps.Copy(r.Header, saved)
	}
}
