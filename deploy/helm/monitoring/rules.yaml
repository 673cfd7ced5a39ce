# For a Prometheus without the Operator, `spec` is the rule file.
# A job is one agent's sidecars.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mcp-sidecar
spec:
  groups:
    - name: mcp-sidecar
      rules:
        # `increase` misses the events before a series' first scrape. These rules use the value of a counter that
        # started at zero within the window, and `increase` for an older one or one that was reset. An alert needs
        # them unless its `for` is longer than its window, so that no single burst can fire it. They are in the
        # alerts' group, and come first, so that an alert reads the results of the same evaluation.
        - record: job:mcp_sidecar_requests_total:increase5m
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_requests_total[5m])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[5m]) > time() - 300
                unless resets(mcp_sidecar_requests_total[5m]) > 0
              or increase(mcp_sidecar_requests_total[5m])
            )
        - record: job:mcp_sidecar_requests_total:increase15m
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_requests_total{outcome="misconfigured"}[15m])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[15m]) > time() - 900
                unless resets(mcp_sidecar_requests_total{outcome="misconfigured"}[15m]) > 0
              or increase(mcp_sidecar_requests_total{outcome="misconfigured"}[15m])
            )
        - record: job:mcp_sidecar_requests_total:increase1h
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_requests_total{outcome="upstream_unavailable"}[1h])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[1h]) > time() - 3600
                unless resets(mcp_sidecar_requests_total{outcome="upstream_unavailable"}[1h]) > 0
              or increase(mcp_sidecar_requests_total{outcome="upstream_unavailable"}[1h])
            )
        - record: job:mcp_sidecar_upstream_responses_total:increase1h
          expr: |
            sum by (namespace, job, upstream, code) (
              last_over_time(mcp_sidecar_upstream_responses_total[1h])
                and ignoring (code) last_over_time(mcp_sidecar_counters_start_time_seconds[1h]) > time() - 3600
                unless resets(mcp_sidecar_upstream_responses_total[1h]) > 0
              or increase(mcp_sidecar_upstream_responses_total[1h])
            )
        - record: job:mcp_sidecar_token_requests_total:increase15m
          expr: |
            sum by (namespace, job, upstream, grant, trigger, outcome) (
              last_over_time(mcp_sidecar_token_requests_total{grant="refresh_token"}[15m])
                and ignoring (grant, trigger, outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[15m]) > time() - 900
                unless resets(mcp_sidecar_token_requests_total{grant="refresh_token"}[15m]) > 0
              or increase(mcp_sidecar_token_requests_total{grant="refresh_token"}[15m])
            )
        - record: job:mcp_sidecar_discoveries_total:increase15m
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_discoveries_total[15m])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[15m]) > time() - 900
                unless resets(mcp_sidecar_discoveries_total[15m]) > 0
              or increase(mcp_sidecar_discoveries_total[15m])
            )
        - record: job:mcp_sidecar_registrations_total:increase15m
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_registrations_total[15m])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[15m]) > time() - 900
                unless resets(mcp_sidecar_registrations_total[15m]) > 0
              or increase(mcp_sidecar_registrations_total[15m])
            )
        - record: job:mcp_sidecar_registrations_total:increase1h
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_registrations_total[1h])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[1h]) > time() - 3600
                unless resets(mcp_sidecar_registrations_total[1h]) > 0
              or increase(mcp_sidecar_registrations_total[1h])
            )
        - record: job:mcp_sidecar_consents_total:increase15m
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_consents_total[15m])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[15m]) > time() - 900
                unless resets(mcp_sidecar_consents_total[15m]) > 0
              or increase(mcp_sidecar_consents_total[15m])
            )
        - record: job:mcp_sidecar_consents_total:increase1h
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_consents_total[1h])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[1h]) > time() - 3600
                unless resets(mcp_sidecar_consents_total[1h]) > 0
              or increase(mcp_sidecar_consents_total[1h])
            )
        - record: job:mcp_sidecar_consents_total:increase6h
          expr: |
            sum by (namespace, job, upstream, outcome) (
              last_over_time(mcp_sidecar_consents_total[6h])
                and ignoring (outcome) last_over_time(mcp_sidecar_counters_start_time_seconds[6h]) > time() - 21600
                unless resets(mcp_sidecar_consents_total[6h]) > 0
              or increase(mcp_sidecar_consents_total[6h])
            )

        # The sidecar suppresses most refreshes of a storm, so the first clause counts suppressed refreshes
        # too. The second is for tokens that expire immediately. `for` is longer than the window, so a
        # single burst that a refresh resolves does not fire.
        - alert: MCPSidecarRefreshStorm
          expr: |
            (
              sum by (namespace, job, upstream) (
                rate(mcp_sidecar_token_requests_total{trigger="unauthorized"}[2m])
                or rate(mcp_sidecar_refreshes_suppressed_total{reason=~"cool_down|rate_limited|breaker_open"}[2m])
              ) > 0.2
            ) / sum by (namespace, job, upstream) (rate(mcp_sidecar_requests_total[2m])) > 0.5
            or
            (sum by (namespace, job, upstream) (rate(mcp_sidecar_token_requests_total[2m])) > 5)
              / sum by (namespace, job, upstream) (rate(mcp_sidecar_requests_total[2m])) > 0.5
          for: 3m
          labels: {severity: warning}
          annotations:
            summary: Most calls to {{ $labels.upstream }} request a new token.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarrefreshstorm

        - alert: MCPSidecarWrongAudience
          expr: |
            (sum by (namespace, job, upstream) (job:mcp_sidecar_requests_total:increase5m{outcome="token_rejected"}) > 5)
              / sum by (namespace, job, upstream) (job:mcp_sidecar_requests_total:increase5m) > 0.5
            or
            max by (namespace, job, upstream) (max_over_time(mcp_sidecar_breaker_open[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: The upstream {{ $labels.upstream }} rejects newly issued tokens.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarwrongaudience

        # The triggers client_check and recovery are excluded: invalid_grant is their normal outcome.
        - alert: MCPSidecarMassInvalidGrant
          expr: |
            (sum by (namespace, job, upstream) (job:mcp_sidecar_token_requests_total:increase15m{grant="refresh_token", trigger=~"expiry|unauthorized", outcome="invalid_grant"}) > 10)
              / sum by (namespace, job, upstream) (job:mcp_sidecar_token_requests_total:increase15m{grant="refresh_token", trigger=~"expiry|unauthorized"}) > 0.25
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The issuer of {{ $labels.upstream }} rejects many users' refresh tokens with invalid_grant.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarmassinvalidgrant

        - alert: MCPSidecarUnsavedGrants
          expr: mcp_sidecar_unsaved_grants > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: Refreshed grants exist only in the memory of {{ or $labels.pod $labels.instance }}. Do not restart it.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarunsavedgrants

        - alert: MCPSidecarVaultUnreachable
          expr: |
            (sum without (operation, outcome) (increase(mcp_sidecar_vault_request_duration_seconds_count{outcome="error"}[2m])) > 2)
              / sum without (operation, outcome) (increase(mcp_sidecar_vault_request_duration_seconds_count[2m])) > 0.5
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: Most requests from {{ or $labels.pod $labels.instance }} to Vault fail.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarvaultunreachable

        # The second clause is for a back-off so long that few token requests are sent. The
        # trigger client_check is excluded: some issuers respond to its refresh token with 500.
        # So is recovery, whose grants are already invalid.
        - alert: MCPSidecarIssuerFailing
          expr: |
            (sum by (namespace, job, upstream) (increase(mcp_sidecar_token_requests_total{trigger=~"consent|expiry|unauthorized", outcome=~"unavailable|unknown"}[5m])) > 3)
              / sum by (namespace, job, upstream) (increase(mcp_sidecar_token_requests_total{trigger=~"consent|expiry|unauthorized"}[5m])) > 0.5
            or
            (sum by (namespace, job, upstream) (increase(mcp_sidecar_requests_total{outcome="issuer_unavailable"}[5m])) > 5)
              / sum by (namespace, job, upstream) (increase(mcp_sidecar_requests_total[5m])) > 0.1
          for: 6m
          labels: {severity: warning}
          annotations:
            summary: The issuer of {{ $labels.upstream }} is failing.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarissuerfailing

        # The first clause is for 5xx responses, and the second for calls that get no usable response. Its
        # denominator omits calls that were never meant to be sent, such as denied ones. The third is for low volume.
        - alert: MCPSidecarUpstreamFailing
          expr: |
            (sum by (namespace, job, upstream) (increase(mcp_sidecar_upstream_responses_total{code="5xx"}[5m])) > 5)
              / sum by (namespace, job, upstream) (increase(mcp_sidecar_upstream_responses_total[5m])) > 0.25
            or
            (sum by (namespace, job, upstream) (increase(mcp_sidecar_requests_total{outcome="upstream_unavailable"}[5m])) > 5)
              / sum by (namespace, job, upstream) (increase(mcp_sidecar_requests_total{outcome=~"forwarded|upstream_unavailable"}[5m])) > 0.25
            or
            max by (namespace, job, upstream) (
              job:mcp_sidecar_upstream_responses_total:increase1h{code="5xx"}
              or job:mcp_sidecar_requests_total:increase1h{outcome="upstream_unavailable"}
            ) > 2.5
              and sum by (namespace, job, upstream) (job:mcp_sidecar_upstream_responses_total:increase1h{code="2xx"}) == 0
          for: 6m
          labels: {severity: critical}
          annotations:
            summary: The upstream {{ $labels.upstream }} is failing or cannot be reached.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarupstreamfailing

        # A deployment registers once, however many pods it has. `increase` extrapolates, so > 3.5 means 4 events.
        - alert: MCPSidecarRegistrationChurn
          expr: sum by (namespace, job, upstream) (job:mcp_sidecar_registrations_total:increase1h{outcome="success"}) > 3.5
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: The sidecar repeatedly registers new clients at the issuer of {{ $labels.upstream }}.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarregistrationchurn

        # One event is enough: a misconfiguration is not transient.
        - alert: MCPSidecarMisconfiguredUpstream
          expr: |
            sum by (namespace, job, upstream) (
              job:mcp_sidecar_requests_total:increase15m{outcome="misconfigured"} > 0
              or job:mcp_sidecar_discoveries_total:increase15m{outcome="misconfigured"} > 0
              or job:mcp_sidecar_registrations_total:increase15m{outcome="misconfigured"} > 0
              or job:mcp_sidecar_consents_total:increase15m{outcome="misconfigured"} > 0
            )
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: The upstream {{ $labels.upstream }} is misconfigured. The log names the setting to change.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarmisconfiguredupstream

        # The first two clauses count failures. The last two count consents that get no callback,
        # as when the issuer shows its own error page. The 6h clauses are for low volume.
        # `increase` extrapolates, so > 2.5 means 3 events. `for` lets open consents finish.
        - alert: MCPSidecarConsentsFailing
          expr: |
            (sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase1h{outcome=~"misconfigured|issuer_unavailable|wrong_issuer|store_unavailable|upstream_unavailable|internal_error"}) > 2.5)
              / sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase1h{outcome=~"success|misconfigured|issuer_unavailable|wrong_issuer|store_unavailable|upstream_unavailable|internal_error"}) > 0.25
            or
            sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase6h{outcome=~"misconfigured|issuer_unavailable|wrong_issuer|store_unavailable|upstream_unavailable|internal_error"}) > 2.5
              unless sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase6h{outcome="success"}) > 0
            or
            sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase1h{outcome="started"}) > 4.5
              unless sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase1h{outcome=~"success|declined"}) > 0
            or
            sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase6h{outcome="started"}) > 4.5
              unless sum by (namespace, job, upstream) (job:mcp_sidecar_consents_total:increase6h{outcome=~"success|declined"}) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Users cannot connect to {{ $labels.upstream }}.
            runbook_url: https://github.com/mcpsidecar/mcp-sidecar/blob/main/docs/runbook.md#mcpsidecarconsentsfailing
