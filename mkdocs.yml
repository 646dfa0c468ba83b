site_name: placement
site_description: "Say where each part of a JAX program runs: on the host or on the device."
use_directory_urls: false

theme:
  name: mkdocs
  # The theme would load its highlighter from the network.
  highlightjs: false

nav:
  - Getting started: index.md
  - Guide:
      - Which mark to use: marks.md
      - Plans: plans.md
      - Derivatives and batching: transformations.md
      - Solvers and simulators: science.md
      - Simulators that fail or hang: simulators.md
      - Work in the background: background.md
      - Errors and hangs: errors.md
      - Host memory: host-memory.md
      - Many devices: devices.md
      - Progress bars: progress.md
      - Inside a library: libraries.md
      - Moving from JAX's callbacks: migrating.md
  - Reference:
      - API: api.md
      - Plans as JSON: plan-json.md
      - Accelerators: accelerators.md
      - What each target can compile: capabilities.md
      - Performance: performance.md
      - Limits: limits.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [tools/document_marks.py]
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
