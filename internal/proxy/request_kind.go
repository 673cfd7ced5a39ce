package proxy

import (
	"bytes"
	"net/http"
	"slices"

	"github.com/mcpsidecar/mcp-sidecar/internal/inspect"
)

// A requestKind says how a request is served.
type requestKind int

const (
	kindOther       requestKind = iota // forwarded without parsing, such as a tool call
	kindHandshake                      // a handshake or a list, for which the stub server can respond
	kindConnectTool                    // a call of connect_<upstream>
	kindStream                         // a GET or subscriptions/listen
)

const (
	methodInitialize  = "initialize"
	methodInitialized = "notifications/initialized"
	methodDiscover    = "server/discover"
	methodListen      = "subscriptions/listen"
	methodListTools   = inspect.MethodListTools
	methodPing        = "ping"

	connectToolPrefix = "connect_"
)

// kindMarkers has a substring of every message that is kindHandshake or kindConnectTool.
var kindMarkers = [][]byte{[]byte("initialize"), []byte(`/list"`), []byte(`/discover"`), []byte(connectToolPrefix)}

// classifyRequest parses the body only if its first bytes have one of kindMarkers.
func (rc *requestContext) classifyRequest() requestKind {
	switch {
	case rc.request.Method == http.MethodGet:
		return kindStream
	case rc.request.Method != http.MethodPost || rc.body.size > chunkSize:
		return kindOther
	case rc.request.Header.Get(methodHeader) == methodListen && rc.getMessage().Method == methodListen && rc.getMessage().isRequest():
		return kindStream
	}
	prefix := rc.body.getPrefix()
	if !slices.ContainsFunc(kindMarkers, func(marker []byte) bool { return bytes.Contains(prefix, marker) }) {
		return kindOther
	}
	message := rc.getMessage()
	switch {
	case message.isHandshakeOrList():
		return kindHandshake
	case message.isRequest() && message.getToolName() == rc.getConnectToolName():
		return kindConnectTool
	}
	return kindOther
}

func (m *clientMessage) isHandshakeOrList() bool {
	return m.Method == methodInitialized || m.isRequest() && (m.Method == methodInitialize || m.Method == methodDiscover || newEmptyList(m.Method) != nil)
}
