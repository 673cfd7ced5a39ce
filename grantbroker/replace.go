package grantbroker

import (
	"context"
	"math"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/refresh"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
)

// This file lets a process replace a broker that still has unsaved grants.

// DefaultStoreTimeout applies until [Broker.SetStoreTimeout] is called.
const DefaultStoreTimeout = storage.DefaultTimeout

// CloseWhenSaved is Close with no deadline. Once ctx ends, it waits for at most 30 s more.
func (b *Broker) CloseWhenSaved(ctx context.Context) {
	stop := context.AfterFunc(ctx, func() {
		background.Sleep(b.group.Context(), refresh.DrainTimeout)
		b.group.Close(0)
	})
	defer stop()
	b.group.Close(math.MaxInt64)
}

// SharesStore reports whether the stores of b and other have the same signing key, and so are
// one store or copies of it.
func (b *Broker) SharesStore(ctx context.Context, other *Broker) (bool, error) {
	const purpose = "store identity"
	signer, err := b.LoadSigner(ctx)
	if err != nil {
		return false, err
	}
	otherSigner, err := other.LoadSigner(ctx)
	if err != nil {
		return false, err
	}
	return signer.Verify(otherSigner.Sign(purpose), purpose), nil
}

// IncludeUnsavedGrants adds the unsaved grants of the brokers from listReplaced to b's gauge.
// It must be called before Collectors.
func (b *Broker) IncludeUnsavedGrants(listReplaced func() []*Broker) {
	b.metrics.UnsavedGrants = unsavedGrantsSum{b.metrics.UnsavedGrants, listReplaced}
}

// An unsavedGrantsSum changes only the value that is collected. Write still returns the gauge's own.
type unsavedGrantsSum struct {
	prometheus.Gauge
	listReplaced func() []*Broker
}

func (s unsavedGrantsSum) Collect(metrics chan<- prometheus.Metric) {
	sum := readGauge(s.Gauge)
	for _, replaced := range s.listReplaced() {
		sum += readGauge(replaced.metrics.UnsavedGrants)
	}
	metrics <- prometheus.MustNewConstMetric(s.Desc(), prometheus.GaugeValue, sum)
}

func readGauge(gauge prometheus.Gauge) float64 {
	var metric dto.Metric
	_ = gauge.Write(&metric) // it cannot fail for a gauge
	return metric.GetGauge().GetValue()
}
