# pip install -r docs/requirements.txt && mkdocs serve
site_name: plughal
site_description: Put arrays on devices and into other processes, through one API.
exclude_docs: |
  /plain_docstrings.py
  /requirements.txt
  __pycache__/

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # or the pages would fetch fonts from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

# The pages are read on GitHub too, so these add no syntax to GitHub's.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub's

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # the source is read and never imported, so needs no install
            extensions:
              - griffe_sphinx # `#:` comments describe attributes
              - docs/plain_docstrings.py
            docstring_style: null
            # Most constructors take private objects. A class that users make sets
            # `merge_init_into_class` on its page.
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            show_if_no_docstring: true
            members_order: source
            group_by_category: false
            heading_level: 2
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            show_attribute_values: false
            line_length: 80

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - choosing.md
      - migrating.md
      - glossary.md
  - Guides:
      - Sharing data:
          - sharing.md
          - checkpoints.md
          - device-bundles.md
          - frameworks.md
          - dask.md
      - Calling other processes:
          - workers.md
          - executor.md
          - servers.md
          - serving.md
          - references.md
          - onnx.md
      - Using devices:
          - devices.md
          - transfers.md
          - streams.md
          - kernels.md
          - operators.md
          - vulkan.md
          - cuda.md
      - tracing.md
  - Reference:
      - cli.md
      - configuration.md
      - trees.md
      - reliability.md
      - performance.md
      - formats.md
      - Details and limits:
          - reference/bundles.md
          - reference/checkpoints.md
          - reference/calls.md
          - reference/serving.md
          - reference/devices.md
          - reference/kernels.md
          - reference/gpus.md
      - API:
          - api.md
          - Bundles and trees: api/bundles.md
          - Workers and servers: api/calls.md
          - Devices and tensors: api/devices.md
          - Kernels and operators: api/kernels.md
          - Integrations: api/integrations.md
          - Errors: api/errors.md
          - Plugins: api/plugin.md
          - Hooks: api/hooks.md
  - Internals:
      - architecture.md
      - backends.md
      - gpu-check.md
