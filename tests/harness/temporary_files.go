package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// SumBodyFileBytes returns the total size of the replica's open temporary files for request
// bodies. They are unlinked, so it reads /proc, and skips the test on a system other than Linux.
func (s *Sidecar) SumBodyFileBytes() (byteCount int64) {
	t := s.fleet.T
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skipf("listing a process's open files is not implemented for GOOS %s", runtime.GOOS)
	}
	for _, descriptor := range Must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.Cmd.Process.Pid)))(t) {
		target, _ := os.Readlink(descriptor) // it may have been closed since
		info, err := os.Stat(descriptor)
		if err == nil && strings.Contains(target, "mcp-sidecar-body-") {
			byteCount += info.Size()
		}
	}
	return byteCount
}
