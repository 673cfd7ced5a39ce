package proxy

import (
	"io"
	"strings"
	"testing"
)

func TestMetaInsertion(t *testing.T) {
	for message, expected := range map[string]string{
		`{"id":1}`:                                   `{"params":{"_meta":{"m":1}},"id":1}`,
		`{"params": { } }`:                           `{"params": {"_meta":{"m":1} } }`,
		`{"params":{"_meta":{}}}`:                    `{"params":{"_meta":{"m":1}}}`,
		`{"params":{"a":{"_meta":{}}}}`:              `{"params":{"_meta":{"m":1},"a":{"_meta":{}}}}`,
		`{"params":{},"x":{"_meta":{}}}`:             `{"params":{"_meta":{"m":1}},"x":{"_meta":{}}}`,
		`{"params2":{},"id":"\"params\":{"}`:         `{"params":{"_meta":{"m":1}},"params2":{},"id":"\"params\":{"}`,
		`{"params":{"a":["}\\"],"_meta":{"p":"t"}}}`: `{"params":{"a":["}\\"],"_meta":{"m":1,"p":"t"}}}`,
		`[{"id":1}]`:                                 `[{"id":1}]`,
	} {
		planned := planMetaInsertion(strings.NewReader(message), `"m":1`)
		actual, err := io.ReadAll(planned.applyTo(io.NopCloser(strings.NewReader(message))))
		if err != nil || string(actual) != expected {
			t.Errorf("%s became %s (%v), expected %s", message, actual, err, expected)
		}
	}
}
