package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

const (
	stepTools = "tools"

	maxToolPages = 1000
	// maxToolListBytes bounds the sum of the decoded responses in one listTools.
	maxToolListBytes = 32 << 20
)

var errToolListTooLarge = newToolListError("the server's responses are over the limit of %d bytes", maxToolListBytes)

func newToolListError(format string, args ...any) error {
	return errcode.New(grantbroker.UpstreamUnavailable, stepTools, format, args...)
}

// listTools returns the names on every page of the server's tools/list. The handshake and each
// page have the upstream's handshake_timeout.
func listTools(ctx context.Context, upstream *grantbroker.Upstream, transport http.RoundTripper) ([]string, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	session, err := openSession(ctx, upstream, &toolListTransport{next: transport, cancel: cancel})
	if err != nil {
		return nil, err
	}
	defer session.Close() // a server may refuse the DELETE of its session

	var names []string
	cursor, seenCursors := "", map[string]bool{}
	for range maxToolPages {
		page, err := fetchToolPage(ctx, upstream, session, cursor)
		if err != nil {
			return nil, err
		}
		for _, tool := range page.Tools {
			names = append(names, tool.Name)
		}
		cursor = page.NextCursor
		if cursor == "" {
			return names, nil
		}
		if seenCursors[cursor] {
			return nil, newToolListError("tools/list repeats a nextCursor on page %d", len(seenCursors)+1)
		}
		seenCursors[cursor] = true
	}
	return nil, newToolListError("tools/list is over the limit of %d pages", maxToolPages)
}

// openSession tries server/discover and then initialize, unless protocol_version rules out the first.
func openSession(ctx context.Context, upstream *grantbroker.Upstream, transport http.RoundTripper) (*mcp.ClientSession, error) {
	jar, err := cookiejar.New(nil) // a load balancer may route a session by a cookie
	if err != nil {
		return nil, err
	}
	client := mcp.NewClient(&mcp.Implementation{Name: oauth.UserAgent, Version: "0"}, &mcp.ClientOptions{Capabilities: &mcp.ClientCapabilities{}})
	client.AddSendingMiddleware(removeInputSchemas)
	ctx, cancel := withHandshakeTimeout(ctx, upstream, "the handshake")
	defer cancel()
	session, err := client.Connect(ctx, &mcp.StreamableClientTransport{Endpoint: upstream.URL().String(), HTTPClient: &http.Client{Transport: transport, Jar: jar},
		DisableStandaloneSSE: true, MaxEventSize: maxToolListBytes}, &mcp.ClientSessionOptions{ProtocolVersion: upstream.PeekProtocolVersion()})
	if err != nil {
		return nil, classifySDKError(ctx, "the handshake", err)
	}
	return session, nil
}

// removeInputSchemas keeps the SDK from omitting a tool whose schema it rejects. Other clients can call that tool.
func removeInputSchemas(next mcp.MethodHandler) mcp.MethodHandler {
	return func(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
		result, err := next(ctx, method, request)
		if page, ok := result.(*mcp.ListToolsResult); ok && page != nil {
			for _, tool := range page.Tools {
				if tool != nil {
					tool.InputSchema = nil
				}
			}
		}
		return result, err
	}
}

// fetchToolPage returns an empty page if the server does not implement tools.
func fetchToolPage(ctx context.Context, upstream *grantbroker.Upstream, session *mcp.ClientSession, cursor string) (*mcp.ListToolsResult, error) {
	ctx, cancel := withHandshakeTimeout(ctx, upstream, "tools/list")
	defer cancel()
	page, err := session.ListTools(ctx, &mcp.ListToolsParams{Cursor: cursor})
	if err == nil {
		return page, nil
	}
	capabilities := session.InitializeResult().Capabilities
	if cursor == "" && ctx.Err() == nil && (capabilities == nil || capabilities.Tools == nil) && isMethodNotFound(err) {
		return new(mcp.ListToolsResult), nil
	}
	return nil, classifySDKError(ctx, "tools/list", err)
}

// isMethodNotFound also accepts the HTTP status that a stateless server gives that error.
func isMethodNotFound(err error) bool {
	return errors.Is(err, &jsonrpc.Error{Code: jsonrpc.CodeMethodNotFound}) || errors.Is(err, statusError(http.StatusNotFound))
}

func withHandshakeTimeout(ctx context.Context, upstream *grantbroker.Upstream, operation string) (context.Context, context.CancelFunc) {
	timeout := upstream.HandshakeTimeout()
	return context.WithTimeoutCause(ctx, timeout, newToolListError("%s timed out after %s, which is `handshake_timeout`", operation, timeout))
}

// classifySDKError omits the text of err, which can quote the URL's query or a response that echoes the token.
func classifySDKError(ctx context.Context, operation string, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if classified, ok := errors.AsType[*errcode.Error](err); ok {
		return errcode.New(classified.Reason, stepTools, "%s failed: %s", operation, classified.Message)
	}
	if status, ok := errors.AsType[statusError](err); ok {
		return errcode.New(status.getReason(), stepTools, "%s failed: %v", operation, status)
	}
	if rpcError, ok := errors.AsType[*jsonrpc.Error](err); ok {
		return newToolListError("%s failed with the JSON-RPC error %d", operation, rpcError.Code)
	}
	return newToolListError("%s failed: the server's response is malformed or incomplete, or has an unsupported protocol version", operation)
}

// A statusError is an HTTP status other than 2xx.
type statusError int

func (status statusError) Error() string { return fmt.Sprintf("the server answered %d", int(status)) }

func (status statusError) getReason() grantbroker.Reason {
	if status == http.StatusUnauthorized || status == http.StatusForbidden {
		return grantbroker.TokenRejected
	}
	return grantbroker.UpstreamUnavailable
}

// A toolListTransport enforces maxToolListBytes. It returns a statusError for any status other
// than 2xx, so no redirect is followed.
type toolListTransport struct {
	next      http.RoundTripper
	cancel    context.CancelCauseFunc // ends listTools: the SDK does not wrap the error of a body
	readBytes atomic.Int64
}

func (t *toolListTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 != 2 {
		resp.Body.Close()
		return nil, statusError(resp.StatusCode)
	}
	resp.Body = countedBody{resp.Body, t}
	return resp, nil
}

// A countedBody adds the bytes that are read to its transport's readBytes.
type countedBody struct {
	io.ReadCloser
	transport *toolListTransport
}

func (b countedBody) Read(buffer []byte) (int, error) {
	byteCount, err := b.ReadCloser.Read(buffer)
	totalBytes := b.transport.readBytes.Add(int64(byteCount))
	if totalBytes > maxToolListBytes {
		b.transport.cancel(errToolListTooLarge)
		return 0, errToolListTooLarge
	}
	return byteCount, err
}
