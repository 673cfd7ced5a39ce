package proxy

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"time"
)

// maxSplitBatchBytes bounds the batch that serveBatchElements holds in memory.
const maxSplitBatchBytes = 1 << 20

// serveBatchElements serves a stub session's batch one element at a time, as an event stream. The
// stub server has negotiated a version with batches, but the upstream may not have them.
func (rc *requestContext) serveBatchElements() error {
	body := rc.body.newReader()
	defer body.Close()
	var elements []json.RawMessage
	if err := json.NewDecoder(body).Decode(&elements); err != nil {
		return rc.forwardRequest(rc.request.Context()) // the upstream reports the syntax error
	}
	if slices.ContainsFunc(rc.getMessage().batch, (*clientMessage).isRequest) {
		rc.writeStreamHeader()
	} else {
		rc.writer.WriteHeader(http.StatusAccepted)
	}
	for _, element := range elements {
		if bytes.HasPrefix(element, []byte("{")) {
			rc.serveBatchElement(element)
		}
	}
	return nil
}

func (rc *requestContext) serveBatchElement(element []byte) {
	child := &requestContext{Proxy: rc.Proxy, request: rc.request, route: rc.route, caller: rc.caller, startedAt: time.Now(),
		isIdentified: true, isBodyRead: true, isBatchElement: true}
	child.body.size, child.body.smallContent = int64(len(element)), element
	child.writer = discardWriter{http.Header{}}
	if child.getMessage().isRequest() {
		child.writer = &eventWriter{stream: rc.writer, header: http.Header{}}
	}
	child.finishResponse(child.serveBufferedRequest())
	if rc.outcome != outcomeForwarded { // the batch was forwarded if any element was
		rc.outcome = child.outcome
	}
	_ = http.NewResponseController(rc.writer).Flush() // fails only if the agent has disconnected
}

// A discardWriter takes the HTTP response to an element that gets no JSON-RPC response.
type discardWriter struct{ header http.Header }

func (w discardWriter) Header() http.Header       { return w.header }
func (discardWriter) WriteHeader(int)             {}
func (discardWriter) Write(p []byte) (int, error) { return len(p), nil }
