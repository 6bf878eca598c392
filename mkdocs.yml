site_name: pinlane
site_description: Pinned memory for any accelerator, and a drop-in PyTorch DataLoader
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Getting started:
      - Install and first steps: index.md
      - Migrating from torch: migrating.md
      - What can change your results: results.md
      - Compared with other loaders: comparison.md
  - Guides:
      - Load data:
          - Use the DataLoader: loader.md
          - Stop the GPU waiting for data: waiting.md
          - Repeat random augmentation: seeds.md
          - Check a loader for mistakes: checking.md
          - Load images faster: images.md
          - Run workers on other machines: ray.md
          - Get batches to the device: loading-to-device.md
          - Resume and restart: resuming.md
          - Use a training framework: frameworks.md
          - Fix an error: troubleshooting.md
      - Pin and move tensors:
          - Pin memory: pinning.md
          - Pin in place: pin-in-place.md
          - Copy to and from the device: transfers.md
          - Offload weights and state: offloading.md
          - Limit pinned memory: memory.md
          - Find what holds memory: snapshots.md
          - Find races with copies: sanitizer.md
          - Share with NumPy and JAX: dlpack.md
      - Choose a device:
          - Set up a backend: backends.md
          - Query a device: devices.md
      - Compute:
          - Export without the device: fake-devices.md
          - Control fp32 precision: precision.md
          - Tune matrix products: gemm-tuning.md
          - Use sparse matrices: sparse.md
  - Reference:
      - API:
          - pinlane: api.md
          - Integrations: api-integrations.md
          - Backends and testing: api-backends.md
          - Compute: api-compute.md
      - Commands and variables: commands.md
      - Benchmarks: benchmarks.md
  - Internals:
      - Architecture: architecture.md
      - Writing a backend: writing-a-backend.md

theme:
  name: material
  font: false  # system fonts, so that no page needs the network
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight

extra_css:
  - site/style.css
extra:
  polyfills:
    - site/iframe-worker.js  # with this name, the offline plugin does not link to one on the web

hooks:
  - docs/site/hooks.py

plugins:
  - search:
      separator: '[\s\-.,:=()"`/]+'  # so that "to_device" finds "pinlane.to_device(batch)"
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions:
              - docs/site/hooks.py:ContextManagers
              - docs/site/hooks.py:ExampleSections
              - docs/site/hooks.py:InstanceAttributes
            docstring_options:  # or each line of a long `Returns:` would be a value of its own
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
