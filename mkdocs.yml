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
  - Models:
      - docs/which-model.md
      - Gallery: models/README.md
      - docs/auto.md
      - docs/gp.md
      - docs/bnn.md
      - docs/likelihoods.md
      - docs/gaps-and-levels.md
      - docs/own-models.md
      - docs/porting.md
      - docs/few-shot.md
      - docs/baselines.md
  - Use:
      - docs/data.md
      - docs/fitting.md
      - docs/methods.md
      - docs/predicting.md
      - docs/effects.md
      - docs/warnings.md
      - docs/diagnostics.md
      - docs/choosing-a-model.md
      - docs/command-line.md
      - docs/sklearn.md
      - docs/botorch.md
      - docs/scale.md
      - docs/from-the-research-code.md
  - Maths:
      - docs/notation.md
      - docs/temperatures.md
      - docs/calibration.md
      - docs/bounds.md
  - Reference:
      - API: api.md
      - docs/compatibility.md
      - CHANGELOG.md
      - docs/papers.md
      - docs/benchmarks.md
      - docs/limits.md
      - docs/file-format.md
      - docs/architecture.md
