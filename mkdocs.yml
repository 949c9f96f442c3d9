site_name: torch-clr
theme:
  name: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^extra_repr$"]
