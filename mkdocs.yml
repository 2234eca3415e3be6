# `make docs` builds the site in site/. `.venv/bin/mkdocs serve` shows it while you edit.
site_name: torchrun-resilient
site_description: A torchrun agent that keeps a training job running through failures
use_directory_urls: false

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight

extra_css:
  - site.css

plugins:
  - search

hooks:
  - scripts/manual/site.py

markdown_extensions:
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

# With --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Contents: README.md
  - Tutorial: tutorial/first-recovery.md
  - How-to guides:
      - Get started:
          - how-to/install.md
          - how-to/test-your-gpus.md
      - Your script:
          - how-to/unchanged-script.md
          - how-to/own-loop.md
          - how-to/recoverable.md
          - how-to/data-loaders.md
          - how-to/trackers.md
      - Frameworks:
          - how-to/hugging-face.md
          - how-to/lightning.md
          - how-to/torchtitan.md
          - how-to/accelerate.md
          - how-to/deepspeed.md
          - how-to/distributed-checkpoint.md
      - Clusters:
          - how-to/several-machines.md
          - how-to/slurm.md
          - how-to/kubernetes.md
          - how-to/spot-machines.md
          - how-to/large-jobs.md
          - how-to/external-etcd.md
          - how-to/firewall.md
      - Change a job:
          - how-to/deploy-an-edit.md
          - how-to/change-learning-rate.md
          - how-to/checkpoints.md
          - how-to/roll-back.md
      - Operate:
          - how-to/operate.md
          - how-to/restart-policy.md
          - how-to/dashboard.md
          - how-to/alerts.md
          - how-to/see-what-ranks-are-doing.md
          - how-to/why-did-it-restart.md
          - how-to/troubleshooting.md
  - Reference:
      - reference/commands.md
      - reference/python-api.md
      - reference/policy.md
      - reference/events.md
      - reference/environment.md
      - reference/exit-codes.md
      - reference/metrics.md
      - reference/status-and-history.md
      - reference/rendezvous-options.md
      - reference/checkpoints.md
      - reference/trainers.md
      - reference/slurm.md
      - reference/kubernetes.md
      - reference/differences-from-torchrun.md
      - Changelog: repository/CHANGELOG.md
  - Explanation:
      - explanation/how-it-works.md
      - explanation/faults.md
      - explanation/hangs.md
      - explanation/blame.md
      - explanation/etcd-failures.md
      - explanation/snapshots.md
      - explanation/resume-check.md
      - explanation/bad-steps.md
      - explanation/warm-start.md
      - explanation/code-versions.md
      - explanation/runs.md
      - explanation/goodput.md
      - explanation/security.md
      - explanation/limits.md
      - explanation/performance.md
      - explanation/comparison.md
      - explanation/glossary.md
  - Internals:
      - Contributing: repository/CONTRIBUTING.md
      - internals/architecture.md
      - internals/protocol.md
      - internals/processes.md
      - internals/nccl.md
      - internals/chaos.md
