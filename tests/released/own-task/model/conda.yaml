channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - mlflow==3.15.0
  - charset-normalizer==3.5.3
  - numpy==2.4.6
  - pandas==2.3.3
  - pyarrow==25.0.1
  - pydantic==2.14.4
  - pyyaml==6.0.5
  - scikit-learn==1.9.1
  - torch==2.14.1
name: model
