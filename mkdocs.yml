site_name: pyro_pacoh
strict: true
theme:
  name: readthedocs
hooks:
  - docs/site_files.py
markdown_extensions:
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: |
  /models/*/README.md
  /benchmarks/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Docstrings describe several arguments in one line, which the parser would warn of.
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [docs/site_files.py]
            # Each public member has a block of its own, from docs/public-api.txt.
            members: false
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Tutorials:
      - tutorials/README.md
      - tutorials/01_gibbs_posterior.md
      - tutorials/02_hyper_posterior.md
      - tutorials/03_methods.md
      - tutorials/04_arviz.md
      - tutorials/05_gp_and_nn.md
      - tutorials/06_pacmaml.md
      - tutorials/07_bring_your_model.md
      - tutorials/08_auto.md
      - tutorials/09_certificates.md
  - Gallery: models/README.md
  - Manual:
      - docs/concepts.md
      - docs/writing-models.md
      - docs/inference.md
      - docs/diagnostics.md
      - docs/ready-models.md
      - docs/auto.md
      - docs/data.md
      - docs/predicting.md
      - docs/certificates.md
      - docs/few-shot.md
      - docs/integrations.md
  - Reference:
      - API: api.md
      - docs/results.md
      - docs/limits.md
      - docs/compatibility.md
      - CHANGELOG.md
      - docs/architecture.md
