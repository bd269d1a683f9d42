# For `promtool test rules`. In each test, one engine has the fault and the others do not.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'dflash:step_seconds_total{model_name="slow"}', values: 0+50x60}
      - {series: 'dflash:plain_seconds_total{model_name="slow"}', values: 0+45x60}
      - {series: 'dflash:step_seconds_total{model_name="plain"}', values: 0+50x60}
      - {series: 'dflash:plain_seconds_total{model_name="plain"}', values: 0+49x60}
      - {series: 'dflash:step_seconds_total{model_name="idle"}', values: 0+2x60}
      - {series: 'dflash:plain_seconds_total{model_name="idle"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: DFlashSlowerThanPlainDecoding, eval_time: 10m}
      - alertname: DFlashSlowerThanPlainDecoding
        eval_time: 30m
        exp_alerts:
          - exp_labels: {model_name: slow, severity: warning}
            exp_annotations:
              summary: Speculation is slowing slow. Compare with `dflash-plugin bench`.

  - interval: 1m
    input_series:
      - {series: 'dflash:draft_passes_total{model_name="wrong"}', values: 0+30x60}
      - {series: 'dflash:accepted_draft_tokens_total{model_name="wrong"}', values: 0+0.1x60}
      - {series: 'dflash:draft_passes_total{model_name="right"}', values: 0+30x60}
      - {series: 'dflash:accepted_draft_tokens_total{model_name="right"}', values: 0+20x60}
      - {series: 'dflash:draft_passes_total{model_name="lookup"}', values: 0x60}
      - {series: 'dflash:accepted_draft_tokens_total{model_name="lookup"}', values: 0x60}
    alert_rule_test:
      - alertname: DFlashDraftPredictsNothing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {model_name: wrong, severity: warning}
            exp_annotations:
              summary: The draft of wrong adds no tokens. Run `dflash-plugin doctor`.

  - interval: 1m
    input_series:
      - {series: 'dflash:chain_requests_total{model_name="a", reason="proof"}', values: 0+1x20}
      - {series: 'dflash:chain_requests_total{model_name="b", reason="options"}', values: 0+1x20}
      - {series: 'dflash:chain_requests_total{model_name="b", reason="proof"}', values: 0x20}
    alert_rule_test:
      - alertname: DFlashFallsBackToChains
        eval_time: 10m
        exp_alerts:
          - exp_labels: {model_name: a, reason: proof, severity: info}
            exp_annotations:
              summary: a verifies chains (proof). Its log says why.
