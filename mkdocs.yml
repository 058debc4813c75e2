site_name: varseq_tf
site_description: Exact, fast RNNs over variable-length sequences in TensorFlow and Keras 3
site_dir: build/site
# So that the site also works when it is opened from the disk.
use_directory_urls: false
exclude_docs: /tools/

nav:
  - Home: index.md
  - Installing: installing.md
  - Tutorial: tutorial.md
  - Guide:
      - Data: data.md
      - Tables: tables.md
      - Layers: layers.md
      - Models: models.md
      - Your own layer or cell: custom.md
      - Training: training.md
      - Recipes: recipes.md
      - Serving: serving.md
      - GPUs: gpus.md
      - Scaling: scaling.md
      - Migrating: migrating.md
  - Examples: examples.md
  - API reference: api.md
  - Performance: performance.md
  - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/tools/repository_files.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/docstrings.py]
            # Many layers pass Keras's arguments on, so a docstring may name one that its signature lacks.
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
