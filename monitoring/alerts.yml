# Prometheus alert rules. Name this file under rule_files.
groups:
  - name: dflash-plugin
    rules:
      - alert: DFlashSlowerThanPlainDecoding
        # The second line asks for a server that is busy a tenth of the time.
        expr: |
          rate(dflash:plain_seconds_total[10m]) / rate(dflash:step_seconds_total[10m]) < 0.95
          and rate(dflash:step_seconds_total[10m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Speculation is slowing {{ $labels.model_name }}. Compare with `dflash-plugin bench`.

      - alert: DFlashDraftPredictsNothing
        expr: |
          rate(dflash:accepted_draft_tokens_total[30m]) / rate(dflash:draft_passes_total[30m]) < 0.02
          and increase(dflash:draft_passes_total[30m]) > 100
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The draft of {{ $labels.model_name }} adds no tokens. Run `dflash-plugin doctor`.

      - alert: DFlashFallsBackToChains
        # With the reason "options", chains are what was asked for.
        expr: increase(dflash:chain_requests_total{reason!="options"}[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.model_name }} verifies chains ({{ $labels.reason }}). Its log says why."
