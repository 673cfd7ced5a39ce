package errcode

import (
	"errors"
	"fmt"
	"testing"
	"time"
)

func TestOnlyTheOriginClassifiesAnError(t *testing.T) {
	cause := errors.New("cause")
	for name, c := range map[string]struct {
		err      error
		expected Reason
	}{
		"unclassified":    {cause, Internal},
		"wrapped":         {fmt.Errorf("context: %w", NewStoreUnavailable(cause)), StoreUnavailable},
		"store timeout":   {NewTimeout(StepStore, time.Second), StoreUnavailable},
		"refresh timeout": {NewTimeout(StepRefresh, time.Second), IssuerUnavailable},
	} {
		if actual := From(c.err).Reason; actual != c.expected {
			t.Errorf("%s: reason = %s, expected %s", name, actual, c.expected)
		}
	}
}
