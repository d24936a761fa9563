# sifman build conda-example --driver 535.104.05
name: conda-example
channels:
  - conda-forge
dependencies:
  - python=3.11
  - cuda-cudart  # the solver picks a version that the driver runs
  - pip:
      - nvidia-ml-py
