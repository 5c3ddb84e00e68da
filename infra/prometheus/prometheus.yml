# Link the site's `prometheus.targets` folder beside this file, then: prometheus --config.file=prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: dit-suite
    file_sd_configs:
      - files: [targets/*.json]
        refresh_interval: 30s # a shared file system does not announce another node's changes
