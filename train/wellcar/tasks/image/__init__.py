"""Image classification, with a small CNN or any timm model."""
