package proxy

import (
	"net/http"
	"sync"
)

// A streamPrefix is the header and the events that precede a stream's JSON-RPC response.
// It buffers them until startStream, and then forwards each event at once.
type streamPrefix struct {
	rc     *requestContext
	header http.Header

	mu         sync.Mutex // guards the fields below and rc.writer, since a timer calls startStream
	buffer     []byte
	isStarted  bool
	isDetached bool
}

// addEvent returns false, and ignores event, if the buffer is full.
func (p *streamPrefix) addEvent(event []byte) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.buffer) > maxInspectedBytes {
		return false
	}
	p.buffer = append(p.buffer, event...)
	if p.isStarted {
		p.flushBuffer()
	}
	return true
}

func (p *streamPrefix) startStream() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isStarted || p.isDetached {
		return
	}
	p.isStarted = true
	p.rc.copyResponseHeader(p.header, "")      // only a call without a token is inspected
	p.rc.writer.Header().Del("Content-Length") // the sidecar may replace the last event
	p.rc.writer.WriteHeader(http.StatusOK)
	p.flushBuffer()
}

// flushBuffer ignores errors: if the agent has disconnected, the request's context ends the read.
func (p *streamPrefix) flushBuffer() {
	_, _ = p.rc.writer.Write(p.buffer)
	_ = http.NewResponseController(p.rc.writer).Flush()
	p.buffer = nil
}

// detachBuffer returns the events that were not forwarded. If the stream has started,
// whatever rc.writer receives afterwards continues it.
func (p *streamPrefix) detachBuffer() []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isDetached = true
	if p.isStarted {
		p.rc.writer = &eventWriter{stream: p.rc.writer, header: http.Header{}}
	}
	return p.buffer
}
