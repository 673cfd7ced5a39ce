# promtool's tests of deploy/helm/monitoring/rules.yaml, with one sample a minute. Each
# lists every alert that fires, so each alert is also tested not to fire in the other incidents.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  # Healthy traffic, with an occasional failure.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+6000x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="consent_required"}', values: 0+60x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: 0+10x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="issuer_unavailable"}', values: 0+2x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: 0x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="success"}', values: 0+100x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: 0+2x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unavailable"}', values: 0+1x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="unauthorized", outcome="success"}', values: 0+15x30}
      - {series: 'mcp_sidecar_refreshes_suppressed_total{upstream="notes", reason="joined"}', values: 0+200x30}
      - {series: 'mcp_sidecar_refreshes_suppressed_total{upstream="notes", reason="cool_down"}', values: 0+9x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="upstream_unavailable"}', values: 0+10x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0+5900x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 0+100x30}
      - {series: 'mcp_sidecar_breaker_open{upstream="notes"}', values: 0x30}
      - {series: 'mcp_sidecar_unsaved_grants', values: 0x5 1 0x24}
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="success"}', values: 0+2000x30}
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="put", outcome="conflict"}', values: 0+20x30}
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="error"}', values: 0+3x30}
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="success"}', values: 0 1x29}
      - {series: 'mcp_sidecar_discoveries_total{upstream="notes", outcome="misconfigured"}', values: 0x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0+12x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0+9x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="declined"}', values: 0+1x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: 0+1x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # A low-traffic upstream, where each call finds its token expired and a single failure is all of the traffic.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0x10 1x9 2x9}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: 0x3 1x26}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="success"}', values: 0x10 1x9 2x9}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: 0x5 1x24}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unknown"}', values: 0x15 1x14}
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="error"}', values: 0x3 1x26}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # Every token is invalidated at once, and a refresh resolves it.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+500x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="unauthorized", outcome="success"}', values: 0x5 1000x24}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # Vault and the issuer are each unavailable for a minute.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="error"}', values: 0x5 500x24}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unavailable"}', values: 0x5 50x24}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # Each token works for one call.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+100x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="unauthorized", outcome="success"}', values: 0+90x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRefreshStorm"}', value: 1}

  # Tokens expire as soon as they are issued.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+600x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="success"}', values: 0+590x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRefreshStorm"}', value: 1}

  # One agent loops against a wrong audience, and the cool-down suppresses its refreshes.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: 0+200x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="unauthorized", outcome="success"}', values: 0+1x30}
      - {series: 'mcp_sidecar_refreshes_suppressed_total{upstream="notes", reason="cool_down"}', values: 0+199x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRefreshStorm"}', value: 1}
          - {labels: '{alertname="MCPSidecarWrongAudience"}', value: 1}

  # The breaker is open, and closes briefly as permits are released.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+6000x30}
      - {series: 'mcp_sidecar_breaker_open{upstream="notes"}', values: 1 1 1 1 1 1 1 1 0 1 1}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarWrongAudience"}', value: 1}

  # The issuer has revoked half of the grants.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="success"}', values: 0+5x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: 0+5x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMassInvalidGrant"}', value: 1}

  # A grant stays unsaved.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_unsaved_grants', values: 0x7 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUnsavedGrants"}', value: 1}

  # Vault stops responding.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="success"}', values: 0+100x3 300x26}
      - {series: 'mcp_sidecar_vault_request_duration_seconds_count{operation="get", outcome="error"}', values: 0x3 0+100x26}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarVaultUnreachable"}', value: 1}

  # Token requests fail.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="success"}', values: 0x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unavailable"}', values: 0+2x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarIssuerFailing"}', value: 1}

  # The issuer has sent a long Retry-After.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+100x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="issuer_unavailable"}', values: 0+50x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unavailable"}', values: 0 1x29}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarIssuerFailing"}', value: 1}

  # The issuer repeatedly deletes its clients.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="success"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRegistrationChurn"}', value: 1}

  # One call finds the upstream misconfigured.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+100x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: 0x5 1x24}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream"}', value: 1}

  # No user can connect, since registration is rejected.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: 0x30}
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="misconfigured"}', values: 0x5 1x24}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream"}', value: 1}

  # Client checks get invalid_grant from one issuer and 500 from another.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="client_check", outcome="invalid_grant"}', values: 0+2x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="wiki", grant="refresh_token", trigger="client_check", outcome="unavailable"}', values: 0+2x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # Client checks do not dilute the ratio of invalid_grant.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="client_check", outcome="invalid_grant"}', values: 0+10x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: 0+2x30}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMassInvalidGrant", upstream="notes"}', value: 1}

  # Client checks do not dilute the ratio of failed token requests.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="client_check", outcome="invalid_grant"}', values: 0+10x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="unavailable"}', values: 0+2x30}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarIssuerFailing", upstream="notes"}', value: 1}

  # Three consents fail beside four successes, with one upstream for each failure outcome.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0 4x3 5x9 6x9 7x35}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="misconfigured"}', values: 0x4 1x9 2x9 3x35}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="started"}', values: 0 4x3 5x9 6x9 7x35}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="issuer_unavailable"}', values: 0x4 1x9 2x9 3x35}
      - {series: 'mcp_sidecar_consents_total{upstream="mail", outcome="started"}', values: 0 4x3 5x9 6x9 7x35}
      - {series: 'mcp_sidecar_consents_total{upstream="mail", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="mail", outcome="wrong_issuer"}', values: 0x4 1x9 2x9 3x35}
      - {series: 'mcp_sidecar_consents_total{upstream="chat", outcome="started"}', values: 0 4x3 5x9 6x9 7x35}
      - {series: 'mcp_sidecar_consents_total{upstream="chat", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="chat", outcome="store_unavailable"}', values: 0x4 1x9 2x9 3x35}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="wiki"}', value: 1}
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="mail"}', value: 1}
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="chat"}', value: 1}

  # One consent starts each hour, and each fails.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0x59 1x59 2x59 3x59}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x239}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: 0x59 1x59 2x59 3x59}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}

  # After earlier successes, five consents get no callback. Another upstream is healthy.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0+1x10 10x69 11+1x4 15x35}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0+1x10 10x110}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="unknown_flow"}', values: 0x89 1x30}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="started"}', values: 0+1x120}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="success"}', values: 0+1x120}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}

  # One consent starts each hour, and none gets a callback.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0x59 1x59 2x59 3x59 4x59 5x59}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x359}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 320m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}

  # Every user declines.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0+1x60}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x60}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="declined"}', values: 0+1x60}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[60m])
        eval_time: 60m
        exp_samples: []

  # Two failed consents are all of one upstream's traffic, and four abandoned ones all of another's.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0 1 2x58}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x60}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: 0 1 2x58}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="started"}', values: 0+1x4 4x55}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="success"}', values: 0x60}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[60m])
        eval_time: 60m
        exp_samples: []

  # Most consents are abandoned or expire, and two succeed.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0+1x12 12x47}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x2 1x19 2x37}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="unknown_flow"}', values: 0x19 1+1x3 4x36}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[60m])
        eval_time: 60m
        exp_samples: []

  # Twenty users start together, and finish five minutes later.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="started"}', values: 0x4 20x55}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0x9 20x50}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[60m])
        eval_time: 60m
        exp_samples: []

  # Each token works for one call, and the token bucket suppresses the refreshes.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+1x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: 0+90x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="unauthorized", outcome="success"}', values: 0+1x30}
      - {series: 'mcp_sidecar_refreshes_suppressed_total{upstream="notes", reason="rate_limited"}', values: 0+90x30}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRefreshStorm", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarWrongAudience", upstream="notes"}', value: 1}

  # Retries of invalid grants get invalid_grant from one issuer and 500 from another.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="recovery", outcome="invalid_grant"}', values: 0+2x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="wiki", grant="refresh_token", trigger="recovery", outcome="unavailable"}', values: 0+2x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # The tool policy denies most calls.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="denied"}', values: 0+100x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+1x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0+1x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # Consents fail with the outcomes that are not specific to a consent.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="internal_error"}', values: 0x4 1x9 2x9 3x35}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="success"}', values: 0 4x59}
      - {series: 'mcp_sidecar_consents_total{upstream="wiki", outcome="upstream_unavailable"}', values: 0x4 1x9 2x9 3x35}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="wiki"}', value: 1}

  # A server responds to every call with 500 for 15 minutes.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+100x40}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0+100x5 500x14 600+100x19}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 0x5 100+100x14 1500x19}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  # A server cannot be reached for 25 minutes. Calls that are denied or need consent do not dilute the ratio.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+10x5 50x24 60+10x9}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="upstream_unavailable"}', values: 0x5 10+10x24 250x9}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="denied"}', values: 0+100x40}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="consent_required"}', values: 0+100x40}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0+10x5 50x24 60+10x9}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []

  # A server fails for one job, while a busier job is healthy. Each failed handshake is in both counters.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{job="a", upstream="notes", outcome="upstream_unavailable"}', values: 0+10x30}
      - {series: 'mcp_sidecar_upstream_responses_total{job="a", upstream="notes", code="5xx"}', values: 0+10x30}
      - {series: 'mcp_sidecar_requests_total{job="b", upstream="notes", outcome="forwarded"}', values: 0+1000x30}
      - {series: 'mcp_sidecar_upstream_responses_total{job="b", upstream="notes", code="2xx"}', values: 0+1000x30}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUpstreamFailing", job="a"}', value: 1}

  # Two servers get one call in 10 minutes. Each call fails, until minute 50.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 0x9 1x9 2x9 3x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0x49 1x10}
      - {series: 'mcp_sidecar_requests_total{upstream="wiki", outcome="upstream_unavailable"}', values: 0x9 1x9 2x9 3x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="wiki", code="2xx"}', values: 0x49 1x10}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="wiki"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 51m
        exp_samples: []

  # One server fails for a minute. Another fails two handshakes, which are all of its traffic.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}', values: 0+100x5 500+100x24}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="upstream_unavailable"}', values: 0x5 500x24}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0+100x5 500+100x24}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 0x5 500x24}
      - {series: 'mcp_sidecar_requests_total{upstream="wiki", outcome="upstream_unavailable"}', values: 0 1 2x28}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="wiki", code="5xx"}', values: 0 1 2x28}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="wiki", code="2xx"}', values: 0x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  # In the remaining cases, events precede a series' first scrape.
  # Four new pods each register. Two exit after one scrape.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="1", upstream="notes"}', values: _x5 280 stale}
      - {series: 'mcp_sidecar_registrations_total{pod="1", upstream="notes", outcome="success"}', values: _x5 1 stale}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="2", upstream="notes"}', values: _x10 580 stale}
      - {series: 'mcp_sidecar_registrations_total{pod="2", upstream="notes", outcome="success"}', values: _x10 1 stale}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="3", upstream="notes"}', values: _x15 880x130}
      - {series: 'mcp_sidecar_registrations_total{pod="3", upstream="notes", outcome="success"}', values: _x15 1x130}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="4", upstream="notes"}', values: _x20 1180x130}
      - {series: 'mcp_sidecar_registrations_total{pod="4", upstream="notes", outcome="success"}', values: _x20 1x130}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRegistrationChurn", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 130m
        exp_samples: []

  # Three pods each register once, before or after the first scrape. None is counted twice.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="1", upstream="notes"}', values: _x5 280x90}
      - {series: 'mcp_sidecar_registrations_total{pod="1", upstream="notes", outcome="success"}', values: _x5 1x90}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="2", upstream="notes"}', values: _x5 280x90}
      - {series: 'mcp_sidecar_registrations_total{pod="2", upstream="notes", outcome="success"}', values: _x5 0 1x89}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="3", upstream="notes"}', values: _x5 280x1 stale}
      - {series: 'mcp_sidecar_registrations_total{pod="3", upstream="notes", outcome="success"}', values: _x5 0 1 stale}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[90m])
        eval_time: 90m
        exp_samples: []

  # A container restarts. The registrations of both processes count.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: -86400x9 580x20}
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="success"}', values: 0x4 3x4 1x20}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="MCPSidecarRegistrationChurn", upstream="notes"}', value: 1}

  # A new pod finds each upstream misconfigured, once.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: _x5 1x40}
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="wiki"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_discoveries_total{upstream="wiki", outcome="misconfigured"}', values: _x5 1x40}
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="mail"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_registrations_total{upstream="mail", outcome="misconfigured"}', values: _x5 1x40}
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="chat"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_consents_total{upstream="chat", outcome="misconfigured"}', values: _x5 1x40}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream", upstream="wiki"}', value: 1}
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream", upstream="mail"}', value: 1}
          - {labels: '{alertname="MCPSidecarMisconfiguredUpstream", upstream="chat"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples: []

  # A new pod gets invalid_grant for 20 grants.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: _x5 20x40}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MCPSidecarMassInvalidGrant", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples: []

  # The server rejects the tokens of every call of a new pod.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 280x40}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: _x5 20x40}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="MCPSidecarWrongAudience", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []

  # Three consents fail on a new pod.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 280x370}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: _x5 3x370}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="success"}', values: _x5 0x370}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 300m
        exp_samples:
          - {labels: '{alertname="MCPSidecarConsentsFailing", upstream="notes"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 370m
        exp_samples: []

  # Five consents start on an old pod, and succeed on a new one.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="1", upstream="notes"}', values: -86400x90}
      - {series: 'mcp_sidecar_consents_total{pod="1", upstream="notes", outcome="started"}', values: 0x3 5x86}
      - {series: 'mcp_sidecar_consents_total{pod="1", upstream="notes", outcome="success"}', values: 0x90}
      - {series: 'mcp_sidecar_counters_start_time_seconds{pod="2", upstream="notes"}', values: _x5 280x85}
      - {series: 'mcp_sidecar_consents_total{pod="2", upstream="notes", outcome="success"}', values: _x5 5x85}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[90m])
        eval_time: 90m
        exp_samples: []

  # Every call of a new pod gets 500 from one server, and no response from another.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 280x70}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: _x5 3x70}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: _x5 0x70}
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="wiki"}', values: _x5 280x70}
      - {series: 'mcp_sidecar_requests_total{upstream="wiki", outcome="upstream_unavailable"}', values: _x5 3x70}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="wiki", code="2xx"}', values: _x5 0x70}
    promql_expr_test:
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="notes"}', value: 1}
          - {labels: '{alertname="MCPSidecarUpstreamFailing", upstream="wiki"}', value: 1}
      - expr: count by (alertname, upstream) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []

  # Prometheus starts with no data, and scrapes a pod whose events are a day old.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: _x5 -86400x30}
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="success"}', values: _x5 10x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: _x5 10x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: _x5 500x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="upstream_unavailable"}', values: _x5 500x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: _x5 500x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: _x5 0x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: _x5 50x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: _x5 10x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[35m])
        eval_time: 35m
        exp_samples: []

  # Prometheus stops for 20 minutes, and keeps its data.
  - interval: 1m
    input_series:
      - {series: 'mcp_sidecar_counters_start_time_seconds{upstream="notes"}', values: -86400x5 _x20 -86400x30}
      - {series: 'mcp_sidecar_registrations_total{upstream="notes", outcome="success"}', values: 10x5 _x20 10x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="misconfigured"}', values: 10x5 _x20 10x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="token_rejected"}', values: 500x5 _x20 500x30}
      - {series: 'mcp_sidecar_requests_total{upstream="notes", outcome="upstream_unavailable"}', values: 500x5 _x20 500x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="5xx"}', values: 500x5 _x20 500x30}
      - {series: 'mcp_sidecar_upstream_responses_total{upstream="notes", code="2xx"}', values: 0x5 _x20 0x30}
      - {series: 'mcp_sidecar_token_requests_total{upstream="notes", grant="refresh_token", trigger="expiry", outcome="invalid_grant"}', values: 50x5 _x20 50x30}
      - {series: 'mcp_sidecar_consents_total{upstream="notes", outcome="issuer_unavailable"}', values: 10x5 _x20 10x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[55m])
        eval_time: 55m
        exp_samples: []
