package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"sync"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

const (
	maxSmallBodyBytes = 8 << 10  // a body up to this size gets its own slice, not a chunk
	chunkSize         = 64 << 10 // the most that Caddy writes at once
)

// A chunk is pooled, so past the bytes written to it, it may hold another user's.
type chunk [chunkSize]byte

var chunkPool = sync.Pool{New: func() any { return new(chunk) }}

// A requestBody is buffered so that it can be resent. Unless it is small, it is stored in
// chunks, and the part that exceeds the budget in an unlinked temporary file.
type requestBody struct {
	size         int64
	smallContent []byte

	mu                sync.Mutex // guards the fields below, which a transport may still read during release
	chunks            []*chunk
	spillFile         *os.File
	reservedFileBytes int64
	budget            *bodyBudget
	readerCount       int  // of the readers from newReader that have not finished
	isFinal           bool // no further reader will be created
}

var _ io.ReaderAt = (*requestBody)(nil)

func newSmallBody(content []byte) *requestBody {
	return &requestBody{size: int64(len(content)), smallContent: content}
}

// readRequest buffers the body of r, which must not exceed maxBytes.
func (b *requestBody) readRequest(r *http.Request, maxBytes int64, budget *bodyBudget) (err error) {
	declaredSize := r.ContentLength
	switch {
	case declaredSize > maxBytes:
		return newBodyTooLargeError(maxBytes)
	case declaredSize >= 0 && declaredSize <= maxSmallBodyBytes:
		b.size, b.smallContent = declaredSize, make([]byte, declaredSize)
		_, err = io.ReadFull(r.Body, b.smallContent)
	default:
		b.budget = budget
		err = b.readChunks(r.Body, declaredSize, maxBytes)
	}
	if _, isFileError := errors.AsType[*fs.PathError](err); isFileError {
		return &grantbroker.Error{Reason: grantbroker.Misconfigured, Step: stepForward, Cause: err,
			Message: "a large request body could not be written to a temporary file; give the sidecar a writable TMPDIR"}
	}
	if _, isClassified := errors.AsType[*grantbroker.Error](err); isClassified {
		return err
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errAbandoned, err)
	}
	if b.size > maxBytes {
		return newBodyTooLargeError(maxBytes)
	}
	return nil
}

// readChunks reads declaredSize bytes from source. If declaredSize is -1, it reads up to the
// end of source, or one byte more than maxBytes.
func (b *requestBody) readChunks(source io.Reader, declaredSize, maxBytes int64) error {
	source = io.LimitReader(source, maxBytes+1)
	for b.size != declaredSize {
		if b.size == b.getChunkCapacity() {
			isAdded := b.tryAddChunk()
			if !isAdded {
				return b.spillToFile(source, declaredSize, max(fileBudgetBytes, maxBytes))
			}
		}
		count, err := source.Read(b.chunks[b.size/chunkSize][b.size%chunkSize:])
		b.size += int64(count)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *requestBody) tryAddChunk() bool {
	isWithinBudget := len(b.chunks) == 0 || b.budget.tryAcquireChunk()
	if isWithinBudget {
		b.chunks = append(b.chunks, chunkPool.Get().(*chunk))
	}
	return isWithinBudget
}

func (b *requestBody) getChunkCapacity() int64 { return int64(len(b.chunks)) * chunkSize }

// spillToFile writes the rest of source to a temporary file. A declaredSize is reserved at once,
// so that concurrent bodies cannot each take a part of maxFileBytes and all fail.
func (b *requestBody) spillToFile(source io.Reader, declaredSize, maxFileBytes int64) (err error) {
	b.spillFile, err = os.CreateTemp("", "mcp-sidecar-body-")
	if err != nil {
		return err
	}
	if err := os.Remove(b.spillFile.Name()); err != nil {
		return err
	}
	for b.size != declaredSize {
		stepBytes := int64(chunkSize)
		if declaredSize >= 0 {
			stepBytes = declaredSize - b.size
		}
		if err := b.budget.acquireFileBytes(stepBytes, maxFileBytes); err != nil {
			return err
		}
		b.reservedFileBytes += stepBytes
		count, err := io.CopyN(b.spillFile, source, stepBytes)
		b.size += count
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// getPrefix returns the first bytes of the body, up to maxSmallBodyBytes. They are valid until it is released.
func (b *requestBody) getPrefix() []byte {
	prefix := b.smallContent
	if b.chunks != nil {
		prefix = b.chunks[0][:]
	}
	return prefix[:min(b.size, maxSmallBodyBytes)]
}

// newReader returns a reader for a transport. The body is retained until it is read to its end or closed.
func (b *requestBody) newReader() io.ReadCloser {
	if b.smallContent != nil {
		// net/http recognizes this type, and sends it in one write with the header.
		return io.NopCloser(bytes.NewReader(b.smallContent))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.readerCount++
	return &bodyReader{source: io.NewSectionReader(b, 0, b.size), finish: sync.OnceFunc(b.finishReader)}
}

// A bodyReader calls finish at the end of source too, since HTTP/2 closes a request's body only
// when the response has ended.
type bodyReader struct {
	source io.Reader
	finish func()
}

func (r *bodyReader) Read(p []byte) (int, error) {
	count, err := r.source.Read(p)
	if err != nil {
		r.finish()
	}
	return count, err
}

func (r *bodyReader) Close() error {
	r.finish()
	return nil
}

// ReadAt does not check b.size: the SectionReader of newReader does.
func (b *requestBody) ReadAt(p []byte, offset int64) (count int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.chunks == nil {
		return 0, fs.ErrClosed
	}
	for count < len(p) && offset < b.getChunkCapacity() {
		copiedCount := copy(p[count:], b.chunks[offset/chunkSize][offset%chunkSize:])
		count += copiedCount
		offset += int64(copiedCount)
	}
	if count == len(p) {
		return count, nil
	}
	fileCount, err := b.spillFile.ReadAt(p[count:], offset-b.getChunkCapacity())
	return count + fileCount, err
}

func (b *requestBody) finishReader() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.readerCount--
	if b.isFinal && b.readerCount == 0 {
		b.releaseLocked()
	}
}

// releaseAfterReaders is for a body that will not be resent. A server may respond before it has
// read the whole request, so a transport may still be reading.
func (b *requestBody) releaseAfterReaders() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isFinal = true
	if b.readerCount == 0 {
		b.releaseLocked()
	}
}

// release makes every further read fail, unless the body is small. It may be called repeatedly.
func (b *requestBody) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.releaseLocked()
}

func (b *requestBody) releaseLocked() {
	for index, buffer := range b.chunks {
		chunkPool.Put(buffer)
		if index > 0 {
			b.budget.releaseChunk()
		}
	}
	b.chunks = nil
	if b.spillFile != nil {
		b.spillFile.Close()
		b.budget.releaseFileBytes(b.reservedFileBytes)
		b.spillFile = nil
	}
}

func newBodyTooLargeError(maxBytes int64) error {
	return newRequestError(reasonTooLarge, "the request body is over the limit of %d bytes, which `max_body` sets", maxBytes)
}
