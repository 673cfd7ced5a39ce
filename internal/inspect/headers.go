package inspect

import (
	"cmp"
	"encoding/base64"
	"mime"
	"net/http"
	"strings"
)

// CheckHeaders adds to r's Ambiguity if header could make a server decode the body in another way,
// or if a gateway that routes by Mcp-Method or Mcp-Name would see another request.
func (r *Request) CheckHeaders(header http.Header) {
	for _, name := range [...]string{"Content-Type", "Content-Encoding", "Mcp-Method", "Mcp-Name"} {
		if len(header[name]) > 1 {
			r.reportAmbiguity("the header %s is repeated", name)
		}
	}
	if encodings := header["Content-Encoding"]; encodings != nil && !strings.EqualFold(encodings[0], "identity") {
		r.reportAmbiguity("the body must have no Content-Encoding")
	}
	if types := header["Content-Type"]; types != nil && !isJSONInUTF8(types[0]) {
		r.reportAmbiguity("Content-Type must be application/json, in UTF-8")
	}
	for _, m := range r.Messages {
		if methods := header["Mcp-Method"]; methods != nil && decodeHeaderValue(methods[0]) != m.Method {
			r.reportAmbiguity("the header Mcp-Method differs from the body's method")
		}
		name := SelectRoutingName(m.Method, m.Name, m.URI)
		if names := header["Mcp-Name"]; names != nil && name != "" && decodeHeaderValue(names[0]) != name {
			r.reportAmbiguity("the header Mcp-Name differs from the body's params")
		}
	}
}

// SelectRoutingName returns the one of the params name and uri that is the Mcp-Name of method, or "".
func SelectRoutingName(method, name, uri string) string {
	switch {
	case method == MethodCallTool, method == "prompts/get":
		return name
	case strings.HasPrefix(method, "resources/"):
		return uri
	}
	return ""
}

func isJSONInUTF8(contentType string) bool {
	if contentType == "application/json" {
		return true
	}
	mediaType, params, err := mime.ParseMediaType(contentType)
	return err == nil && mediaType == "application/json" && strings.EqualFold(cmp.Or(params["charset"], "utf-8"), "utf-8")
}

// decodeHeaderValue undoes the base64 form that MCP uses for a value that a header cannot hold.
func decodeHeaderValue(value string) string {
	encoded, hasPrefix := strings.CutPrefix(value, "=?base64?")
	encoded, hasSuffix := strings.CutSuffix(encoded, "?=")
	if !hasPrefix || !hasSuffix {
		return value
	}
	decoded, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return value
	}
	return string(decoded)
}
