# salnet on Linux, without CUDA:  conda env create -f cpu/environment.yml
name: salnet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.12,<3.15 # the newest for which conda-forge has torch
  - pytorch >=2.11 cpu_generic* # with OpenBLAS, since MKL is 0.7 GB
  - torchvision >=0.26 cpu*
  - pip
  - pip:
      - . # this folder, which asks for faiss-cpu and the other dependencies
