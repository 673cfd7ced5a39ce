package proxy

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

func TestBodyCanBeRereadFromMemoryAndFile(t *testing.T) {
	for _, size := range []int64{0, 1, maxSmallBodyBytes, maxSmallBodyBytes + 1, chunkSize, chunkSize + 1, 3 * chunkSize, 4*chunkSize + 7} {
		for _, declaredSize := range []int64{size, -1} {
			for _, availableBytes := range []int64{0, 2 * chunkSize, memoryBudgetBytes} {
				content := make([]byte, size)
				rand.Read(content)
				var body requestBody
				var budget bodyBudget
				budget.memoryBytes.Store(memoryBudgetBytes - availableBytes)
				err := body.readRequest(&http.Request{ContentLength: declaredSize, Body: io.NopCloser(iotest.HalfReader(bytes.NewReader(content)))}, size, &budget)
				err = errors.Join(err, iotest.TestReader(body.newReader(), content), iotest.TestReader(body.newReader(), content))
				if err != nil {
					t.Fatalf("size %d, declaredSize %d, availableBytes %d: %.200s", size, declaredSize, availableBytes, err)
				}
				if body.getChunkCapacity() > availableBytes+chunkSize {
					t.Errorf("%d bytes are in memory, with availableBytes %d", body.getChunkCapacity(), availableBytes)
				}
				body.release()
				if budget.memoryBytes.Load() != memoryBudgetBytes-availableBytes || budget.fileBytes.Load() != 0 {
					t.Errorf("size %d, declaredSize %d: the budget was not released", size, declaredSize)
				}
			}
		}
	}
}

func TestReleasedBodyReturnsNoBytes(t *testing.T) {
	var body requestBody
	if err := body.readRequest(&http.Request{ContentLength: -1, Body: io.NopCloser(strings.NewReader("alice's"))}, DefaultMaxBody, new(bodyBudget)); err != nil {
		t.Fatal(err)
	}
	reader := body.newReader()
	body.release()
	actual, err := io.ReadAll(reader)
	if len(actual) > 0 || err == nil {
		t.Errorf("read %q, %v from a released chunk, which another user's request may hold", actual, err)
	}
}

func TestTruncatedBodyIsNotForwarded(t *testing.T) {
	var body requestBody
	defer body.release()
	truncated := io.MultiReader(strings.NewReader("{"), iotest.ErrReader(io.ErrUnexpectedEOF))
	err := body.readRequest(&http.Request{ContentLength: -1, Body: io.NopCloser(truncated)}, DefaultMaxBody, new(bodyBudget))
	if !errors.Is(err, errAbandoned) {
		t.Errorf("error = %v, expected errAbandoned", err)
	}
}

func TestBodyIsReleasedAfterItsLastReader(t *testing.T) {
	content := bytes.Repeat([]byte("x"), 3*chunkSize)
	var body requestBody
	var budget bodyBudget
	budget.memoryBytes.Store(memoryBudgetBytes)
	if err := body.readRequest(&http.Request{ContentLength: -1, Body: io.NopCloser(bytes.NewReader(content))}, DefaultMaxBody, &budget); err != nil {
		t.Fatal(err)
	}
	rejected, accepted := body.newReader(), body.newReader()
	body.releaseAfterReaders()
	rejected.Close()
	rejected.Close()
	actual, err := io.ReadAll(accepted)
	if err != nil || !bytes.Equal(actual, content) {
		t.Errorf("the remaining reader got %d bytes and %v, expected %d bytes", len(actual), err, len(content))
	}
	if budget.fileBytes.Load() != 0 {
		t.Errorf("fileBytes = %d after the last reader's end, expected 0", budget.fileBytes.Load())
	}
}

func TestBodyOverTheFileBudgetIsRefused(t *testing.T) {
	for _, declaredSize := range []int64{4 * chunkSize, -1} {
		var body requestBody
		var budget bodyBudget
		budget.memoryBytes.Store(memoryBudgetBytes)
		budget.fileBytes.Store(fileBudgetBytes - chunkSize)
		err := body.readRequest(&http.Request{ContentLength: declaredSize, Body: io.NopCloser(bytes.NewReader(make([]byte, 4*chunkSize)))}, DefaultMaxBody, &budget)
		body.release()
		if !errcode.HasReason(err, reasonOverloaded) || budget.fileBytes.Load() != fileBudgetBytes-chunkSize {
			t.Errorf("declaredSize %d: error = %v, fileBytes = %d", declaredSize, err, budget.fileBytes.Load())
		}
	}
}
