"""Image classifiers of the transformers library."""
