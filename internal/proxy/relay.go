package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
)

const (
	eventStreamType = "text/event-stream"

	// headerFlushDelay is how long a stream's header is buffered, to be sent in one write with the first event.
	headerFlushDelay = 2 * time.Millisecond
	// idleBufferSize is the size of the read buffer of an idle stream.
	idleBufferSize = 4 << 10
	// longStreamDuration is below the minute after which Caddy's write deadline passes on a quiet stream.
	longStreamDuration = 30 * time.Second
)

var errDisconnected = errors.New("the user has disconnected")

func isEventStream(header http.Header) bool {
	contentType := header.Get("Content-Type")
	return len(contentType) >= len(eventStreamType) && strings.EqualFold(contentType[:len(eventStreamType)], eventStreamType)
}

// relayResponse copies the upstream's response to the agent as it arrives.
func (rc *requestContext) relayResponse(resp *http.Response, call *grantbroker.Call) {
	defer resp.Body.Close()
	if _, isStreamStarted := rc.writer.(*eventWriter); isStreamStarted && (call.HasToken() || rc.isBatchElement) {
		// The agent has the header of the first attempt, so this status and content coding cannot reach it.
		if resp.StatusCode != http.StatusOK {
			requestName := "the retry with the user's token"
			if rc.isBatchElement {
				requestName = "a request of the batch"
			}
			rc.writeError(newStatusError(resp.StatusCode, requestName))
			return
		}
		contentcoding.DecodeResponse(resp)
	}
	rc.body.releaseAfterReaders()
	rc.countRequest(outcomeForwarded)
	rc.copyResponseHeader(resp.Header, call.GetConsentID())
	rc.writer.WriteHeader(resp.StatusCode)
	if isEventStream(resp.Header) {
		_, err := rc.copyStream(resp.Body, call)
		if err != nil && !errors.Is(err, errDisconnected) {
			panic(http.ErrAbortHandler)
		}
		return
	}
	buffer := chunkPool.Get().(*chunk)
	defer chunkPool.Put(buffer)
	// Hiding ReadFrom keeps a small response in one write with its header.
	if _, err := io.CopyBuffer(struct{ io.Writer }{rc.writer}, resp.Body, buffer[:]); err != nil {
		panic(http.ErrAbortHandler) // a truncated response must not appear complete
	}
}

// A streamWatcher flushes the header of a stream whose first event is late, and then closes the
// stream if its user disconnects.
type streamWatcher struct {
	poller
	isDisconnected atomic.Bool

	headerMu        sync.Mutex // guards isHeaderPending, and the writer while that is true
	isHeaderPending bool
}

// takeHeader makes the caller responsible for the header. If flusher is not nil, it flushes a pending one.
func (w *streamWatcher) takeHeader(flusher *http.ResponseController) {
	w.headerMu.Lock()
	defer w.headerMu.Unlock()
	if w.isHeaderPending && flusher != nil {
		_ = flusher.Flush() // if the agent has disconnected, the request's context ends the read
	}
	w.isHeaderPending = false
}

// copyStream sends each event as it arrives. The error is nil at the end of events, and errDisconnected
// once the user has disconnected. isBetweenEvents is false if the agent has received part of an event.
func (rc *requestContext) copyStream(events io.ReadCloser, call *grantbroker.Call) (isBetweenEvents bool, err error) {
	ctx, controller := rc.request.Context(), http.NewResponseController(rc.writer)
	reader := &streamReader{source: events, idleBuffer: make([]byte, idleBufferSize)}
	defer reader.releaseChunk()
	watcher := &streamWatcher{isHeaderPending: true}
	watcher.start(headerFlushDelay, func() bool {
		watcher.takeHeader(controller)
		isConnected := call.IsStillConnected(ctx)
		if !isConnected {
			watcher.isDisconnected.Store(true)
			events.Close()
		}
		return isConnected
	})
	defer watcher.stop()
	defer func() {
		if time.Since(rc.startedAt) > longStreamDuration {
			_ = controller.Flush() // renews the write deadline for the last chunk
		}
	}()

	data, readErr := reader.readAvailable()
	watcher.takeHeader(nil)
	for isBetweenEvents = true; ; {
		mayForward := !watcher.isDisconnected.Load() && (len(data) == 0 || call.IsStillConnected(ctx))
		if !mayForward {
			return isBetweenEvents, errDisconnected
		}
		if len(data) > 0 {
			isBetweenEvents = endsEvent(data)
		}
		if _, err := rc.writer.Write(data); err != nil || errors.Is(readErr, io.EOF) {
			return isBetweenEvents, err
		}
		if err := errors.Join(controller.Flush(), readErr); err != nil {
			return isBetweenEvents, err
		}
		data, readErr = reader.readAvailable()
	}
}

// endsEvent reports whether data ends with a blank line, or is one comment.
func endsEvent(data []byte) bool {
	text := bytes.TrimRight(data, "\r\n")
	terminator := string(data[len(text):])
	isBlankLine := len(terminator) > 1 && terminator != "\r\n"
	isComment := len(text) > 0 && text[0] == ':' && terminator != "" && !bytes.ContainsAny(text, "\r\n")
	return isBlankLine || isComment
}

// A streamReader blocks on a small buffer, since most streams are idle. It uses a pooled
// chunk while reads fill their buffer.
type streamReader struct {
	source          io.Reader
	wasLastReadFull bool
	chunk           *chunk
	idleBuffer      []byte
}

// readAvailable returns the bytes that have arrived, which are valid until its next call.
func (r *streamReader) readAvailable() ([]byte, error) {
	r.releaseChunk()
	buffer := r.idleBuffer
	if r.wasLastReadFull {
		r.chunk = chunkPool.Get().(*chunk)
		buffer = r.chunk[:]
	}
	count, err := r.source.Read(buffer)
	r.wasLastReadFull = count == len(buffer)
	return buffer[:count], err
}

func (r *streamReader) releaseChunk() {
	if r.chunk != nil {
		chunkPool.Put(r.chunk)
		r.chunk = nil
	}
}
