package cli

import (
	"runtime/debug"
	"strings"
)

// version is set by the linker, with -X, in a release.
var version string

// getVersion falls back on the build info: the tag given to `go install`, or the state of the checkout.
func getVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return strings.TrimPrefix(info.Main.Version, "v")
	}
	return version
}
