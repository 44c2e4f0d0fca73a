name: numba-mesh-toolkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - numba>=0.62
  - numpy>=2
  - scipy>=1.13
  - matplotlib-base>=3.8
  - jupyterlab>=4
  - ipywidgets>=8
  - pytest>=9
  - pip
  # The toolkit itself, with numba-cuda and NVIDIA's compiler. For a CUDA 12 driver, write cu12.
  - pip:
      - -e .[cu13,test]
