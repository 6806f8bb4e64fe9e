# `make docs` builds this into build/site.
site_name: fusestep
docs_dir: build/pages
site_dir: build/site
exclude_docs: |
  __pycache__/
  api_docstrings.txt
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            show_root_toc_entry: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options:
              warnings: false
nav:
  - Start: README.md
  - Guides:
      - docs/switching.md
      - docs/loss.md
      - docs/post_training.md
      - docs/recipes.md
      - docs/optimizer.md
      - docs/memory.md
      - docs/muon.md
      - docs/huggingface.md
      - docs/trl.md
      - docs/distributed.md
      - docs/gpu.md
      - docs/onnxruntime.md
      - docs/paddle.md
      - examples/README.md
  - Reference:
      - docs/api.md
      - docs/huggingface_details.md
      - docs/formats.md
      - docs/onnxruntime_operators.md
      - docs/platforms.md
      - docs/performance.md
      - CHANGELOG.md
  - Design:
      - docs/architecture.md
      - docs/gpu_design.md
      - CONTRIBUTING.md
