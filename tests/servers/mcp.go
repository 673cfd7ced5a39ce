package servers

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// Paths and scopes of an MCP server.
const (
	MCPPath              = "/mcp"
	ResourceMetadataPath = "/.well-known/oauth-protected-resource" + MCPPath
	ReadScope            = "notes:read"
	WriteScope           = "notes:write"

	accountHeader = "Checked-Account"
)

// An MCP server is the go-sdk's, behind a token check. Like many real servers it
// does not tie a session to an account. Its tools are whoami, write_note, which needs
// WriteScope, and wait, which reports progress and then waits for Release.
type MCP struct {
	*Server
	// SDK is the underlying go-sdk server, for adding tools.
	SDK *mcp.Server
	// Release lets one call of wait return.
	Release chan struct{}

	mu      sync.Mutex
	options MCPOptions
	proofs  proofVerifier
}

// MCPOptions change how an MCP server behaves.
type MCPOptions struct {
	// Issuer is the issuer whose tokens the server accepts.
	Issuer *Issuer
	// Resource is the resource identifier in its metadata. The default is its endpoint.
	Resource string
	// Audience is the required token audience. The default is Resource.
	Audience string
	// RejectedAccounts are the accounts whose tokens always get a 401.
	RejectedAccounts []string
	// PublicMethods are the JSON-RPC methods that need no token. "*" is all.
	PublicMethods []string
	// Stateless makes it use revision 2026-07-28, with no sessions.
	Stateless bool
	// DPoP makes it require bound tokens, with Nonce in their proofs if that is set.
	DPoP  bool
	Nonce string
	// APIKeys, if set, are the API keys that it accepts in X-Api-Key, with their accounts.
	APIKeys map[string]string
}

// NewMCP starts a server that accepts issuer's tokens.
func NewMCP(issuer *Issuer) *MCP {
	m := &MCP{SDK: mcp.NewServer(&mcp.Implementation{Name: "notes", Version: "1"}, nil), Release: make(chan struct{}), options: MCPOptions{Issuer: issuer}}
	m.addTools()
	server := func(*http.Request) *mcp.Server { return m.SDK }
	stateful := mcp.NewStreamableHTTPHandler(server, &mcp.StreamableHTTPOptions{DisableLocalhostProtection: true})
	stateless := mcp.NewStreamableHTTPHandler(server, &mcp.StreamableHTTPOptions{DisableLocalhostProtection: true, Stateless: true, JSONResponse: true})

	mux := http.NewServeMux()
	mux.HandleFunc("GET "+ResourceMetadataPath, func(w http.ResponseWriter, _ *http.Request) { WriteJSON(w, http.StatusOK, m.Metadata()) })
	serve := func(w http.ResponseWriter, r *http.Request) {
		options := m.effectiveOptions()
		isAuthorized := m.authorizeRequest(w, r, options)
		if !isAuthorized {
			return
		}
		if options.Stateless {
			stateless.ServeHTTP(w, r)
		} else {
			stateful.ServeHTTP(w, r)
		}
	}
	mux.HandleFunc(MCPPath, serve)
	mux.HandleFunc(MCPPath+"/", serve)
	m.Server = NewServer(mux)
	return m
}

// Endpoint returns the server's MCP URL.
func (m *MCP) Endpoint() string { return m.URL + MCPPath }

// SetOptions replaces the options. A nil Issuer keeps the current one.
func (m *MCP) SetOptions(options MCPOptions) {
	m.mu.Lock()
	defer m.mu.Unlock()
	options.Issuer = cmp.Or(options.Issuer, m.options.Issuer)
	m.options = options
}

func (m *MCP) effectiveOptions() MCPOptions {
	m.mu.Lock()
	defer m.mu.Unlock()
	options := m.options
	options.Resource = cmp.Or(options.Resource, m.Endpoint())
	options.Audience = cmp.Or(options.Audience, options.Resource)
	return options
}

// Metadata returns the server's RFC 9728 document.
func (m *MCP) Metadata() Document {
	options := m.effectiveOptions()
	return Document{"resource": options.Resource, "authorization_servers": []string{options.Issuer.URL}, "scopes_supported": []string{ReadScope},
		"dpop_bound_access_tokens_required": options.DPoP}
}

func (m *MCP) authorizeRequest(w http.ResponseWriter, r *http.Request, options MCPOptions) bool {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	call := Request{Body: string(body)}.RPCName()
	challenge := func(status int, params string) bool {
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer %sresource_metadata="%s"`, params, m.URL+ResourceMetadataPath))
		http.Error(w, http.StatusText(status), status)
		return false
	}

	scheme, token, hasToken := strings.Cut(r.Header.Get("Authorization"), " ")
	access, isValid := options.Issuer.Introspect(token)
	key, errorCode := m.proofs.verify(w, r, token, options.Nonce)
	bound := access.Key != ""
	isValid = isValid && access.Key == key && scheme == map[bool]string{false: "Bearer", true: "DPoP"}[bound] && (bound || !options.DPoP)
	if options.APIKeys != nil {
		access.Account, isValid = options.APIKeys[r.Header.Get("X-Api-Key")]
		hasToken = true
	}
	switch method, _, _ := strings.Cut(call, " "); {
	case !hasToken && (slices.Contains(options.PublicMethods, method) || slices.Contains(options.PublicMethods, "*")):
		access.Account = "anonymous"
	case errorCode != "":
		return challenge(http.StatusUnauthorized, `error="`+errorCode+`", `)
	case !hasToken:
		return challenge(http.StatusUnauthorized, "")
	// A token requested without a resource is valid for any audience.
	case !isValid, access.Resource != "" && access.Resource != options.Audience, slices.Contains(options.RejectedAccounts, access.Account):
		return challenge(http.StatusUnauthorized, `error="invalid_token", `)
	case call == "tools/call write_note" && !slices.Contains(access.Scopes, WriteScope):
		return challenge(http.StatusForbidden, `error="insufficient_scope", scope="`+WriteScope+`", `)
	}
	r.Header.Set(accountHeader, access.Account)
	return true
}

func (m *MCP) addTools() {
	add := func(name, description string, run func(context.Context, *mcp.CallToolRequest) string) {
		m.SDK.AddTool(&mcp.Tool{Name: name, Description: description, InputSchema: Document{"type": "object", "properties": Document{}}},
			func(ctx context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
				return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: run(ctx, req)}}}, nil
			})
	}
	add("whoami", "Names the account that the token is for.", func(_ context.Context, req *mcp.CallToolRequest) string {
		return req.Extra.Header.Get(accountHeader)
	})
	add("write_note", "Writes a note.", func(_ context.Context, req *mcp.CallToolRequest) string {
		return "written for " + req.Extra.Header.Get(accountHeader)
	})
	add("wait", "Reports progress, then waits.", func(ctx context.Context, req *mcp.CallToolRequest) string {
		_ = req.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: req.Params.GetProgressToken(), Message: "waiting"})
		select {
		case <-m.Release:
		case <-ctx.Done():
		}
		return "released"
	})
}
