# Prometheus on the machine of the stages. Each one announces its address in state_dir/metrics.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: coretally
    file_sd_configs:
      - files: [/var/lib/coretally/metrics/*.json]
