// Package contentcoding decodes the HTTP responses that the sidecar parses itself.
// Gateways compress some responses although the request asks for no compression.
package contentcoding

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	// maxCodings bounds the number of decoders, and so the memory, for one response.
	maxCodings = 2
	// maxZstdWindow is the limit for HTTP in RFC 9659.
	maxZstdWindow = 8 << 20
)

type decoderFactory func(*bufio.Reader) (io.Reader, error)

var decoderFactories = map[string]decoderFactory{
	"gzip":    newGzipReader,
	"x-gzip":  newGzipReader,
	"deflate": newDeflateReader,
	"br":      func(source *bufio.Reader) (io.Reader, error) { return brotli.NewReader(source), nil },
	"zstd": func(source *bufio.Reader) (io.Reader, error) {
		// With a concurrency of 1 the decoder starts no goroutine, and needs no Close.
		return zstd.NewReader(source, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	},
}

// RequestIdentity sets the request header that asks for an uncompressed response.
func RequestIdentity(header http.Header) { header.Set("Accept-Encoding", "identity") }

// DecodeResponse replaces resp.Body with a streaming decoder for its Content-Encoding,
// and removes the headers that describe the encoded body. It leaves resp unchanged if
// a coding is unknown or there are more than maxCodings. The decoded size is
// unbounded: the caller limits what it reads.
func DecodeResponse(resp *http.Response) {
	var factories []decoderFactory
	for _, value := range resp.Header["Content-Encoding"] {
		for coding := range strings.SplitSeq(value, ",") {
			coding = strings.ToLower(strings.TrimSpace(coding))
			if coding == "" || coding == "identity" {
				continue
			}
			if decoderFactories[coding] == nil || len(factories) == maxCodings {
				return
			}
			factories = append(factories, decoderFactories[coding])
		}
	}
	if len(factories) == 0 {
		return
	}
	for _, factory := range slices.Backward(factories) {
		resp.Body = &decodedBody{ReadCloser: resp.Body, newDecoder: factory}
	}
	resp.Header.Del("Content-Encoding")
	resp.Header.Del("Content-Length")
	resp.ContentLength, resp.Uncompressed = -1, true
}

// A decodedBody creates its decoder in the first Read, because creating one blocks
// until the body's first bytes arrive.
type decodedBody struct {
	io.ReadCloser
	newDecoder decoderFactory
	decoder    io.Reader
	err        error
}

func (b *decodedBody) Read(p []byte) (int, error) {
	if b.decoder == nil && b.err == nil {
		source := bufio.NewReader(b.ReadCloser)
		_, b.err = source.Peek(1) // an empty body is valid under any coding
		if b.err == nil {
			b.decoder, b.err = b.newDecoder(source)
		}
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.decoder.Read(p)
}

func newGzipReader(source *bufio.Reader) (io.Reader, error) { return gzip.NewReader(source) }

// newDeflateReader also accepts data without the zlib header (RFC 9110 section 8.4.1.2).
func newDeflateReader(source *bufio.Reader) (io.Reader, error) {
	header, err := source.Peek(2)
	if err == nil && header[0]&0x0f == 8 && (int(header[0])<<8|int(header[1]))%31 == 0 {
		return zlib.NewReader(source)
	}
	return flate.NewReader(source), nil
}
