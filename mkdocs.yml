site_name: ndsparse
theme: readthedocs
nav:
  - index.md
  - essentials.md
  - arrays.md
  - operations.md
  - transformations.md
  - sequences.md
  - sparse-products.md
  - layers.md
  - graphs.md
  - points.md
  - analysis.md
  - sparsify.md
  - solvers.md
  - backends.md
  - devices.md
  - exchange.md
  - pydata.md
  - files.md
  - stores.md
  - dask.md
  - migration.md
  - performance.md
  - limits.md
  - growth.md
  - api.md
  - synonyms.md
  - CHANGELOG.md
  - CONTRIBUTING.md
  - architecture.md
hooks:
  - tools/site_pages.py
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Many functions come from factories, whose docstrings exist only at run time.
            force_inspection: true
            inherited_members: true
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_options:
              warnings: false
markdown_extensions:
  - tables
  - pymdownx.superfences
