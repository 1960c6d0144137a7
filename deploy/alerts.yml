# Prometheus alert rules. They expect the scrape job to be named "cagserver".
groups:
  - name: cagserver
    rules:
      - alert: CagNotReady
        expr: up{job="cagserver"} == 0 or cag_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The server is down or not warm. Run `cag status`.
      - alert: CagEngineDown
        expr: cag_engine_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The engine is down, so only cached answers are served.
      - alert: CagTenantNotServed
        expr: cag_corpus_served == 0 and on (instance) cag_engine_up
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} gets 503, as its documents cannot be read."
      - alert: CagCorpusCold
        expr: cag_warm_share < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The corpus of {{ $labels.tenant }} does not stay in the KV cache."
      - alert: CagUntrustedAnswers
        # More than a few, as one client can ask for nonsense.
        expr: increase(cag_untrusted_answers_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Answers for {{ $labels.tenant }} are garbled. Run `cag status`."
      - alert: CagReloadFailed
        expr: increase(cag_failed_reloads_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A reload of {{ $labels.tenant }} failed, so its answers may be out of date."
      - alert: CagDocumentFailed
        expr: cag_files{status="failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some files of {{ $labels.tenant }} cannot be read. Run `cag check`."
      - alert: CagStoreFailing
        expr: cag_store_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The answer cache is failing, so every answer is generated afresh.
      - alert: CagHasProblems
        # Also those with no rule of their own: the records, a sync, sign-in, an erasure.
        expr: cag_problems{severity="warning"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Something has been wrong for half an hour. Run `cag status`.
      - alert: CagRefusingRequests
        expr: sum by (tenant) (rate(cag_unanswered_total{status=~"429|5.."}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests of {{ $labels.tenant }} are being refused or are failing."
