site_name: lorabay
site_description: Serves thousands of LoRA fine-tunes on one base model
repo_url: !ENV REPOSITORY_URL
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks/source_links.py]
exclude_docs: hooks/
theme:
  name: readthedocs
  hljs_languages: [yaml]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight: {use_pygments: false}
  - pymdownx.superfences  # for code blocks within lists
  - toc: {permalink: true}

nav:
  - index.md
  - install.md
  - tutorial.md
  - performance.md
  - support.md
  - Guides:
      - guides/verify.md
      - guides/migration.md
      - guides/release.md
      - guides/customers.md
      - guides/memory.md
      - guides/qlora.md
      - guides/training.md
      - guides/replicas.md
      - guides/kubernetes.md
      - guides/troubleshooting.md
  - Interfaces:
      - reference/commands.md
      - reference/api.md
      - reference/chat.md
      - reference/images.md
      - reference/pooling.md
      - reference/responses.md
      - reference/anthropic.md
      - reference/python.md
      - reference/batch.md
      - reference/training.md
      - reference/jetstream.md
  - Adapters:
      - reference/adapters.md
      - reference/adapter-formats.md
      - reference/merging.md
      - reference/releases.md
      - reference/registry.md
  - Models:
      - reference/models.md
      - reference/quantization.md
      - reference/hardware.md
      - reference/speculation.md
  - Operation:
      - reference/operations.md
      - reference/observability.md
      - reference/security.md
      - reference/tenants.md
      - reference/usage.md
  - Development:
      - architecture.md
      - contributing.md
      - testing.md
      - verify-gpu.md
  - glossary.md
