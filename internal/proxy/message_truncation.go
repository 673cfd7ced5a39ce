package proxy

import (
	"bufio"
	"bytes"
	"io"
	"strings"
)

const (
	maxParamBytes            = 4 * maxInitializeParamsBytes
	maxTruncatedMessageBytes = 8 * maxParamBytes
)

// paramPlaceholder replaces a param over maxParamBytes. It is over that size too, so the
// replacement evades no size limit.
var paramPlaceholder = `"` + strings.Repeat(" ", maxParamBytes) + `"`

// truncateParams returns a JSON-RPC message with paramPlaceholder in place of each long param,
// such as a tool's arguments, which a decoder would hold in memory. A message that is still
// over maxTruncatedMessageBytes is cut at that size, and so does not parse.
func truncateParams(message io.Reader) io.Reader {
	var (
		paramsDepth         = 2 // one more in a batch
		output              []byte
		depth               int
		inString, isEscaped bool
		paramStart          = -1 // the index in output of the current param's value
		isSkipping          bool
	)
	source := bufio.NewReader(message)
	for len(output) < maxTruncatedMessageBytes {
		char, err := source.ReadByte()
		if err != nil {
			break
		}
		switch {
		case isEscaped:
			isEscaped = false
		case inString:
			isEscaped = char == '\\'
			inString = char != '"'
		case depth == 0 && char == '[':
			depth, paramsDepth = 1, 3
		case depth == paramsDepth && char == ':':
			paramStart = len(output) + 1
		case depth == paramsDepth && (char == ',' || char == '}'):
			paramStart, isSkipping = -1, false
			fallthrough
		default:
			inString = char == '"'
			depth += getDepthChange(char)
		}
		if isSkipping {
			continue
		}
		output = append(output, char)
		isSkipping = paramStart >= 0 && len(output)-paramStart > maxParamBytes
		if isSkipping {
			output = append(output[:paramStart], paramPlaceholder...)
		}
	}
	return bytes.NewReader(output)
}

func getDepthChange(char byte) int {
	switch char {
	case '{', '[':
		return 1
	case '}', ']':
		return -1
	}
	return 0
}
