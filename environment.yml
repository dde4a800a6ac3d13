name: autodiff-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.10
  - jupyterlab>=4.4
  - nbval>=0.11
  - numpy
  - pytest>=8
  - pip
  - pip:
      - --editable .
