site_name: disen_ops
site_description: Fused kernels and models for disentangled graph recommenders
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
            docstring_options: { warnings: false }
validation:
  anchors: warn
nav:
  - index.md
  - Speed up your code: [migration.md, ops.md, graph.md]
  - Train and serve: [data.md, training.md, timed.md, serving.md, intents.md, runs.md, scale.md]
  - Research: [models.md, dgcf.md, study.md, extending.md]
  - Results: [accuracy.md, performance.md]
  - Inside: [architecture.md, building.md, backends.md, cuda.md, adding-ops.md]
  - api.md
