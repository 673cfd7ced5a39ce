//go:build !unix

package caddymodule

import "os"

// isOwnedByCurrentUser cannot determine the owner on this platform, so the admin API is disabled.
func isOwnedByCurrentUser(os.FileInfo) bool { return false }
